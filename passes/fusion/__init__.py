"""Rewrites groups of nodes into one, where the device that they sit on has a kernel for it."""

from ...graph.matmuls import Linear
from ...graph.node import Graph, Node
from ...graph.ops import Map, Values, WriteRows
from ...graph.state_ops import Convolve
from ...graph.within_ops import ValuesWithin
from ..rewrite import Rewrite, rewrite
from ..target import Compilation
from .attention import fuse_attention
from .chains import fuse_chains
from .convolutions import fuse_convolution
from .heads import fuse_heads
from .matmuls import fuse_adapter, fuse_epilogue, fuse_prologue, fuse_shared_prologue


def fuse(graph: Graph, compilation: Compilation) -> Graph:
    def after(node: Node, ctx: Rewrite) -> Node | None:
        match node.op:
            case Values() | ValuesWithin() if compilation.target.fuse_attention:
                return fuse_attention(node, ctx)
            case Map():
                return fuse_epilogue(node, ctx)
            case Convolve(epilogue=None):
                fuse_convolution(node, ctx)
        return None

    def before(node: Node, ctx: Rewrite) -> Node | None:
        match node.op:
            case Map():
                fuse_shared_prologue(node, ctx)
            case Linear():
                return fuse_adapter(node, ctx) or fuse_prologue(node, ctx)
            case WriteRows():
                return fuse_heads(node, ctx)
        return None

    # An expression between two products is better as an epilogue, which works each value out once.
    return rewrite(rewrite(fuse_chains(graph, compilation), after, compilation), before, compilation)
