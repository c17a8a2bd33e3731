"""Each protocol translates its requests to the one kind that the engine takes, and its replies back."""
