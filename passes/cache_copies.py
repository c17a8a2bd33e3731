"""Gives a cache that layers on several devices read a copy on each.

A step's new rows then cross once. Otherwise each layer's queries would go to the cache and back.
"""

from collections.abc import Callable
from dataclasses import replace

from ..graph.node import Graph, Node
from ..graph.ops import Cache, CacheRead, WriteRows


def with_cache_copies(graph: Graph, home: Callable[[Node], str]) -> tuple[Graph, set[Node]]:
    """And the copies. `home` is the device that is meant to hold the cache of a node's layer."""
    outputs = dict(graph.outputs)
    strays = {
        reader: write
        for write in outputs.values()
        if isinstance(write.op, WriteRows) and isinstance(write.inputs[0].op, Cache)
        for reader in graph.users[write]
        if isinstance(reader.op, CacheRead) and reader.layer != write.layer and home(reader) != home(write)
    }
    if not strays:
        return graph, set()
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    copies: dict[tuple[Node, str], Node] = {}
    for node in graph.nodes:
        inputs = tuple([new[x] for x in node.inputs])
        if write := strays.get(node):
            if not (copy := copies.get((write, home(node)))):
                copy = copies[write, home(node)] = _for_layer(new[write], node.layer)
                nodes += [copy.inputs[0], copy]
            inputs = tuple([copy if x is new[write] else x for x in inputs])
        new[node] = node if inputs == node.inputs else node.with_inputs(inputs)
        nodes.append(new[node])
    outputs = {name: new[node] for name, node in outputs.items()} | {x.inputs[0].name: x for x in copies.values()}
    return Graph(tuple(nodes), outputs), {copy.inputs[0] for copy in copies.values()}


def _for_layer(write: Node, layer: int | None) -> Node:
    cache, *rows_and_slots = write.inputs
    assert isinstance(cache.op, Cache)
    suffix = f".for{layer}"
    copy = replace(cache, op=replace(cache.op, key=cache.op.key + suffix), name=cache.name + suffix, layer=layer)
    return replace(write, inputs=(copy, *rows_and_slots), name=write.name + suffix, layer=layer)
