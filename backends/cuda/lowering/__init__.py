"""Turns a node into launches. The same code says what is supported, and how much scratch it takes."""

from collections.abc import Callable, Iterable

from ....graph import fused_ops, matmuls, ops, state_ops, within_ops
from ....graph.alias import alias_of, weight_of
from ....graph.node import Node, Precision
from ....graph.record import record
from ...interface import Bindings
from .. import OLDEST_CAPABILITY
from ..layout import PIECE_BYTES, has_layout
from . import attention, matrices, rowwise, state, value_product, within
from .call import Call, Context, DeclinedError, Launch, Operand, Work
from .followers import with_followers
from .tiles import overlaps
from .tuning import Tuning, from_table

_LOWERINGS: dict[type, Callable[[Call, Context], list[Work]]] = {
    ops.Map: rowwise.expression,
    ops.Mask: rowwise.mask,
    ops.TopK: rowwise.top_k,
    ops.Copy: matrices.copy,
    ops.TakeRows: matrices.take_rows,
    matmuls.Linear: matrices.linear,
    matmuls.ExpertLinear: matrices.linear,
    matmuls.Matmul: value_product.multiply_values,
    **dict.fromkeys((ops.Rope, ops.WriteRows, fused_ops.RotateAndWrite), attention.rotate_and_write),
    ops.Scores: attention.unfused,
    ops.Values: attention.unfused,
    fused_ops.Attention: attention.fused,
    within_ops.ScoresWithin: within.unfused,
    within_ops.MaskWithin: rowwise.mask,
    within_ops.ValuesWithin: within.unfused,
    within_ops.AttentionWithin: within.fused,
    state_ops.Convolve: state.convolve,
    state_ops.Recur: state.recur,
}

FAMILIES: dict[type, str] = {
    matmuls.Linear: "matmul",
    matmuls.ExpertLinear: "matmul",
    matmuls.Matmul: "matmul",
    fused_ops.Attention: "attention",
    within_ops.AttentionWithin: "attention",
    state_ops.Recur: "recurrence",
}
"""The ops whose kernels have a plain variant."""


@record
class Traits:
    """All that lowering knows of a card."""

    capability: int
    tuning: Tuning = from_table
    plain: frozenset[str] = frozenset()
    """The families that run as on the oldest card, whose tiles are too small for sm_90's matrix instructions."""

    def context(self, call: Call, bucket: int, scratch_address: int = 0) -> Context:
        plain = FAMILIES.get(type(call.op)) in self.plain
        return Context(OLDEST_CAPABILITY if plain else self.capability, bucket, self.tuning, plain, scratch_address)

    def work(self, calls: Iterable[tuple[Call, int]], bucket: int) -> list[Work]:
        """Of consecutive calls, each with the address of its scratch."""
        work = [each for call, at in calls for each in lower(call, self.context(call, bucket, at))]
        context = Context(self.capability, bucket, self.tuning)
        if self.plain:
            return work
        work = with_followers(work, context)
        if overlaps(context):  # but not the first: what comes before it may be writing weights or inputs
            work[1:] = [each._replace(overlaps=True) if isinstance(each, Launch) else each for each in work[1:]]
        return work


def lower(call: Call, context: Context) -> list[Work]:
    lowering = _LOWERINGS.get(type(call.op))
    if lowering is None:
        raise DeclinedError(f"it has no kernel for {call.op.name}")
    for operand in call.operands:
        if not has_layout(operand.type.dtype):
            raise DeclinedError(f"it has no kernel for {operand.type.dtype} weights")
        if operand.type.dtype.quantized and operand.type.dtype.nbytes(operand.width) > PIECE_BYTES // 2:
            raise DeclinedError(f"it repacks rows of at most {PIECE_BYTES >> 11} KiB")
    return lowering(call, context)


def call_of(node: Node, bindings: Bindings | None = None) -> Call:
    """Without bindings, every address is 0."""
    operands = [_operand(source) for source in node.inputs]
    results = [Operand(kind, kind.strides) for kind in node.types]
    if bindings:
        operands = [o._replace(address=t.address) for o, t in zip(operands, bindings.operands(node), strict=True)]
        results = [r._replace(address=t.address) for r, t in zip(results, bindings.results[node], strict=True)]
    return Call(node.op, tuple(operands), tuple(results), node.precision or Precision(wide=True))


def _operand(node: Node) -> Operand:
    if not node.op.is_view:
        return Operand(
            node.type, node.type.strides, weight_of(node) is not None, is_input=isinstance(node.op, ops.Input)
        )
    alias = alias_of(node)
    assert alias is not None
    return Operand(node.type, alias.strides)
