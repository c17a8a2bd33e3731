"""The inner loops of attention: queries times keys, and weights times values, for a few rows at once.

A row is one head of one token. Each score sums over dimensions in order, and each output over positions in order,
so the number of rows taken together changes no bit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....graph.ops import PAGE_CELLS
from ..dsl import Int, Ints, Pointer, Value, Variable, f32, fma, i64, loop, maximum, minimum, target, unrolled
from ..isa import ARM
from .cache import TURN, CacheShape, key_rows, load_values
from .rows import pieces


class Reach(NamedTuple):
    window: int | None
    ahead: bool


class Addressing(NamedTuple):
    table: Ints
    table_stride: Int
    sequences: Ints
    positions: Ints
    ahead: Ints

    def pages(self, token: Value) -> Pointer:
        return self.table + self.sequences[token].to(i64) * self.table_stride

    def visible(self, token: Value, reach: Reach) -> tuple[Value, Value]:
        """The first position that a token sees, and the one after its last."""
        stop = self.positions[token].to(i64) + 1
        start = i64(0) if reach.window is None else maximum(stop - reach.window, 0)
        return start, stop + self.ahead[token].to(i64) if reach.ahead else stop


def most_rows() -> int:
    """As many as keep two vectors each in registers. On Arm each row's factor takes a register too."""
    return 8 if target().architecture == ARM else 12 if target().registers >= 32 else 6


class Ahead(NamedTuple):
    """Bytes to fetch bit by bit during a product. Pages lie anywhere, so the processor cannot guess the next."""

    start: Pointer
    nbytes: int

    def fetch(self, step: Value, steps: int) -> None:
        """For the turn that begins at this one of the product's steps."""
        share = -(-self.nbytes // steps)
        (self.start + step * share).prefetch(share * TURN)


def _vectors_per_row(rows: int) -> int:
    return max(vectors for vectors in (2, 4, 8) if vectors * rows <= 2 * most_rows())


def score_page(
    shape: CacheShape, page: Pointer, queries: Sequence[Pointer], scores: Sequence[Pointer], ahead: Ahead | None = None
) -> None:
    """Write each query's scores for all the cells of a page."""
    lanes = target().lanes
    vectors = min(_vectors_per_row(len(queries)), PAGE_CELLS // lanes)
    passes = PAGE_CELLS // (vectors * lanes)
    for index in loop(passes):
        cells = [index * (vectors * lanes) + n * lanes for n in range(vectors)]
        sums = [[Variable(f32(0, lanes)) for _ in cells] for _ in queries]
        for dim, begins, keys in key_rows(shape, page, cells):
            if ahead and begins:
                ahead.fetch(index * shape.head_size + dim, passes * shape.head_size)
            _add_products(sums, queries, dim, keys)
        for row, into in zip(sums, scores, strict=True):
            for running, cell in zip(row, cells, strict=True):
                into[cell] = running.value


def weigh_page(
    shape: CacheShape,
    page: Pointer,
    cells: tuple[Value, Value],
    weights: Sequence[Pointer],
    results: Sequence[Pointer],
    ahead: Ahead | None = None,
) -> None:
    """Add to each row's result its weighted values over a range of a page's cells. Its weights are indexed by cell."""
    width = slice_width(len(weights))
    passes = -(-shape.head_size // width)
    for first, start, dims in slices(shape, len(weights)):
        batch = [(start + offset, count) for offset, count in pieces(dims, target().lanes)]
        sums = [[Variable((result + first + at).load(count)) for at, count in batch] for result in results]
        columns = page + first // shape.dtype.block_values * shape.dtype.block_bytes
        for cell, begins in unrolled(*cells, TURN):
            if ahead and begins:
                ahead.fetch((first + start) // width * PAGE_CELLS + cell, passes * PAGE_CELLS)
            row = columns + cell * shape.row_bytes
            _add_products(sums, weights, cell, [load_values(shape, row, *piece) for piece in batch])
        for row_sums, result in zip(sums, results, strict=True):
            for running, (at, _) in zip(row_sums, batch, strict=True):
                result[first + at] = running.value


def slices(values: CacheShape, rows: int) -> Iterator[tuple[Value, int, int]]:
    """Loops over the dimensions, as many at a time as so many rows can sum in registers.

    Gives the start of a block, the slice's offset from there, and its size.
    """
    width = slice_width(rows)
    # Slices that differ only in their addresses share their code. Those within a quantized block differ in more.
    period = max(width, values.dtype.block_values)
    whole = values.head_size - values.head_size % period
    for first in loop(0, whole, period) if whole else ():
        yield from ((first, start, width) for start in range(0, period, width))
    yield from ((i64(whole), start, count) for start, count in pieces(values.head_size - whole, width))


def slice_width(rows: int) -> int:
    return _vectors_per_row(rows) * target().lanes


def cells_within(span: tuple[Value, Value], page_start: Value) -> tuple[Value, Value]:
    """Other cells may hold anything, so not even a weight of 0 may touch them."""
    return maximum(span[0] - page_start, 0), minimum(span[1] - page_start, PAGE_CELLS)


def _add_products(
    sums: Sequence[Sequence[Variable]], rows: Sequence[Pointer], index: Value, vectors: Sequence[Value]
) -> None:
    for row_sums, row in zip(sums, rows, strict=True):
        factor = row[index]
        for running, vector in zip(row_sums, vectors, strict=True):
            running.value = fma(vector, factor, running.value)
