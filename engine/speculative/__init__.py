"""Speculative decoding: drafts, and checking them."""
