"""Rope, cache writes and attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....graph import fused_ops, ops
from ....graph.expressions import Expression, operand
from ....graph.record import record
from ....graph.rotary import Rotary
from ..layout import cache_planes
from .call import (
    Call,
    Context,
    Count,
    Counters,
    DeclinedError,
    Launch,
    Operand,
    Pointer,
    Table,
    Work,
    are_settled,
    fixed_width,
    optional,
    power_of_two,
    tiles,
)
from .expressions import Formula, Slot
from .followers import NO_FOLLOWERS
from .tiles import BLACKWELL, ENOUGH_PROGRAMS, MATVEC_TOKENS, SMALL_BATCH, TENSOR_CORES, exact_dot

_WIDEST_FUSED_HEAD = 512
_WIDE = 256
_WIDEST_REST = 128
_WIDEST_HEAD = 1024
_MOST_PARTS = 32
_MERGED_IN_A_WARP = 2048
"""Values at a time, which is 64 registers."""
NO_WINDOW = 1 << 30


@record
class Heads:
    """Of a cache, or of queries: the `size` values from `start` on, of the `stride` that each head has."""

    dtype: str
    heads: int
    size: int
    padded: int
    stride: int
    start: int = 0


@record
class Turn:
    dims: int
    adjacent: bool
    magnitude: float
    axes: int
    """How many positions a token has, if the pairs choose among them; else 0."""


@record
class AttentionTile:
    span: int
    group: int
    rows: int
    cells: int
    window: int
    scale: float
    dot: str
    parts: int = 1
    """How many programs share the positions. It is a power of two."""
    merged: int = 1
    """How many rows the last of them merges at a time."""
    alone: int = 0
    """So few positions are not shared, which saves merging them."""


def heads_of(x: Operand) -> Heads:
    if fixed_width(x) > _WIDEST_HEAD or not isinstance(x.type.shape[-2], int):
        raise DeclinedError(f"it takes a fixed number of heads, of at most {_WIDEST_HEAD} values")
    if x.type.dtype.name not in ("f32", "f16", "q8_0", "q4_0"):
        raise DeclinedError(f"it has no kernel for a {x.type.dtype} cache")
    return Heads(x.type.dtype.name, x.type.bounds[-2], x.width, _padded(x.width), x.width)


def _padded(size: int) -> int:
    return max(power_of_two(size), 16)


def _part(cache: Operand, start: int, stop: int) -> Heads:
    if stop % (block := cache.type.dtype.block_values):
        raise DeclinedError(f"a latent of {stop} ends within one of {cache.type.dtype}'s blocks of {block}")
    return replace(heads_of(cache), size=stop - start, padded=_padded(stop - start), start=start)


def _cache(cache: Operand) -> tuple[Pointer, Pointer | None]:
    """Its codes or floats, and its scales."""
    if not cache.type.dtype.quantized:
        return cache.pointer, None
    codes, scales = cache_planes(cache.type)
    return Pointer(cache.address, codes, "int8"), Pointer(cache.address + codes, scales, "float16")


def by_head(name: str, x: Operand) -> dict[str, Any]:
    if x.strides[2] != 1 and x.width > 1:
        raise DeclinedError("it takes heads whose values are neighbours")
    return {name: x.pointer, f"{name}_outer": x.strides[0], f"{name}_inner": x.strides[1]}


def slot_arguments(operands: str, code: str, slot: Slot | None) -> dict[str, Any]:
    return {operands: slot and slot.operands, code: slot and slot.code}


def _prologue(expression: Expression | None, operands: Sequence[Operand]) -> Slot | None:
    expression = expression or operand(0)
    return (
        Formula(expression, tuple(operands), expression.shape([x.type.shape for x in operands])).slot
        if operands
        else None
    )


def rotate_and_write(call: Call, context: Context) -> list[Work]:
    rotary: Rotary | None = None
    keys = values = slots = q = k = v = None
    rope: Sequence[Operand] = ()
    match call.op:
        case ops.Rope(rotary):
            q, rope = _prologue(None, call.operands[:1]), call.operands[1:]
        case fused_ops.RotateAndWrite(rotary, k_prologue, q_prologue) as op:
            keys, values, slots, rows, ks, qs, rope = op.unpack(call.operands)
            q, k, v = _prologue(q_prologue, qs), _prologue(k_prologue, ks), _prologue(None, [rows])
        case ops.WriteRows():
            values, rows, slots = call.operands
            v = _prologue(None, [rows])
        case other:
            raise DeclinedError(f"it has no kernel for {other.name}")
    queries, (positions, divisors) = call.results[-1] if q else None, (*rope, None, None)[:2]
    arguments = slot_arguments("q", "QX", q) | slot_arguments("k", "KX", k) | slot_arguments("v", "VX", v)
    arguments |= {"slots": optional(slots), "positions": optional(positions), "divisors": optional(divisors)}
    arguments["keys"], arguments["key_scales"] = _cache(keys) if keys else (None, None)
    arguments["values"], arguments["value_scales"] = _cache(values) if values else (None, None)
    shapes = {"Q": queries and heads_of(queries), "K": keys and heads_of(keys), "V": values and heads_of(values)}
    present = [shape for shape in shapes.values() if isinstance(shape, Heads)]
    height = context.row_tile(max(shape.padded for shape in present))[0]
    tokens = (slots or rope[0]).type.shape[0]
    arguments |= {
        **shapes,
        "queries": optional(queries),
        "count": Count(tokens),
        "frequencies": rotary and Table(np.append(rotary.frequencies(), np.array(rotary.axes, np.float32)).tobytes()),
        "R": rotary and Turn(rotary.dims, rotary.adjacent, rotary.magnitude, rope[0].width if rotary.axes else 0),
        "ROWS": height,
        "EARLY": are_settled(slots, positions, divisors),
        **NO_FOLLOWERS,
    }
    grid = (tiles(context.most(tokens) * max(shape.heads for shape in present), height), len(present))
    return [Launch("cache.rotate_and_write", grid, arguments)]


def _addressing(table: Operand, sequences: Operand, positions: Operand, ahead: Operand | None = None) -> dict[str, Any]:
    pages = {"table": table.dense, "table_stride": table.width}
    return {
        **pages,
        "sequences": sequences.dense,
        "positions": positions.dense,
        "ahead": optional(ahead),
        "count": Count(positions.type.shape[0]),
    }


def fused(call: Call, context: Context) -> list[Work]:
    assert isinstance(call.op, fused_ops.Attention)
    (q, keys, table, sequences, positions, values, *others), (y,) = call.operands, call.results
    key_heads, value_heads, heads = heads_of(keys), heads_of(values), heads_of(q).heads
    latent, rest = call.op.latent, None
    if latent:
        key_heads = value_heads = _part(keys, 0, latent)
        rest = _part(keys, latent, keys.width) if latent < keys.width else None
    group, widest = heads // key_heads.heads, max(key_heads.padded, value_heads.padded)
    if widest > _WIDEST_FUSED_HEAD:
        raise DeclinedError(f"it fuses heads of at most {_WIDEST_FUSED_HEAD}, and these are {max(q.width, y.width)}")
    if rest and rest.size > _WIDEST_REST:
        raise DeclinedError(f"it fuses keys of at most {_WIDEST_REST} beyond their latent, and these have {rest.size}")
    tokens = context.most(q.type.shape[0])
    # Tokens of different sequences share no keys, so they gain nothing from sharing a program.
    apart = tokens <= max(MATVEC_TOKENS, table.type.bounds[0])
    exact = "f32" in (key_heads.dtype, value_heads.dtype)
    splits = (apart or tokens <= SMALL_BATCH) and not context.plain
    rows, cells, warps, stages = _attention_tile(widest, apart or splits, exact, context)
    shape = {"size": widest, "cache": key_heads.dtype, "heads": heads, "group": group, "tokens": tokens, "apart": apart}
    usual = {"rows": rows, "cells": cells, "warps": warps, "stages": stages, "programs": ENOUGH_PROGRAMS * splits}
    rows, cells, warps, stages, enough, alone = context.tuned("attention", shape, **usual, alone=128)
    span = tiles(group, rows) * rows if apart else group
    programs, mergeable = tiles(tokens * span, rows), warps * _MERGED_IN_A_WARP // value_heads.padded
    sharing = min(min(enough, Counters().length) // (programs * key_heads.heads), _MOST_PARTS, mergeable)
    parts = power_of_two(max(sharing, 1) + 1) // 2
    dot = ("ieee" if widest > _WIDE else exact_dot(context)) if exact else "f16"  # TF32's parts need more memory
    merged = min(mergeable // parts, rows, power_of_two(group) if apart else rows)
    window = call.op.window or NO_WINDOW
    tile = AttentionTile(span, group, rows, cells, window, call.op.scale, dot, parts, merged, alone)
    addressing = table, sequences, positions, others.pop(0) if call.op.ahead else None
    arguments = by_head("q", q) | _addressing(*addressing) | {"EARLY": are_settled(*addressing), **NO_FOLLOWERS}
    arguments |= {"y": y.dense, "shared": None, "K": key_heads, "REST": rest, "V": value_heads, "A": tile}
    arguments["keys"], arguments["key_scales"] = _cache(keys)
    arguments["values"], arguments["value_scales"] = (None, None) if latent else _cache(values)
    sinks = Formula(operand(0), (others.pop(0),), q.type.shape).slot if call.op.sinks else None
    modifier = Formula(call.op.modifier, tuple(others), q.type.shape, given=1).slot if call.op.modifier else None
    arguments |= slot_arguments("sinks", "SINKS", sinks) | slot_arguments("others", "MODIFIER", modifier)
    if parts > 1:
        results, totals = (context.scratch(tokens * heads * parts * width, "float32") for width in (y.width, 2))
        arguments["shared"] = (results, totals, Counters())
    return [Launch("attention.attention", (programs, key_heads.heads, parts), arguments, warps, stages)]


def _attention_tile(size: int, few: bool, exact: bool, context: Context) -> tuple[int, int, int, int]:
    """Rows, cache cells, warps and stages."""
    if exact or context.capability < TENSOR_CORES:  # both operands then lie in shared memory as f32
        return 8 if size > _WIDE else 16, 16, 4 if size <= 128 else 8, 1
    if size > _WIDE:
        return 16, 16, 8, 1
    if few:
        return 16, 64 if size <= 128 else 32, 4, 2
    if size > 128:
        return 32, 32, 8, 2
    # The largest tiles that do not spill.
    return 128 if context.capability < BLACKWELL else 64, 16 if context.capability == TENSOR_CORES else 32, 8, 2


def unfused(call: Call, context: Context) -> list[Work]:
    assert isinstance(call.op, ops.CacheRead)
    (x, cache, *addressing), (y,) = call.operands, call.results
    held, heads, strides = heads_of(cache), x.type.bounds[1], by_head("x", x)
    if isinstance(call.op, ops.Values) and call.op.latent:
        held = _part(cache, 0, call.op.latent)
    arguments = {"x": x.pointer, "outer": strides["x_outer"], "inner": strides["x_inner"], **_addressing(*addressing)}
    arguments["cache"], arguments["scales"] = _cache(cache)
    arguments |= {"width": Count(call.op.columns) if isinstance(call.op, ops.Scores) else None}
    arguments |= {"y": y.dense, "y_stride": y.width, "C": held, "GROUP": heads // held.heads}
    arguments |= {"WINDOW": call.op.window or NO_WINDOW, "CELLS": unfused_cells(held, context)}
    return [Launch("attention.cache_product", (context.most(x.type.shape[0]), heads), arguments)]


def unfused_cells(held: Heads, context: Context) -> int:
    return int(context.tuned("unfused attention", {"size": held.padded}, cells=max(4096 // held.padded, 4))[0])
