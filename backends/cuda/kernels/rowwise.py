"""Ops that treat each row alone. Generated functions read their operands."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import loop_bound


@triton.jit
def map_rows(
    operands: tl.tuple, y: tensor, inner: tensor, count: tensor, width: tensor,
    F: constexpr, STRIDE: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    present, columns = row < tl.load(count) * inner, tl.load(width)
    statistics = F.statistics(operands, row, present)
    first, step = tl.program_id(1) * WIDTH, tl.num_programs(1) * WIDTH
    for start in range(loop_bound(first), loop_bound(columns), loop_bound(step)):
        column = start + tl.arange(0, WIDTH)[None, :]
        values = F.values(statistics, operands, row, present, column, column < columns, 0)
        tl.store(y + row.to(tl.int64) * STRIDE + column, values, present & (column < columns))


@triton.jit
def top_k(
    operands: tl.tuple, inner: tensor, count: tensor, indices: tensor,
    KEYS: constexpr, COLUMNS: constexpr, COUNT: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    present, inside = row < tl.load(count) * inner, column < COLUMNS
    keys = KEYS.values((row,), operands, row, present, column, inside, 0)
    # As integers in the keys' order, with a NaN above all.
    bits = tl.where(keys == 0, 0.0, keys).to(tl.int32, bitcast=True)
    order = tl.where(keys == keys, bits ^ (bits >> 31 & 0x7FFFFFFF), 0x7FFFFFFF)
    left = present & inside
    rank = tl.full((ROWS, WIDTH), COUNT, tl.int32)
    for place in range(COUNT):
        best = tl.max(tl.where(left, order, -0x7FFFFFFF), 1)[:, None]
        first = column == tl.min(tl.where(left & (order == best), column, WIDTH), 1)[:, None]
        rank = tl.where(first, place, rank)
        left &= ~first
    tl.store(indices + row.to(tl.int64) * COUNT + rank, column, rank < COUNT)
