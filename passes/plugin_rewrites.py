"""Rewrites that users register. They run on the graph as it was built, so every check and pass sees their work."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import GraphError, OptionError
from ..graph.blame import blame
from ..graph.builder import Builder
from ..graph.node import Graph, Node
from ..graph.ops import Leaf
from ..graph.record import record
from ..graph.splits import does_work
from ..graph.verifier import verify

Rule = Callable[[Builder, Node], Node | None]
RuleT = TypeVar("RuleT", bound=Rule)


@record
class PluginRewrite:
    name: str
    rule: Rule
    module: str
    """Where it was registered."""


REGISTERED: list[PluginRewrite] = []


def rewrite(rule: RuleT) -> RuleT:
    """Register a function that is given a builder and each node, and returns the node's replacement or None."""
    if not callable(rule):
        raise OptionError("seamline.rewrite takes no arguments: write @seamline.rewrite above a function of (g, node).")
    module = sys._getframe(1).f_globals.get("__name__", "")
    REGISTERED.append(PluginRewrite(getattr(rule, "__name__", "rule"), rule, module))
    return rule


def apply_rewrites(graph: Graph, rewrites: Sequence[PluginRewrite]) -> tuple[Graph, list[str]]:
    """Each sees every node once, in the graph that those before it left. Also gives a line for each, for the plan."""
    notes = []
    for each in rewrites:
        try:
            graph, replaced = _rebuilt(graph, each.rule)
        except Exception as error:
            raise GraphError(f"In the rewrite {each.name}: {blame(error, each.module)}") from error
        counts = ", ".join(f"{count} of {op}" for op, count in replaced.items())
        notes.append(f"the rewrite {each.name} replaced {f'these nodes: {counts}' if counts else 'no node'}")
    return graph, notes


def _rebuilt(graph: Graph, rule: Rule) -> tuple[Graph, Counter[str]]:
    g, replaced = Builder(), Counter[str]()
    g._reserve_names(graph)
    new: dict[Node, Node] = {}
    for original in graph.nodes:
        node = new[original] = g._adopt(original, tuple(new[x] for x in original.inputs))
        if does_work(node) and len(node.types) == 1 and (replacement := rule(g, node)) not in (None, node):
            if not isinstance(replacement, Node) or replacement.types != node.types:
                raise GraphError(f"it must return None or a node of {node.type} for {node.name}, not {replacement!r}")
            new[original] = replacement
            replaced[node.op.name] += 1
    result = Graph.pruned(g._nodes, {name: new[node] for name, node in graph.outputs.items()})
    known = {node.name for node in graph.nodes if isinstance(node.op, Leaf)}
    if added := [node.name for node in result.nodes if isinstance(node.op, Leaf) and node.name not in known]:
        raise GraphError(f"it adds {added[0]}, which nothing would fill: use the node's own inputs")
    verify(result)
    return result, replaced
