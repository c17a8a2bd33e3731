"""Matrix multiplication in 16-bit integers, of which x86 multiplies twice as many at a time as it does floats.

Columns go in panels. Within one, each row of weights and each token is scaled to a length that fits an i16, and
rounded. No sum can then overflow, as none exceeds the product of two lengths; and the error is about that of f16.
Weights are rounded as they are used, once for some hundreds of tokens, so they need no memory or layout of their own.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....graph.record import record
from ..bit_fields import QUADS, SLAB
from ..dsl import (
    Bytes,
    Int,
    Kernel,
    Pointer,
    Size,
    Value,
    Variable,
    Work,
    both_ways,
    ceil_divide,
    f32,
    fma,
    i16,
    i32,
    loop,
    maximum,
    minimum,
    round_to_int,
    select,
    sqrt,
    stack,
    target,
    total,
    u32,
    vector_loop,
)
from ..dsl.primitives import add_short_pairs, settled
from ..layout import BAND_VECTORS, Layout
from .activations import largest_size
from .expressions import Formula, Row, Source
from .repack import band_bytes
from .rows import Extent, Matrix
from .unpack import Block, code_range, load_floats

PANEL = 384
ROW_BYTES = 2 * PANEL + 64
"""Of one token in one panel: its codes, then their scale."""
UNIT_TOKENS, UNIT_ROWS = 264, 128
MOST_TOGETHER = 12
_SUMS_STRIDE = UNIT_ROWS + 16
_SUMS = UNIT_TOKENS * _SUMS_STRIDE
_LENGTH = 32000.0
TURN = 8
"""The columns that go through one turn of the inner loop."""


class Panels(NamedTuple):
    """Rounded activations: [panels, tokens], with room for a whole number of `MOST_TOGETHER` tokens."""

    data: Bytes
    stride: Int
    tokens: Size
    width: Int

    def each(self, token: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        """Loops over the panels. Gives the first column, the number of columns, and this token's row."""
        for first in loop(0, self.width, PANEL):
            yield (
                first,
                minimum(self.width - first, PANEL),
                self.data + (first // PANEL * self.stride + token * ROW_BYTES),
            )


def _scale_of(row: Pointer) -> Pointer:
    return (row + 2 * PANEL).view(f32)


@Kernel
def round_panels(work: Work, extent: Extent, out: Panels, operands: Iterator[Source], *, prologue: Formula) -> None:
    """A unit is one token."""
    sources, values = prologue.sources(operands), stack(f32, PANEL)
    for token in work.units():
        row = Row(prologue, sources, extent.indices(token, prologue.axes))
        for first, count, into in out.each(token):
            largest, squares = Variable(i32(0, SLAB)), Variable(f32(0, SLAB))
            for offset, mask in vector_loop(count, SLAB):
                slab = row.at(first + offset, SLAB, mask)
                values[offset] = slab = slab if mask is None else select(mask, slab, 0.0)
                largest.value = maximum(largest.value, slab.view(i32) & 0x7FFFFFFF)
            # The squares of the values themselves could overflow.
            size = maximum(largest_size(largest.value.view(f32)), 1e-30)
            for offset in loop(0, count, SLAB):
                shrunk = (values + offset).load(SLAB) * (1.0 / size)
                squares.value = fma(shrunk, shrunk, squares.value)
            scale = sqrt(maximum(total(squares.value), 1.0)) * (1 / _LENGTH) * size
            for offset in loop(0, count, SLAB):
                into.view(i16)[offset] = round_to_int((values + offset).load(SLAB) * (1.0 / scale)).to(i16)
            _scale_of(into)[0] = scale


@record
class PanelProduct:
    layout: Layout
    matrices: int
    """One, or the two of a gate."""
    epilogue: Formula


class PanelWeights(NamedTuple):
    first: Bytes
    second: Bytes
    rows: Int
    row_tiles: Int


@Kernel
def panel_matmul(
    work: Work,
    x: Panels,
    weights: PanelWeights,
    result: Matrix,
    extent: Extent,
    others: Iterator[Source],
    *,
    product: PanelProduct,
) -> None:
    """A unit is one tile of rows and one of tokens."""
    layout, epilogue, sources = product.layout, product.epilogue, product.epilogue.sources(others)
    sums, panel = stack(f32, product.matrices * _SUMS), _Panel(layout)
    bands, groups = ceil_divide(weights.rows, layout.band_rows), ceil_divide(x.tokens, MOST_TOGETHER)
    for unit in work.units():
        top, stop = _share(unit // weights.row_tiles, ceil_divide(x.tokens, UNIT_TOKENS), groups, MOST_TOGETHER)
        start, end = _share(unit % weights.row_tiles, weights.row_tiles, bands, layout.band_rows)
        tokens = minimum(stop, x.tokens) - top
        for first, count, rows in x.each(top):
            for which in loop(product.matrices):
                matrix = weights.first.unless(which > 0, weights.second) + band_bytes(layout, first)
                for row in loop(start, end, layout.band_rows):
                    band = matrix + row // layout.band_rows * band_bytes(layout, x.width)
                    panel.round(band, count)
                    following = band + band_bytes(layout, x.width)
                    panel.multiply(rows, tokens, count, sums + (which * _SUMS + row - start), first > 0, following)
        for token in loop(tokens):
            own, index = sums + token * _SUMS_STRIDE, top + token
            (result.row(index + 4) + start).prefetch(4 * UNIT_ROWS)
            slot = Row(epilogue, sources, extent.indices(index, epilogue.axes))
            for offset, mask in vector_loop(minimum(end, weights.rows) - start, SLAB):
                products = [(own + (offset + n * _SUMS)).load(SLAB) for n in range(product.matrices)]
                (result.row(index) + (start + offset)).store(slot.at(start + offset, SLAB, mask, products), mask)


def _share(index: Value, shares: Value, count: Value, size: int) -> tuple[Value, Value]:
    """The start and end of one even share of `count` items of a size."""
    return index * count // shares * size, (index + 1) * count // shares * size


class _Panel:
    """Of one band. Each lane of its codes holds two neighbouring columns of one row."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._lanes, self._rows = layout, layout.lanes, layout.band_rows
        self._codes, self._scales = stack(i32, PANEL // 2 * layout.band_rows), stack(f32, layout.band_rows)
        self._floats = stack(f32, PANEL * layout.lanes)

    def round(self, band: Pointer, count: Value) -> None:
        lanes, floats = self._lanes, self._floats
        for vector in loop(BAND_VECTORS):
            squares = [Variable(f32(1e-30, lanes)) for _ in range(4)]
            for first, quad in self._quads(band, vector, count):
                for n, (column, running) in enumerate(zip(quad, squares, strict=True)):
                    floats[(first + n) * lanes], running.value = column, fma(column, column, running.value)
            scale = sqrt(sum((each.value for each in squares[1:]), squares[0].value)) * (1 / _LENGTH)
            self._scales[vector * lanes], inverse = scale, 1.0 / scale
            for first in loop(0, count, 4):
                codes = [round_to_int((floats + (first + n) * lanes).load(lanes) * inverse) for n in range(4)]
                for n in range(2):
                    pair = codes[2 * n] & 0xFFFF | codes[2 * n + 1] << 16
                    self._codes[(first // 2 + n) * self._rows + vector * lanes] = pair

    def _quads(self, band: Pointer, vector: Value, count: Value) -> Iterator[tuple[Value, Sequence[Value]]]:
        """Loops over four columns at a time, as floats."""
        layout = self._layout
        if not layout.dtype.quantized:
            own = band + vector * (layout.block_bytes // BAND_VECTORS)
            for first in loop(0, count, 4):
                yield (
                    first,
                    [load_floats(own + (first + n) * layout.block_bytes, layout.dtype, self._lanes) for n in range(4)],
                )
            return
        for index in loop(count // SLAB):
            slab = Block(layout, band + index * layout.block_bytes, vector).slab(0)
            for quad in range(QUADS):
                word, zero = slab.quads[quad].view(u32), code_range(layout)[0]
                codes = [(word >> 8 * n & 255).view(i32) - zero for n in range(4)]
                yield index * SLAB + 4 * quad, [code.to(f32) * slab.scales[0] for code in codes]

    def multiply(
        self, rows: Pointer, tokens: Value, count: Value, sums: Pointer, adds: Value, following: Pointer
    ) -> None:
        """`following` is the next band's panel, which is fetched meanwhile."""
        lanes, together = self._lanes, target().registers * 3 // 8
        vectors, ahead = range(0, self._rows, lanes), Variable(0)
        for top in loop(0, tokens, together):
            own = [rows + top * ROW_BYTES + n * ROW_BYTES for n in range(together)]
            dots = [[Variable(i32(0, lanes)) for _ in vectors] for _ in own]
            (following + ahead.value).prefetch(512)
            ahead.value = minimum(ahead.value + 512, band_bytes(self._layout, count))
            for first in loop(0, count // 2, TURN // 2):
                (own[0] + together * ROW_BYTES + first * (4 * together)).prefetch(2 * TURN * together)
                for pair in (first + n for n in range(TURN // 2)):
                    weights = [(self._codes + pair * self._rows + at).load(lanes).view(i16) for at in vectors]
                    for row, running in zip(own, dots, strict=True):
                        codes = row.view(i32)[pair].broadcast(lanes).view(i16)
                        for dot, weight in zip(running, weights, strict=True):
                            dot.value = settled(add_short_pairs(dot.value, weight, codes), in_order=True)
            for adding in both_ways(adds):
                for n, (row, running) in enumerate(zip(own, dots, strict=True)):
                    for dot, at in zip(running, vectors, strict=True):
                        into = sums + top * _SUMS_STRIDE + (n * _SUMS_STRIDE + at)
                        share, scale = dot.value.to(f32) * (self._scales + at).load(lanes), _scale_of(row)[0]
                        into.store(fma(share, scale, into.load(lanes)) if adding else share * scale)
