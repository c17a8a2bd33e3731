"""Fills a matmul's slots: its epilogue with the expression that follows it, its prologue with the one before."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import cast

from ...graph.expressions import CONCAT, Expression
from ...graph.matmuls import Linear, Projected, Projection, Unpacked
from ...graph.node import Node
from ...graph.ops import Map
from ..rewrite import Rewrite
from .chains import joined


def fuse_epilogue(node: Node, ctx: Rewrite) -> Node | None:
    """Apply an expression while the products are still in registers. Of two, as in a gate, neither is written."""
    products = [x for x in reversed(node.inputs) if _is_bare(x) and x.type == node.type and ctx.used_once(x)]
    # An adapter's second product comes last. It takes the epilogue, so that the others can run side by side.
    products = [x for x in products if _factor(x) == "b"] or products
    pairs = [pair for pair in combinations(reversed(products), 2) if _go_together(*pair)]
    for group in [*pairs, *([each] for each in products)]:
        ops, unpacked = [cast(Linear, each.op) for each in group], [_unpacked(each) for each in group]
        epilogue, others = joined([node], first=group)
        if not epilogue.suits_registers(len(group)):
            continue
        bare = [each.projections[0] for each in ops]
        biased, scaled = tuple(each.biased[0] for each in bare), tuple(bool(each.scaled) for each in bare)
        op = replace(ops[0], projections=(Projection(biased, epilogue, scaled if any(scaled) else (), bare[0].factor),))
        matrices, affine = ([x for each in unpacked for x in each.projections[0][part]] for part in range(2))
        operands = unpacked[0]._replace(projections=[Projected(matrices, affine, others)])
        if fused := ctx.if_supported(op, *operands.flat(), parts=[*group, node]):
            return fused
    return None


def _is_bare(node: Node) -> bool:
    """An adapter's first product stays bare: its scales may not be there yet when it moves up to its neighbours."""
    single = isinstance(node.op, Linear) and len(node.types) == 1 and node.op.projections[0].epilogue is None
    return single and _factor(node) != "a"


def _factor(node: Node) -> str | None:
    return node.op.projections[0].factor if isinstance(node.op, Linear) else None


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


def fuse_adapter(node: Node, ctx: Rewrite) -> Node | None:
    """An adapter's first product is too thin to share among threads, so it runs beside the others of its x."""
    if _factor(node) != "a" or type(node.op) is not Linear:
        return None
    x = node.inputs[0]
    waiting = [user for user in ctx.users(x) if type(user.op) is Linear and ctx.rewritten(user) is None]
    users = [user for user in waiting if user.device == node.device and ctx.already_there(user.inputs[1:])]
    moved = [user.with_inputs((x, *(ctx.already_there(user.inputs[1:]) or ()))) for user in users]
    if len(users) < 2 or not (fused := _side_by_side([x], None, moved, moved, f"{x.name}.linear", ctx)):
        return None
    ctx.replace_by_results(users, fused)
    return ctx.rewritten(ctx.original(node))


def _with_prologue(x: Node, users: Sequence[Node], name: str, ctx: Rewrite) -> Node | None:
    expression = cast(Map, x.op).expression
    return None if expression.function == CONCAT else _side_by_side(x.inputs, expression, users, [x, *users], name, ctx)


def _side_by_side(
    xs: Sequence[Node],
    prologue: Expression | None,
    users: Sequence[Node],
    parts: Sequence[Node],
    name: str,
    ctx: Rewrite,
) -> Node | None:
    ops = [cast(Linear, user.op) for user in users]
    op = replace(ops[0], prologue=prologue, projections=tuple(each.projections[0] for each in ops))
    operands = Unpacked(xs, [_unpacked(user).projections[0] for user in users], _unpacked(users[0]).chosen)
    return ctx.if_supported(op, *operands.flat(), parts=parts, name=name)
