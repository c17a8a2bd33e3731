"""Conversations: their turns, and their files."""

from .conversation import Conversation

__all__ = ["Conversation"]
