"""What `seamline run` shows of a reply, and its conversations."""
