"""Checks a graph's invariants. It runs after every pass."""

from collections.abc import Container

from ..errors import GraphError
from .alias import alias_of, storage_of
from .node import Graph, Node, require, result_types
from .ops import Cache, Pick, Reshape, Transfer, Weight
from .printer import format_nodes
from .types import Symbol

_QUOTED_LINES = 2


def verify(graph: Graph, *, devices_cut: bool = False, well_typed: Container[Node] = ()) -> None:
    """With `devices_cut`, values may reach another device only through a transfer.

    Nodes are frozen, so those in `well_typed`, from a graph that has passed, need no second look at their types.
    """
    defined: set[Node] = set()
    caches = _CacheVersions()
    for index, node in enumerate(graph.nodes):
        try:
            if node in defined or not defined.issuperset(node.inputs):
                raise GraphError("it is listed twice" if node in defined else "an operand does not come before it")
            if node not in well_typed:
                _check_types(node)
            caches.visit(node)
            if devices_cut and not isinstance(node.op, Transfer):
                require(all(x.device == node.device for x in node.inputs), "an operand is on another device")
        except GraphError as error:
            around = format_nodes(graph.nodes[max(index - _QUOTED_LINES, 0) : index + _QUOTED_LINES + 1])
            raise GraphError(f"%{node.name}: {error}\n{around}") from None
        defined.add(node)
    _check_symbols(graph)
    outputs = set(graph.outputs.values())
    for node in outputs:
        require(node in defined, f"the output %{node.name} is not in the graph")
        require(len(node.types) == 1, f"the output %{node.name} has several results: pick one")
        require(node not in caches.replaced, f"the output %{node.name} is a cache version that was replaced")
    for node, _ in caches.unpicked:
        raise GraphError(f"%{node.name} writes a cache whose next version is not picked")
    for node in caches.current:
        require(node in outputs or not node.inputs, f"%{node.name}, a cache's last version, must be an output")


def _check_symbols(graph: Graph) -> None:
    """A step gives symbols their values by name."""
    bounds: dict[str, int] = {}
    for dim in (dim for kind in {node.types[0] for node in graph.nodes} for dim in kind.shape):
        if isinstance(dim, Symbol) and (other := bounds.setdefault(dim.name, dim.bound)) != dim.bound:
            low, high = sorted((other, dim.bound))
            raise GraphError(f"two symbols are named {dim.name}, with the bounds {low} and {high}: rename one")


def _check_types(node: Node) -> None:
    require(result_types(node.op, node.inputs) == node.types, "its types break the op's rule")
    if isinstance(node.op, Pick):
        require(node.inputs[0].types[node.op.index :][:1] == node.types, "its operand has no such result")
        return
    for operand in node.inputs:
        require(len(operand.types) == 1, "an operand has several results: pick one")
    if node.op.is_view:
        require(not isinstance(node.inputs[0].op, Weight), "a weight has no views: copy it first")
        require(not isinstance(node.op, Reshape) or alias_of(node), "no strides express this reshape: copy first")


class _CacheVersions:
    """One write per version, and no read of a version that a write has replaced."""

    def __init__(self) -> None:
        self.current: set[Node] = set()
        self.replaced: set[Node] = set()
        self.unpicked: set[tuple[Node, int]] = set()

    def visit(self, node: Node) -> None:
        expected = dict(node.op.cache_operands)
        for index, operand in enumerate(node.inputs):
            if operand in self.replaced:
                raise GraphError(f"it uses %{operand.name}, a cache version that an earlier write replaced")
            if index in expected:
                first = storage_of(operand).node.op
                holds = expected[index]
                allowed = ("keys", "values") if holds == "rows" else (holds,)
                require(isinstance(first, Cache) and first.holds in allowed, f"it needs a cache of {holds}")
            elif operand in self.current:
                raise GraphError(f"it cannot read the cache %{operand.name}")
        for written in node.inputs[: node.op.caches_written]:
            self.current.remove(written)
            self.replaced.add(written)
        if len(node.types) > 1:
            self.unpicked.update((node, result) for result in range(node.op.caches_written))
        elif isinstance(node.op, Pick) and node.op.index < node.inputs[0].op.caches_written:
            require((node.inputs[0], node.op.index) in self.unpicked, "a cache version is picked only once")
            self.unpicked.remove((node.inputs[0], node.op.index))
            self.current.add(node)
        elif isinstance(node.op, Cache) or node.op.caches_written:
            self.current.add(node)
