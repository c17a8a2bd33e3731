"""Moves weightless nodes at a device boundary to where the fewest bytes cross."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from ..backends.interface import Backend
from ..graph.alias import is_cache
from ..graph.node import Graph, Node, Placement
from ..graph.ops import Pick, Reshape
from ..graph.splits import does_work

_HERE, _THERE = -1, -2
_Net = tuple[int, tuple[int, ...]]
"""A value's bytes, and who makes or reads it: movable nodes by number, and fixed ones as _HERE or _THERE."""


def settle_boundaries(
    graph: Graph, placements: dict[Node, Placement], free: Sequence[Node], devices: Mapping[str, Backend]
) -> None:
    if len({placement.device for placement in placements.values()}) < 2:
        return
    touching = _values_touching(graph)
    for group in _groups(free, touching):
        values = {value: ends for node in group for value, ends in touching[node].items()}
        neighbours = dict.fromkeys(placements[node].device for ends in values.values() for node in ends)
        here = placements[group[0]].device
        for there in (name for name in neighbours if name != here):
            movable = [n for n in group if placements[n].device == here and devices[there].supports_op(n)]
            numbers = {node: number for number, node in enumerate(movable)}
            sides = {here: _HERE, there: _THERE}
            nets = []
            for value, ends in values.items():
                known = {numbers.get(node, sides.get(placements[node].device)) for node in ends}
                nets.append((value.type.nbytes, tuple(sorted(end for end in known if end is not None))))
            for number in _cheapest_cut(tuple(nets)):
                placements[movable[number]] = Placement(there, "where the fewest bytes cross")


def crossing_for(value: Node, graph: Graph) -> Node:
    """What brings `value` to another device. One that is read in several shapes crosses once, and is reshaped there."""
    if isinstance(value.op, Reshape) and (source := value.inputs[0]).inputs and len(graph.users[source]) > 1:
        is_whole = isinstance(source.op, Pick) or not source.op.is_view
        return source if is_whole and not is_cache(source) else value
    return value


def _values_touching(graph: Graph) -> dict[Node, dict[Node, list[Node]]]:
    """For each working node, the values that it makes or reads, each with all the nodes that touch it."""
    touching: dict[Node, dict[Node, list[Node]]] = {}
    ends: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not does_work(node):
            continue
        touching[node] = {}
        for value in (crossing_for(x, graph) for x in node.inputs):
            maker = value
            while maker.op.is_view:
                maker = maker.inputs[0]
            if does_work(maker) and not is_cache(value):
                ends.setdefault(value, [maker]).append(node)
                touching[node][value] = touching[maker][value] = ends[value]
    return touching


def _groups(free: Sequence[Node], touching: Mapping[Node, Mapping[Node, list[Node]]]) -> Iterator[list[Node]]:
    """Free nodes that share values, within one layer. Layers repeat, so most cuts are solved once."""
    waiting = set(free)
    for start in free:
        if start in waiting:
            waiting.remove(start)
            group = [start]
            for node in group:
                for other in (end for ends in touching[node].values() for end in ends):
                    if other in waiting and other.layer == start.layer:
                        waiting.remove(other)
                        group.append(other)
            yield group


@lru_cache(maxsize=256)
def _cheapest_cut(nets: tuple[_Net, ...]) -> tuple[int, ...]:
    """The nodes to move. On a tie, a node stays."""
    # Nothing moves unless that can keep some value from crossing.
    if not any(_THERE in ends and _HERE not in ends for _, ends in nets):
        return ()
    import networkx

    flow = networkx.DiGraph()
    flow.add_nodes_from((_HERE, _THERE))
    for index, (nbytes, ends) in enumerate(nets):
        # A value crosses once, however many nodes read it on the other side.
        flow.add_edge(("in", index), ("out", index), capacity=nbytes)
        flow.add_edges_from(edge for end in ends for edge in ((end, ("in", index)), (("out", index), end)))
    _, (_, there) = networkx.minimum_cut(flow, _HERE, _THERE)
    return tuple(node for node in there if isinstance(node, int) and node >= 0)
