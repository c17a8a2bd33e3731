"""Attention within texts."""

from typing import Any

from ....graph.within_ops import AttentionWithin, ScoresWithin
from .attention import NO_WINDOW, AttentionTile, by_head, heads_of, slot_arguments, unfused_cells
from .call import Call, Context, Count, DeclinedError, Launch, Operand, Work, tiles
from .expressions import Formula
from .tiles import TENSOR_CORES, exact_dot

_WIDEST_FUSED_HEAD = 256


def _places(positions: Operand, lengths: Operand) -> dict[str, Any]:
    return {"positions": positions.dense, "lengths": lengths.dense, "count": Count(positions.type.shape[0])}


def fused(call: Call, context: Context) -> list[Work]:
    op, (q, k, v, *places), (y,) = call.op, call.operands, call.results
    assert isinstance(op, AttentionWithin)
    keys, values, heads = heads_of(k), heads_of(v), heads_of(q).heads
    widest, exact = max(keys.padded, values.padded), call.precision.activation_bits > 8
    if widest > _WIDEST_FUSED_HEAD:
        raise DeclinedError(f"it fuses heads of at most {_WIDEST_FUSED_HEAD}, and these are {max(q.width, y.width)}")
    rows, cells, warps = _tile(widest, exact, context)
    rows, cells, warps = context.tuned("within", {"size": widest, "exact": exact}, rows=rows, cells=cells, warps=warps)
    dot = exact_dot(context) if exact else "f16"
    tile = AttentionTile(1, heads // keys.heads, rows, cells, op.window or NO_WINDOW, op.scale, dot)
    modifier = Formula(op.modifier, (), q.type.shape, given=1).slot if op.modifier else None
    arguments = by_head("q", q) | by_head("k", k) | by_head("v", v) | _places(*places)
    arguments |= slot_arguments("others", "MODIFIER", modifier)
    arguments |= {"y": y.dense, "K": keys, "V": values, "A": tile, "CAUSAL": op.causal}
    return [Launch("within.attention_within", (tiles(context.most(q.type.shape[0]), rows), heads), arguments, warps)]


def _tile(size: int, exact: bool, context: Context) -> tuple[int, int, int]:
    """Rows, keys and warps: the largest tiles that do not spill."""
    if exact or context.capability < TENSOR_CORES:
        return 16, 16, 4 if size <= 64 else 8
    return (64, 32, 4) if size <= 64 else (32, 32, 8) if size <= 128 else (32, 16, 8)


def unfused(call: Call, context: Context) -> list[Work]:
    (x, held, *places), (y,), scores = call.operands, call.results, isinstance(call.op, ScoresWithin)
    kind, heads = heads_of(held), x.type.bounds[1]
    arguments = by_head("x", x) | by_head("held", held) | _places(*places)
    arguments |= {"width": Count((y if scores else x).type.shape[2]), "y": y.dense, "y_stride": y.width, "H": kind}
    arguments |= {"GROUP": heads // kind.heads, "CELLS": unfused_cells(kind, context)}
    return [Launch("within.product_within", (context.most(x.type.shape[0]), heads), arguments | {"SCORES": scores})]
