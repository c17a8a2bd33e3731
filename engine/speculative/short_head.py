"""A copy of the output head's first rows, for a drafter to guess with.

A large vocabulary's head can outweigh the rest of a drafter, and tokenizers number the common tokens first. A reply in
another script uses the later ones, and so its guesses keep the whole head.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...backends.interface import WeightData
from ...graph.matmuls import Linear
from ...graph.node import Graph, Node, result_types
from ...graph.ops import Map, Weight
from ...graph.record import record
from ...graph.types import TensorType
from ...options import Options
from ..attachments import ID_MASK
from ..weights.weight_data import Derived

COMMON_TOKENS = 1 << 15
_RECENT_TOKENS, _MOST_RARE = 64, 8


@record
class ShortHead:
    key: str
    weight: WeightData

    @classmethod
    def of(cls, graph: Graph, weights: Mapping[str, WeightData]) -> "ShortHead | None":
        """None if it would spare less than half, or the head is more than a matrix and functions of its product."""
        product = _from_the_product(graph)[0]
        matrix = product.inputs[-1].op if product.op == Linear() else None
        if not isinstance(matrix, Weight) or matrix.type.bounds[0] < 2 * COMMON_TOKENS:
            return None
        whole, kind = weights[matrix.key], TensorType(matrix.type.dtype, (COMMON_TOKENS, matrix.type.bounds[1]))
        return cls(f"{matrix.key}.common", Derived(kind, [whole], lambda start, stop: whole.rows(slice(start, stop))))

    def apply(self, graph: Graph) -> Graph:
        product, *functions = _from_the_product(graph)
        x, matrix = product.inputs
        added = [Node(Weight(self.key, self.weight.type), (), (self.weight.type,), self.key, matrix.layer)]
        for node in (product, *functions):
            inputs = (x, added[-1]) if node is product else (added[-1],)
            added.append(replace(node, inputs=inputs, types=result_types(node.op, inputs)))
        return Graph.pruned((*graph.nodes, *added), {**graph.outputs, "logits": added[-1]})


def short_step(options: Options, batch: int) -> int:
    """The most tokens that a draft model reads with it. After a draft that was all right, two of a reply are new."""
    return min(2 * options.parallel, batch)


def are_common(replies: Iterable[Sequence[int]]) -> bool:
    """Whether the short head has nearly all the recent tokens of each."""
    rare = (sum(key & ID_MASK >= COMMON_TOKENS for key in tokens[-_RECENT_TOKENS:]) for tokens in replies)
    return max(rare) <= _MOST_RARE


def _from_the_product(graph: Graph) -> list[Node]:
    """The nodes up to the logits, such as a scale and a soft cap."""
    nodes = [graph.outputs["logits"]]
    while isinstance(nodes[0].op, Map) and len(nodes[0].inputs) == 1:
        nodes.insert(0, nodes[0].inputs[0])
    return nodes
