"""Multiplies two computed matrices. Lanes run along the result's columns, so every sum has one order."""

from ..dsl import Kernel, Size, Variable, Work, ceil_divide, f32, fma, loop, minimum, target, vector_loop
from .expressions import Source

TILE_ROWS = 6
"""As many as keep two vectors each in registers."""


@Kernel
def multiply_values(work: Work, batches: Size, rows: Size, a: Source, b: Source, out: Source, *, height: int) -> None:
    """A unit is `height` rows of one matrix. `batches` is the size of the second of the two axes before the matrix."""
    lanes, tiles = 2 * target().lanes, ceil_divide(rows, height)
    for unit in work.units():
        matrix = unit // tiles // batches, unit // tiles % batches
        # The last row stands in for those that a ragged end lacks.
        tile = [(*matrix, minimum(unit % tiles * height + n, rows - 1)) for n in range(height)]
        factors, results, right = [a.row(row) for row in tile], [out.row(row) for row in tile], b.row(matrix)
        for offset, mask in vector_loop(out.width, lanes):
            sums = [Variable(f32(0, lanes)) for _ in tile]
            for k in loop(a.width):
                values = (right + (k * b.third + offset)).load(lanes, mask)
                for running, row in zip(sums, factors, strict=True):
                    running.value = fma(values, row[k * a.step], running.value)
            for running, result in zip(sums, results, strict=True):
                (result + offset).store(running.value, mask)
