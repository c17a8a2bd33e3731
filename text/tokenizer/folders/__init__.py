"""Tokenizers from the files beside safetensors weights."""
