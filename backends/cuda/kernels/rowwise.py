"""Ops that treat each row alone. Generated functions read their operands."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import arrives_last, begin_launch, in_order, loop_bound


@triton.jit
def _map_tile(
    operands: tl.tuple, y: tensor, row: tensor, present: tensor, columns: tensor, first: tensor, step: tensor,
    F: constexpr, STRIDE: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    statistics = F.statistics(operands, row, present)
    for start in range(loop_bound(first), loop_bound(columns), loop_bound(step)):
        column = start + tl.arange(0, WIDTH)[None, :]
        values = F.values(statistics, operands, row, present, column, column < columns, 0)
        tl.store(y + row.to(tl.int64) * STRIDE + column, values, present & (column < columns))


@triton.jit
def _top_k_tile(
    operands: tl.tuple, indices: tensor, row: tensor, present: tensor,
    KEYS: constexpr, COLUMNS: constexpr, COUNT: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, WIDTH)[None, :]
    order = in_order(KEYS.values((row,), operands, row, present, column, column < COLUMNS, 0))
    left = present & (column < COLUMNS)
    rank = tl.full((row.shape[0], WIDTH), COUNT, tl.int32)
    for place in range(COUNT):
        best = tl.max(tl.where(left, order, -0x7FFFFFFF), 1)[:, None]
        first = column == tl.min(tl.where(left & (order == best), column, WIDTH), 1)[:, None]
        rank = tl.where(first, place, rank)
        left &= ~first
    tl.store(indices + row.to(tl.int64) * COUNT + rank, column, rank < COUNT)


@triton.jit
def _run(own: tl.tuple, FOLLOWERS: constexpr, CODES: constexpr, INDEX: constexpr) -> None:
    S: constexpr = FOLLOWERS[INDEX]
    CODE: constexpr = CODES[INDEX]
    for tile in range(S.tiles):
        row = tile * S.rows + tl.arange(0, S.rows)[:, None]
        present = row < tl.load(own[2]) * S.inner
        if S.chosen > 0:
            _top_k_tile(own[0], own[1], row, present, CODE, S.columns, S.chosen, S.width)
        else:
            zero = tl.full((), 0, tl.int32)
            _map_tile(own[0], own[1], row, present, tl.load(own[3]), zero, zero + S.width, CODE, S.columns, S.width)
    tl.debug_barrier()


@triton.jit
def follow(followers: tl.tuple, FOLLOWERS: constexpr, CODES: constexpr) -> None:
    """Every program ends with this. See `lowering/followers.py`."""
    if arrives_last(followers[0], tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)):
        for index in tl.static_range(len(followers) - 1):
            _run(followers[1 + index], FOLLOWERS, CODES, index)


@triton.jit
def map_rows(
    operands: tl.tuple, y: tensor, inner: tensor, count: tensor, width: tensor, followers: tl.tuple,
    F: constexpr, STRIDE: constexpr, ROWS: constexpr, WIDTH: constexpr, FOLLOWERS: constexpr, CODES: constexpr,
) -> None:  # fmt: skip
    begin_launch()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    first, step = tl.program_id(1) * WIDTH, tl.num_programs(1) * WIDTH
    _map_tile(operands, y, row, row < tl.load(count) * inner, tl.load(width), first, step, F, STRIDE, WIDTH)
    if followers is not None:
        follow(followers, FOLLOWERS, CODES)


@triton.jit
def top_k(
    operands: tl.tuple, inner: tensor, count: tensor, indices: tensor,
    KEYS: constexpr, COLUMNS: constexpr, COUNT: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    begin_launch()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    _top_k_tile(operands, indices, row, row < tl.load(count) * inner, KEYS, COLUMNS, COUNT, WIDTH)
