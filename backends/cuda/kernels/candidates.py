"""Finds the best of a row of logits, so that only those go to the host. See `candidates.py` in the back end."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import arrives_last, in_order


@triton.jit
def _read(logits: tensor, column: tensor, live: tensor, among: tensor, C: constexpr) -> tl.tuple:
    """With their order. One that is not finite is above all, so the host hears of it."""
    values = tl.load(logits + column, live & (column < C.columns), 0.0)
    order = tl.where(live & (column < among), in_order(values), -0x7FFFFFFF)
    return values, tl.where(tl.abs(values) < float("inf"), order, 0x7FFFFFFF)


@triton.jit(do_not_specialize=["wanted", "among"])
def select(
    logits: tensor, stride: tensor, wanted: tensor, among: tensor, scratch: tensor, found: tensor, counters: tensor,
    C: constexpr,
) -> None:  # fmt: skip
    """Columns go round into groups. If `wanted` groups reach a floor, the best `wanted` logits reach it too."""
    row = tl.program_id(1)
    logits += row.to(tl.int64) * stride
    maxima, listed = scratch + row * (C.groups + C.room), scratch + row * (C.groups + C.room) + C.groups
    own, turn = tl.program_id(0) * C.lanes + tl.arange(0, C.lanes), tl.arange(0, C.turns)
    column = turn[:, None] * C.groups + own[None, :]
    tl.store(maxima + own, tl.max(_read(logits, column, column >= 0, among, C)[1], 0))
    if arrives_last(counters + row, tl.num_programs(0)):
        group = tl.arange(0, C.groups)
        best = tl.load(maxima + group, cache_modifier=".cg")
        floor = tl.full((), -(1 << 31), tl.int64)
        for bit in range(32):
            higher = floor + (tl.full((), 1 << 31, tl.int64) >> bit)
            floor = tl.where(tl.sum((best >= higher.to(tl.int32)).to(tl.int32), 0) >= wanted, higher, floor)
        least = tl.maximum(floor.to(tl.int32), -0x7FFFFFFE)
        reaches = (best >= least).to(tl.int32)
        place, groups = tl.cumsum(reaches, 0) - 1, tl.sum(reaches, 0)
        tl.store(listed + place, group, (reaches == 1) & (place < C.room))
        tl.debug_barrier()
        found += row * 2 * C.room
        count, first = groups * 0, groups * 0
        while first < tl.minimum(groups, C.room):
            index = first + tl.arange(0, C.lanes)[:, None]
            chosen = tl.load(listed + index, index < groups, 0) + turn[None, :] * C.groups
            values, order = _read(logits, chosen, index < groups, among, C)
            hits = (order >= least).to(tl.int32)
            in_group = tl.sum(hits, 1)
            slot = count + (tl.cumsum(in_group, 0) - in_group)[:, None] + tl.cumsum(hits, 1)
            tl.store(found + slot, chosen, (hits == 1) & (slot < C.room))
            tl.store(found + C.room + slot, values.to(tl.int32, bitcast=True), (hits == 1) & (slot < C.room))
            count += tl.sum(in_group, 0)
            first += C.lanes
        tl.store(found, count)
