"""Checks of a model, a plan and the machine."""
