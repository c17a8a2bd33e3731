"""Models that turn a whole text into a vector, or a query and a document into a score."""
