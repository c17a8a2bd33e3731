"""Fuses attention, so that its scores never reach memory. Where it cannot, the plan says why."""

from ...graph.expressions import CONSTANT, Expression, operand
from ...graph.formulas import SOFTMAX, SOFTMAX_WITH_SINK
from ...graph.fused_ops import Attention
from ...graph.node import Node, Op
from ...graph.ops import Map, Mask, Scores, Values
from ...graph.within_ops import AttentionWithin, MaskWithin, ScoresWithin, ValuesWithin
from ..rewrite import Rewrite
from .chains import joined

_SCORES = operand(0)
_SCORING = (Scores, ScoresWithin)
_SOFTMAXES = (SOFTMAX, SOFTMAX_WITH_SINK)
_DIFFERENT = "its scores, mask and values differ in their positions or windows"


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
    match node.inputs[0]:
        case Node(Map(softmax), [Node(Mask(), [changed, *_]) as masked, *sinks]) as weights if softmax in _SOFTMAXES:
            parts = [masked, weights]
        case _:
            return "its weights are not a softmax of masked scores"
    scores, modifier, others = changed, _SCORES, list[Node]()
    if isinstance(changed.op, Map):
        scores = next((x for x in changed.inputs if isinstance(x.op, _SCORING)), changed)
        (modifier, others), parts = joined([changed], first=[scores]), [changed, *parts]
    if not isinstance(scores.op, _SCORING) or not modifier.suits_registers(1) or scores.type != changed.type:
        return "its scores are not changed value by value, in one chain of expressions on one device"
    if not ctx.used_once(scores, *parts):
        return "its scores or weights are used elsewhere too"
    (queries, keys, *scored_at), (_, values, *at) = scores.inputs, node.inputs
    seen = masked.inputs[1:]
    if [x.name for x in (*scored_at, *seen)] != [x.name for x in (*at, *at[-len(seen) :])]:
        return _DIFFERENT
    scale, rest = _without_scale(modifier)
    slot = None if rest is _SCORES else rest
    op: Op
    match scores.op, masked.op, node.op:
        case ScoresWithin(columns), MaskWithin(window, causal), ValuesWithin() if not sinks and not others:
            op, operands = AttentionWithin(columns, scale, window, causal, slot), [values, *at]
        case Scores(window, columns, ahead=ahead), mask, Values(_, latent) if (
            mask == Mask(window) and node.op == Values(window, latent, ahead=ahead) and len(seen) == 1 + ahead
        ):
            if any(user.op.caches_written for user in ctx.users(keys)):
                return "its keys are written again after they are scored"
            if latent and values is not keys:
                return "its values lie in other keys than those that it scores"
            op = Attention(window, columns, scale, slot, bool(sinks), latent, ahead=ahead)
            operands = [*at[:3], values, *at[3:], *sinks, *others]
        case _:
            return _DIFFERENT
    fused = ctx.if_supported(op, queries, keys, *operands, parts=[scores, *parts, node], name=name)
    return fused or str(ctx.refusal)


def _without_scale(modifier: Expression) -> tuple[float, Expression]:
    """A kernel scales the queries, which is less work than scaling the scores."""
    match [term for term in modifier.terms if _SCORES in term.arguments]:
        case [Expression("mul", [_, factor]) as scaled] if factor.function == CONSTANT:
            return factor.value, modifier.replacing({scaled: _SCORES})
    return 1.0, modifier
