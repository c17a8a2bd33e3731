"""The models on this machine, and several of them in one process."""
