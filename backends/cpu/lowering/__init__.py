"""Turns a node into stages of kernel tasks. The same code says what is supported, and how much scratch it takes."""

from ....graph import fused_ops, matmuls, ops, state_ops, within_ops
from ..tasks import Stage
from . import attention, heads, matrices, panels, rowwise, scans
from .call import Call, Context, DeclinedError

_LOWERINGS = {
    ops.Map: rowwise.expression,
    ops.Copy: rowwise.copy,
    ops.Mask: rowwise.mask,
    ops.Rope: heads.rope,
    ops.TopK: rowwise.top_k,
    ops.TakeRows: matrices.take_rows,
    matmuls.Linear: panels.linear,
    matmuls.ExpertLinear: matrices.linear,
    matmuls.Matmul: matrices.matmul_of_values,
    ops.WriteRows: heads.write_rows,
    fused_ops.RotateAndWrite: heads.rotate_and_write,
    ops.Scores: attention.unfused,
    ops.Values: attention.unfused,
    fused_ops.Attention: attention.fused,
    within_ops.ScoresWithin: attention.unfused_within,
    within_ops.MaskWithin: rowwise.mask,
    within_ops.ValuesWithin: attention.unfused_within,
    within_ops.AttentionWithin: attention.fused_within,
    state_ops.Convolve: scans.convolve,
    state_ops.Recur: scans.recur,
}


def lower(call: Call, context: Context) -> list[Stage]:
    lowering = _LOWERINGS.get(type(call.op))
    if lowering is None:
        raise DeclinedError(f"it has no kernel for {call.op.name}")
    return lowering(call, context)
