"""Running over several ranks."""
