"""The check of a real card. `benchmarks/gpu_check.py` is its command."""
