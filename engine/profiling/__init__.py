"""Timing a model, whole and op by op."""
