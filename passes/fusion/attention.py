"""Fuses attention, so that its scores never reach memory. Where it cannot, the plan says why."""

from ...graph.expressions import CONSTANT, Expression, operand
from ...graph.formulas import SOFTMAX, SOFTMAX_WITH_SINK
from ...graph.fused_ops import Attention
from ...graph.node import Node
from ...graph.ops import Map, Mask, Scores, Values
from ..rewrite import Rewrite
from .chains import joined

_SCORES = operand(0)


def fuse_attention(node: Node, ctx: Rewrite) -> Node | None:
    name = node.name.replace("values", "attention")
    fused = _fused(node, name, ctx)
    if isinstance(fused, Node):
        return fused
    what = f"{node.device} does not fuse attention: {fused}; it runs unfused, with its scores in memory"
    ctx.compilation.fall_back(what, name)
    return None


def _fused(node: Node, name: str, ctx: Rewrite) -> Node | str:
    """Or else the reason why not."""
    match node:
        case Node(
            Values(window, latent),
            [Node(Map(softmax), [Node(Mask() as mask, [changed, seen]) as masked, *sinks]) as weights, values, *at],
        ) if softmax in (SOFTMAX, SOFTMAX_WITH_SINK):
            parts = [masked, weights]
        case _:
            return "its weights are not a softmax of masked scores"
    scores, modifier, others = changed, _SCORES, list[Node]()
    if isinstance(changed.op, Map):
        scores = next((x for x in changed.inputs if isinstance(x.op, Scores)), changed)
        (modifier, others), parts = joined([changed], first=[scores]), [changed, *parts]
    if not isinstance(scores.op, Scores) or not modifier.suits_registers(1) or scores.type != changed.type:
        return "its scores are not changed value by value, in one chain of expressions on one device"
    if not ctx.used_once(scores, *parts):
        return "its scores or weights are used elsewhere too"
    queries, keys, *scored_at = scores.inputs
    if any(user.op.caches_written for user in ctx.users(keys)):
        return "its keys are written again after they are scored"
    if latent and values is not keys:
        return "its values lie in other keys than those that it scores"
    same_positions = [x.name for x in (*scored_at, seen)] == [x.name for x in (*at, at[2])]
    if not same_positions or not scores.op.window == mask.window == window:
        return "its scores, mask and values differ in their positions or windows"
    scale, modifier = _without_scale(modifier)
    op = Attention(window, scores.op.columns, scale, None if modifier is _SCORES else modifier, bool(sinks), latent)
    fused = ctx.if_supported(op, queries, keys, *at, values, *sinks, *others, parts=[scores, *parts, node], name=name)
    return fused or str(ctx.refusal)


def _without_scale(modifier: Expression) -> tuple[float, Expression]:
    """A kernel scales the queries, which is less work than scaling the scores."""
    match [term for term in modifier.terms if _SCORES in term.arguments]:
        case [Expression("mul", [_, factor]) as scaled] if factor.function == CONSTANT:
            return factor.value, modifier.replacing({scaled: _SCORES})
    return 1.0, modifier
