"""The commands for the models on this machine, and those that `serve` is to offer."""
