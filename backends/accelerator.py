"""What all accelerators share."""

from math import prod

from ..graph.node import Node
from ..graph.ops import TakeRows

OFFLOAD_TOKENS = 32
"""From this batch on, an accelerator gains more on a matmul than sending it the weight costs."""


def batch_is_large(node: Node) -> bool:
    # A look-up reads a few rows, so sending the whole table never pays.
    return not isinstance(node.op, TakeRows) and prod(node.type.bounds[:-1][:1]) >= OFFLOAD_TOKENS
