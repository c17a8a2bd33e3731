"""A placed graph as consecutive runs of work, each on one device."""

from itertools import groupby

from .node import Graph, Node
from .ops import Input, Leaf, Transfer
from .record import record


@record
class Split:
    device: str
    nodes: tuple[Node, ...]
    """The nodes that do work, the transfers into the device included."""

    @property
    def transfers(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, Transfer)]


def does_work(node: Node) -> bool:
    return not (node.op.is_view or isinstance(node.op, Leaf))


def splits_of(graph: Graph) -> tuple[Split, ...]:
    runs = groupby(filter(does_work, graph.nodes), key=lambda node: node.device)
    return tuple(Split(device, tuple(nodes)) for device, nodes in runs)


def needs_kernel(node: Node) -> bool:
    return does_work(node) and not isinstance(node.op, Transfer)


def dependents(graph: Graph, input_key: str) -> tuple[Node, ...]:
    """The nodes whose values depend on an input, in order."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if (isinstance(node.op, Input) and node.op.key == input_key) or not found.keys().isdisjoint(node.inputs):
            found[node] = None
    return tuple(found)
