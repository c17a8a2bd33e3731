"""Marks what each op needs, from the graph's structure alone.

Ranges flow forward: a norm, a softmax or a sigmoid bounds its result, and one projection of a bounded value is
moderate. A value whose range fits f16 may be narrow as long as it stays on its way to a cache, attention or a matmul.
Everything else needs the range of f32: attention scores, the residual stream and what is added to it, gated products,
router logits, and outputs.

A graph that attends within whole texts takes many tokens at every step, and has no decode whose bits it must match. So
its products may round their weights too, which only pays for many tokens.
"""

from functools import lru_cache

from ..graph.node import Graph, Node, Op, Precision
from ..graph.ranges import UNBOUNDED, Range
from ..graph.splits import does_work
from ..graph.state_ops import Scan
from ..graph.within_ops import Within
from .target import Compilation

_LARGEST_F16 = 65504


def mark_precision(graph: Graph, compilation: Compilation) -> Graph:
    narrow = _narrow(graph)
    bits = compilation.target.activation_bits
    rounds_weights = bits <= 8 and any(isinstance(node.op, Within) for node in graph.nodes)
    marks = {
        (wide, matmul): Precision(wide, bits, rounds_weights) if matmul else Precision(wide)
        for wide in (True, False)
        for matmul in (True, False)
    }
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        # A cache's type is the user's choice, but a state is f32.
        wide = node not in narrow and (not node.op.caches_written or isinstance(node.op, Scan))
        mark = marks[wide, node.op.rounds_activations] if does_work(node) else None
        new[node] = Node(node.op, tuple([new[x] for x in node.inputs]), node.types, node.name, node.layer, mark)
    return Graph(tuple(new.values()), {name: new[node] for name, node in graph.outputs.items()})


def _narrow(graph: Graph) -> set[Node]:
    """The values that fit f16, and reach nothing but ops that can take them so."""
    ranges: dict[Node, Range] = {}
    for node in graph.nodes:
        ranges[node] = _range(node.op, *(ranges[x] for x in node.inputs)) if node.op.built_in else UNBOUNDED
    outputs = set(graph.outputs.values())
    narrow: set[Node] = set()
    for node in reversed(graph.nodes):
        willing = (u.op.takes_narrow or (u in narrow and u.op.passes_range_on()) for u in graph.users[node])
        if node not in outputs and ranges[node].size <= _LARGEST_F16 and all(willing):
            narrow.add(node)
    return narrow


@lru_cache(maxsize=256)
def _range(op: Op, *operands: Range) -> Range:
    return op.result_range(*operands)
