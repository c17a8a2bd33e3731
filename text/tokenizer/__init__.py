"""Tokenizers, from GGUF keys or from `tokenizer.json`."""
