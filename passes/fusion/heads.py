"""Fuses what lies between a layer's projections and its attention: expressions, rope, and both cache writes."""

from collections.abc import Sequence

from ...graph.expressions import CONCAT, Expression
from ...graph.fused_ops import Attention, RotateAndWrite
from ...graph.node import Node
from ...graph.ops import Map, Rope, WriteRows
from ..rewrite import Rewrite


def fuse_heads(values: Node, ctx: Rewrite) -> Node | None:
    """Matches at the write of the values, which comes last. Gives that write's replacement."""
    match ctx.users(values):
        case [Node(Attention(), [old_queries, old_keys, _, _, _, old_values, *_]), *_] if not ctx.rewritten(old_values):
            queries, keys = ctx.rewritten(old_queries), ctx.rewritten(old_keys)
        case _:
            return None
    if not (keys and isinstance(keys.op, WriteRows) and keys.inputs[2] is values.inputs[2]):
        return None
    # The keys are written later than before, which only the attention that reads both may notice.
    if ctx.users(keys) != ctx.users(values) or len(ctx.users(keys.inputs[0])) != 1:
        return None
    (key_cache, k, slots), (value_cache, v, _) = keys.inputs, values.inputs
    op, results, parts, heads = RotateAndWrite(None), [keys, values], [], [k]
    if queries and isinstance(k.op, Rope) and _same_rope(queries, k) and ctx.used_once(queries, k):
        (k_prologue, ks), (q_prologue, qs) = _before_rope(k, ctx), _before_rope(queries, ctx)
        op, results = RotateAndWrite(k.op.rotary, k_prologue, q_prologue), [*results, queries]
        parts = [*[k.inputs[0]] * bool(k_prologue), *[queries.inputs[0]] * bool(q_prologue), queries, k]
        heads = [*ks, *qs, *k.inputs[1:]]
    operands = (key_cache, value_cache, slots, v, *heads)
    if fused := ctx.if_supported(op, *operands, parts=[*parts, keys, values], name=f"{keys.name}.heads"):
        ctx.replace_by_results(results, fused)
    return ctx.rewritten(old_values)


def _same_rope(a: Node, b: Node) -> bool:
    return a.op == b.op and a.inputs[1:] == b.inputs[1:]


def _before_rope(rope: Node, ctx: Rewrite) -> tuple[Expression | None, Sequence[Node]]:
    x = rope.inputs[0]
    if isinstance(x.op, Map) and x.op.expression.function != CONCAT and x.device == rope.device and ctx.used_once(x):
        return x.op.expression, x.inputs
    return None, [x]
