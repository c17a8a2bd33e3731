"""Ollama's store of models, and the files that its own converter writes."""
