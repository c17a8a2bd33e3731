"""The tile search: what lowering asks, what to try, how one try is run, and the table that results."""
