"""Fuses each chain of expressions into one, so that the values between them never reach memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from ...graph.expressions import CONCAT, Expression, operand
from ...graph.node import Graph, Node
from ...graph.ops import Map, Mask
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
        expression, operands = joined(parts)
        return ctx.if_supported(Map(expression), *operands, parts=parts)

    return rewrite(graph, rule, compilation) if any(chains.values()) else graph


@dataclass
class _Chain:
    end: Node
    terms: int
    on_scores: bool
    earlier: list[Node] = field(default_factory=list)
    """Latest first. Nothing outside the chain reads them."""
    tables: set[Node] = field(default_factory=set)
    """The values that it looks up in, and so works out anew for each look-up."""

    def admits(self, node: Node, expression: Expression) -> bool:
        beside = (node.device, node.layer) == (self.end.device, self.end.layer)
        # Look-ups within look-ups would double the code at each level.
        nested = node in self.tables and bool(expression.tables)
        # Attention takes no reduction, but can read the result of one.
        suits = expression.pointwise if self.on_scores else expression.function != CONCAT
        return beside and suits and not nested and self.terms + len(expression.terms) <= MOST_TERMS


def _chains(graph: Graph) -> Mapping[Node, Sequence[Node]]:
    """For the last node of each, the others."""
    chains: dict[Node, _Chain] = {}
    outputs = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Map):
            continue
        expression, users = node.op.expression, graph.users[node]
        chain = None if node in outputs else chains.get(users[0])
        if chain and all(chains.get(user) is chain for user in users) and chain.admits(node, expression):
            chain.earlier.append(node)
            chain.terms += len(expression.terms)
        else:
            chain = _Chain(node, len(expression.terms), any(isinstance(user.op, Mask) for user in users))
        chains[node], looked_up = chain, node in chain.tables
        chain.tables.update(x for n, x in enumerate(node.inputs) if looked_up or operand(n) in expression.tables)
    return {node: chain.earlier for node, chain in chains.items() if node is chain.end}


def joined(parts: Sequence[Node], first: Sequence[Node] = ()) -> tuple[Expression, list[Node]]:
    """The last part's value as one expression. Its operands are `first`, and then the others that it gives."""
    values = {node: operand(number) for number, node in enumerate(first)}
    others: list[Node] = []
    for part in parts:
        for source in part.inputs:
            if source not in values:
                values[source] = operand(len(first) + len(others))
                others.append(source)
        values[part] = cast(Map, part.op).expression.of(*(values[source] for source in part.inputs))
    return values[parts[-1]], others
