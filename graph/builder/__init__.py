"""Builds a graph, checking each node's types as it is added."""

from .builder import Builder

__all__ = ["Builder"]
