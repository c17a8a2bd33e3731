"""Multiplies two computed matrices, with all the precision of f32."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import begin_launch, loop_bound, product


@triton.jit
def multiply_values(
    a: tensor, b: tensor, y: tensor, count: tensor, height: tensor, depth: tensor, width: tensor, S: constexpr
) -> None:  # fmt: skip
    """A program has one tile of one matrix. Two axes count the matrices, and `count` bounds the first."""
    begin_launch()
    tile, matrix = tl.program_id(0) % (S.row_tiles * S.column_tiles), tl.program_id(0) // (S.row_tiles * S.column_tiles)
    outer, inner = (matrix // S.inner).to(tl.int64), (matrix % S.inner).to(tl.int64)
    if outer < tl.load(count) * S.times:
        row = (tile // S.column_tiles * S.rows + tl.arange(0, S.rows)[:, None]).to(tl.int64)
        column = tile % S.column_tiles * S.columns + tl.arange(0, S.columns)[None, :]
        present, inside, steps = row < tl.load(height), column < tl.load(width), tl.load(depth)
        left = a + outer * S.a_outer + inner * S.a_inner + row * S.a_row
        right = b + outer * S.b_outer + inner * S.b_inner + column
        total = tl.full((S.rows, S.columns), 0.0, tl.float32)
        for start in range(0, loop_bound(steps), S.depth):
            k = (start + tl.arange(0, S.depth)).to(tl.int64)
            values = tl.load(right + k[:, None] * S.b_row, inside & (k[:, None] < steps), 0.0).to(tl.float32)
            factors = tl.load(left + k[None, :] * S.a_step, present & (k[None, :] < steps), 0.0)
            total = product(factors, values, total, S)
        tl.store(y + outer * S.y_outer + inner * S.y_inner + row * S.y_row + column, total, present & inside)
