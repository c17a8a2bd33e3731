"""Requests, the steps that serve them, and their replies."""
