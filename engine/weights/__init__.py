"""From a file's tensors to the weights that back ends take, and back to a file."""
