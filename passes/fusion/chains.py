"""Fuses each chain of expressions into one, so that the values between them never reach memory."""

from collections.abc import Mapping, Sequence
from typing import cast

from ...graph.expressions import CONCAT, Expression, operand
from ...graph.node import Graph, Node
from ...graph.ops import Map
from ..rewrite import Rewrite, rewrite
from ..target import Compilation

MOST_TERMS = 256
"""Of a chain, counted before its nodes share any. It bounds the time to compile a kernel."""


def fuse_chains(graph: Graph, compilation: Compilation) -> Graph:
    chains = _chains(graph)

    def rule(node: Node, ctx: Rewrite) -> Node | None:
        earlier = chains.get(ctx.original(node))
        if not earlier:
            return None
        parts = [*(cast(Node, ctx.rewritten(each)) for each in reversed(earlier)), node]
        expression, operands = _joined(parts)
        return ctx.if_supported(Map(expression), *operands, parts=parts)

    return rewrite(graph, rule, compilation) if any(chains.values()) else graph


def _chains(graph: Graph) -> Mapping[Node, Sequence[Node]]:
    """For the last node of each: the others, latest first. Nothing outside a chain reads those."""
    chains: dict[Node, list[Node]] = {}
    ends: dict[Node, Node] = {}
    terms: dict[Node, int] = {}
    outputs = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Map):
            continue
        end, *others = {ends.get(user) for user in graph.users[node]} or [None]
        size, inner = len(node.op.expression.terms), node not in outputs and node.op.expression.function != CONCAT
        beside = end is not None and (end.device, end.layer) == (node.device, node.layer)
        if end is not None and beside and inner and not others and terms[end] + size <= MOST_TERMS:
            chains[end].append(node)
            ends[node], terms[end] = end, terms[end] + size
        else:
            chains[node], ends[node], terms[node] = [], node, size
    return chains


def _joined(parts: Sequence[Node]) -> tuple[Expression, list[Node]]:
    values: dict[Node, Expression] = {}
    operands: list[Node] = []
    for part in parts:
        for source in part.inputs:
            if source not in values:
                values[source] = operand(len(operands))
                operands.append(source)
        values[part] = cast(Map, part.op).expression.of(*(values[source] for source in part.inputs))
    return values[parts[-1]], operands
