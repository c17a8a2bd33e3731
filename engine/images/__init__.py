"""Images: from their bytes to rows for a language model."""
