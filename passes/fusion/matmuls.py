"""Fills a matmul's slots: its epilogue with the expression that follows it, its prologue with the one before."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import cast

from ...graph.expressions import CONCAT
from ...graph.matmuls import Linear, Projected, Projection, Unpacked
from ...graph.node import Node
from ...graph.ops import Map
from ..rewrite import Rewrite
from .chains import joined


def fuse_epilogue(node: Node, ctx: Rewrite) -> Node | None:
    """Apply an expression while the products are still in registers. Of two, as in a gate, neither is written."""
    products = [x for x in reversed(node.inputs) if _is_bare(x) and x.type == node.type and ctx.used_once(x)]
    pairs = [pair for pair in combinations(reversed(products), 2) if _go_together(*pair)]
    for group in [*pairs, *([each] for each in products)]:
        ops, unpacked = [cast(Linear, each.op) for each in group], [_unpacked(each) for each in group]
        epilogue, others = joined([node], first=group)
        if not epilogue.suits_registers(len(group)):
            continue
        bare = [each.projections[0] for each in ops]
        biased, scaled = tuple(each.biased[0] for each in bare), tuple(bool(each.scaled) for each in bare)
        op = replace(ops[0], projections=(Projection(biased, epilogue, scaled if any(scaled) else ()),))
        matrices, affine = ([x for each in unpacked for x in each.projections[0][part]] for part in range(2))
        operands = unpacked[0]._replace(projections=[Projected(matrices, affine, others)])
        if fused := ctx.if_supported(op, *operands.flat(), parts=[*group, node]):
            return fused
    return None


def _is_bare(node: Node) -> bool:
    return isinstance(node.op, Linear) and len(node.types) == 1 and node.op.projections[0].epilogue is None


def _unpacked(node: Node) -> Unpacked[Node]:
    return cast(Linear, node.op).unpack(node.inputs)


def _go_together(a: Node, b: Node) -> bool:
    first, second = _unpacked(a), _unpacked(b)
    (matrix,), (other,) = a.op.weight_matrices(a.inputs), b.op.weight_matrices(b.inputs)
    # Apart, borrowed stacks of experts take turns in one piece of the arena.
    borrowed = first.chosen is not None and {matrix.device, other.device} != {a.device}
    return (first.x, first.chosen, matrix.shape) == (second.x, second.chosen, other.shape) and not borrowed


def fuse_prologue(node: Node, ctx: Rewrite) -> Node | None:
    """Work x out on the way to quantizing it."""
    x = node.inputs[0]
    return _with_prologue(x, [node], node.name, ctx) if isinstance(x.op, Map) and ctx.used_once(x) else None


def fuse_shared_prologue(x: Node, ctx: Rewrite) -> None:
    """Work x out and quantize it once for all its projections, and run them side by side."""
    users = ctx.users(x)
    if len(users) < 2 or ctx.is_output(x) or any(type(user.op) is not Linear for user in users):
        return
    # They move up to x, so their other operands must be there already.
    moved = [user.with_inputs((x, *others)) for user in users if (others := ctx.already_there(user.inputs[1:]))]
    if len(moved) == len(users) and (fused := _with_prologue(x, moved, f"{x.name}.linear", ctx)):
        ctx.replace_by_results(users, fused)


def _with_prologue(x: Node, users: Sequence[Node], name: str, ctx: Rewrite) -> Node | None:
    expression, ops = cast(Map, x.op).expression, [cast(Linear, user.op) for user in users]
    if expression.function == CONCAT:
        return None
    op = replace(ops[0], prologue=expression, projections=tuple(each.projections[0] for each in ops))
    operands = Unpacked(x.inputs, [_unpacked(user).projections[0] for user in users], _unpacked(users[0]).chosen)
    return ctx.if_supported(op, *operands.flat(), parts=[x, *users], name=name)
