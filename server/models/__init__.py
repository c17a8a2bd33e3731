"""The models of a server, and which of them are loaded."""
