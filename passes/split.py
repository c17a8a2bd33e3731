"""Cuts a placed graph at device boundaries, with explicit transfers."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from ..graph.matmuls import ExpertLinear
from ..graph.node import Graph, Node, Placement
from ..graph.ops import Transfer, Weight
from ..graph.splits import does_work
from .boundaries import crossing_for
from .target import Compilation


def split(graph: Graph, compilation: Compilation) -> Graph:
    if len({node.device for node in graph.nodes}) < 2:
        return graph
    nodes: dict[Node, None] = {}
    new: dict[Node, Node] = {}
    arrived: dict[tuple[Node, str], Node] = {}

    def emit(node: Node) -> Node:
        """With the leaves and views that it reads, which take no part in ordering."""
        pending = [node]
        while pending:
            missing = [x for x in pending[-1].inputs if x not in new]
            if missing:
                pending += missing
            elif (ready := pending.pop()) not in new:
                new[ready] = ready.with_inputs(tuple(new[x] for x in ready.inputs)) if ready.inputs else ready
                nodes[new[ready]] = None
        return new[node]

    def transfer(source: Node, user: Node, *selection: Node) -> Node:
        placement = Placement(user.device, f"from {source.device}")
        name = f"{source.name}@{user.device}"
        node = Node(Transfer(), (emit(source), *selection), source.types, name, user.layer, None, placement)
        nodes[node] = None
        return node

    def bring(value: Node, user: Node) -> Node:
        if (key := (value, user.device)) not in arrived:
            if (source := crossing_for(value, graph)) is value:
                arrived[key] = transfer(value, user)
            else:
                view = value.placed(Placement(user.device, "a view"), (bring(source, user),))
                arrived[key], nodes[view] = view, None
        return arrived[key]

    for device, run in groupby(_few_crossings(graph), key=lambda node: node.device):
        members = list(run)
        # Values cross first, all together. A borrowed weight waits for its turn, so that the next can reuse its memory.
        for node in members:
            for x in node.inputs:
                if x.device != device and not isinstance(x.op, Weight):
                    bring(x, node)
        for node in members:
            local = {x: arrived.get((x, device)) or emit(x) for x in node.inputs}
            for x in (x for x in local if x.device != device and isinstance(x.op, Weight)):
                routed = isinstance(node.op, ExpertLinear) and x in node.op.weight_matrices(node.inputs)
                local[x] = transfer(x, node, *[local[node.inputs[-1]]] * routed)
            new[node] = node.with_inputs(tuple(local[x] for x in node.inputs))
            nodes[new[node]] = None
    outputs = {name: emit(node) for name, node in graph.outputs.items()}
    return Graph(tuple(nodes), outputs)


def _few_crossings(graph: Graph) -> Iterator[Node]:
    """The working nodes in their own order, except that a device goes on for as long as it has any that are ready."""
    work = list(filter(does_work, graph.nodes))
    order = {node: index for index, node in enumerate(work)}
    followers: dict[Node, list[Node]] = defaultdict(list)
    waiting: dict[Node, int] = {}
    ready: dict[str, list[int]] = defaultdict(list)
    for node in work:
        before = [x for x in _must_precede(node, graph) if x in order]
        waiting[node] = len(before)
        for other in before:
            followers[other].append(node)
        if not before:
            ready[node.device].append(order[node])
    while any(ready.values()):
        queue = min(filter(None, ready.values()))
        while queue:
            yield (node := work[heapq.heappop(queue)])
            for follower in followers[node]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready[follower.device], order[follower])


def _must_precede(node: Node, graph: Graph) -> Sequence[Node]:
    makers = []
    for maker in node.inputs:
        while maker.op.is_view:
            maker = maker.inputs[0]
        makers.append(maker)
    for replaced in node.inputs[: node.op.caches_written]:  # whoever reads a version that it replaces
        makers += [reader for reader in graph.users[replaced] if reader is not node]
    return makers
