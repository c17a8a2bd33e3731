"""The rewrite driver. It owns traversal, rewiring and dead nodes; a rule only matches and builds."""

from collections.abc import Callable, Sequence

from ..graph.alias import is_cache
from ..graph.node import Graph, Node, Op, Placement, Precision, result_types
from ..graph.ops import Pick, Weight
from .target import Compilation

_FUSED = "; fused from "

Rule = Callable[[Node, "Rewrite"], Node | None]
"""Gives a node's replacement, or None to keep it. The node's operands are already rewritten."""


class Rewrite:
    def __init__(self, graph: Graph, compilation: Compilation) -> None:
        self.compilation = compilation
        self.refusal: str | None = None
        """Why the last `if_supported` gave None."""
        self._users = graph.users
        self._outputs = set(graph.outputs.values())
        self._originals: dict[Node, Node] = {}
        self._replacements: dict[Node, Node] = {}
        self._emitted: dict[Node, None] = {}

    def users(self, node: Node) -> Sequence[Node]:
        """As they were before this rewrite."""
        return self._users[self.original(node)]

    def is_output(self, node: Node) -> bool:
        return self.original(node) in self._outputs

    def original(self, node: Node) -> Node:
        return self._originals.get(node, node)

    def rewritten(self, original: Node) -> Node | None:
        """None if it is still to be visited."""
        return self._replacements.get(original)

    def already_there(self, originals: Sequence[Node]) -> list[Node] | None:
        """What has become of them, for a node that moves up to here. None if one is still to be worked out."""
        if any(node.inputs and node not in self._replacements for node in originals):
            return None
        return [self._replacements.get(node, node) for node in originals]

    def used_once(self, *nodes: Node) -> bool:
        return all(len(self.users(node)) == 1 and not self.is_output(node) for node in nodes)

    def if_supported(self, op: Op, *inputs: Node, parts: Sequence[Node], name: str | None = None) -> Node | None:
        """One node for all of `parts`, on the device that they share. Fusion never moves work."""
        last = parts[-1]
        if any(part.device != last.device for part in parts):
            self.refusal = "its parts are on different devices"
            return None
        marks = [part.precision for part in parts if part.precision]
        precision = Precision(*map(max, zip(*(vars(mark).values() for mark in marks), strict=True))) if marks else None
        anchor, count = _anchor(parts), sum(part.placement.parts for part in parts if part.placement)
        reason = f"{anchor.reason.partition(_FUSED)[0]}{_FUSED}{count} nodes"
        placement = Placement(last.device, reason, anchor.fell_back, count)
        fused = Node(op, inputs, result_types(op, inputs), name or last.name, last.layer, precision, placement)
        self.refusal = self.compilation.target.devices[last.device].supports_op(fused).refusal
        return None if self.refusal else fused

    def replace_by_results(self, nodes: Sequence[Node], fused: Node) -> None:
        """Let each of `nodes`, whose users are still to be visited, become one result of `fused`."""
        for index, node in enumerate(nodes):
            pick = Node(Pick(index, node.type), (fused,), node.types, node.name, node.layer, None, fused.placement)
            self._replacements[self.original(node)] = pick

    def apply(self, graph: Graph, rule: Rule) -> Graph:
        replacements = self._replacements
        for original in graph.nodes:
            node = replacements.get(original)
            if node is None:
                inputs = tuple([replacements[operand] for operand in original.inputs])
                node = original if inputs == original.inputs else original.with_inputs(inputs)
                self._originals[node] = original
                node = replacements[original] = rule(node, self) or node
            self._originals[node] = original
            self._emit(node)
        return Graph.pruned(self._emitted, {name: replacements[node] for name, node in graph.outputs.items()})

    def _emit(self, node: Node) -> None:
        # Recurses only through what one rule has built, and the weights that it reached ahead for.
        if node not in self._emitted:
            for operand in node.inputs:
                self._emit(operand)
            self._emitted[node] = None


def rewrite(graph: Graph, rule: Rule, compilation: Compilation) -> Graph:
    return Rewrite(graph, compilation).apply(graph, rule)


def _anchor(parts: Sequence[Node]) -> Placement:
    """The placement of the part that holds the most in weights or cache."""

    def held(part: Node) -> int:
        return sum(x.type.nbytes for x in part.inputs if isinstance(x.op, Weight) or is_cache(x))

    placement = max(parts, key=held).placement
    assert placement is not None
    return placement
