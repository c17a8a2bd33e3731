"""Command lines and variables that were written for llama.cpp."""
