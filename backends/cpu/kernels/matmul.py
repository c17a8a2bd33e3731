"""Matrix multiplication: how it is divided into units, and what happens to the sums afterwards."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....graph.record import record
from ..dsl import (
    Bytes,
    Index,
    Int,
    Kernel,
    Pointer,
    Value,
    Work,
    ceil_divide,
    f32,
    i64,
    loop,
    minimum,
    select,
    stack,
    target,
    vector_loop,
)
from ..layout import Layout
from .activations import TILE_TOKENS, Activations
from .expressions import Formula, Row, Source
from .float_product import FloatProduct
from .integer_product import IntegerProduct
from .repack import band_bytes, repack_band
from .rows import Extent, Matrix
from .tiles import Bands, Tile

TILE_SUMS = 64 * TILE_TOKENS
"""The outputs of a unit. They stay in the nearest cache."""


@record
class Stored:
    """What is fixed about a weight when a kernel is compiled."""

    layout: Layout
    in_file: bool = False
    """It has GGUF's layout, so each thread repacks what it is about to use."""


class Spread(NamedTuple):
    """The bands of a unit."""

    first: Value
    step: Value
    number: Value


class Weights(NamedTuple):
    data: Bytes
    matrix_step: Int
    row_step: Int
    """Only in GGUF's layout."""
    rows: Int
    row_tiles: Int
    """How many units share the rows."""
    scratch: Bytes
    scratch_per_thread: Int

    def spread(self, layout: Layout, row_tile: Value, tokens: Value) -> Spread:
        """Many tokens take neighbouring bands. Few wait for the weights: their bands lie far apart and are read side
        by side, and those of the next unit follow each of them."""
        many = tokens > (target().streaming_tokens if layout.dtype.quantized else 1)
        bands, tiles = ceil_divide(self.rows, layout.band_rows), self.row_tiles
        first, stop = (tile * bands // tiles for tile in (row_tile, row_tile + 1))
        near, far = Spread(first, i64(1), stop - first), Spread(row_tile, tiles, ceil_divide(bands - row_tile, tiles))
        return Spread(*(select(many, *choices) for choices in zip(near, far, strict=True)))

    def bands(self, stored: Stored, columns: Value, spread: Spread, thread: Value) -> Bands:
        size = band_bytes(stored.layout, columns)
        if not stored.in_file:
            return Bands(self.data + spread.first * size, spread.step * size, spread.number)
        own = self.scratch + thread * self.scratch_per_thread
        for n in loop(spread.number):
            band = spread.first + n * spread.step
            repack_band(stored.layout, self.data, self.row_step, self.rows, columns, band, own + n * size)
        return Bands(own, size, spread.number)

    def expert(self, index: Value) -> "Weights":
        return self._replace(data=self.data + index * self.matrix_step)

    def unless(self, condition: Value, other: "Weights") -> "Weights":
        """`other` has the same shape and layout."""
        return self._replace(
            data=self.data.unless(condition, other.data),
            matrix_step=select(condition, other.matrix_step, self.matrix_step),
            row_step=select(condition, other.row_step, self.row_step),
        )


@record
class Product:
    """What is fixed about a matmul when its kernel is compiled."""

    stored: tuple[Stored, ...]
    """One matrix, or the two of a gate."""
    bits: int
    epilogue: Formula


class Operands(NamedTuple):
    x: Activations
    first: Weights
    second: Weights
    result: Matrix
    extent: Extent
    """Of the result's rows, as the epilogue counts them."""


class Tokens(NamedTuple):
    """The tokens of a tile, and how to find each among the activations and in the output."""

    number: Value
    start: Pointer
    offset_of: Callable[[Index], Value]
    row_of: Callable[[Value], Value]


@record
class Job:
    """Multiplies a few bands of one matrix, or of the two of a gate, by a tile of tokens."""

    product: Product
    operands: Operands
    sources: Sequence[Source]
    """The epilogue's."""
    thread: Value
    expert: Value | None = None

    def run(self, row_tile: Value, tokens: Tokens) -> None:
        stored, (_, first, second, result, extent) = self.product.stored, self.operands
        layout, epilogue = stored[0].layout, self.product.epilogue
        spread, sums = first.spread(layout, row_tile, tokens.number), stack(f32, len(stored) * TILE_SUMS)
        if stored == (stored[0], stored[0]):  # one copy of the code serves both, and compiles in half the time
            for which in loop(2):
                self._multiply(first.unless(which > 0, second), stored[0], spread, tokens, sums + which * TILE_SUMS)
        else:
            for number, (weights, kind) in enumerate(zip((first, second), stored, strict=False)):
                self._multiply(weights, kind, spread, tokens, sums + number * TILE_SUMS)
        for band in loop(spread.number):
            start = (spread.first + band * spread.step) * layout.band_rows
            for token in loop(tokens.number):
                own, index = sums + (band * tokens.number + token) * layout.band_rows, tokens.row_of(token)
                row = Row(epilogue, self.sources, extent.indices(index, epilogue.axes), self.expert)
                for offset, mask in vector_loop(minimum(first.rows - start, layout.band_rows)):
                    products = [(own + (offset + n * TILE_SUMS)).load(layout.lanes) for n in range(len(stored))]
                    values = row.at(start + offset, layout.lanes, mask, products)
                    (result.row(index) + (start + offset)).store(values, mask)

    def _multiply(self, weights: Weights, stored: Stored, spread: Spread, tokens: Tokens, into: Pointer) -> None:
        x, bits = self.operands.x, self.product.bits
        weights = weights if self.expert is None else weights.expert(self.expert)
        product = FloatProduct(stored.layout) if bits == 32 else IntegerProduct(stored.layout, bits)
        bands = weights.bands(stored, x.width, spread, self.thread)
        product.multiply(Tile(x, tokens.number, tokens.start, tokens.offset_of, bands, into))


@Kernel
def matmul(work: Work, operands: Operands, unit_tokens: Int, others: Iterator[Source], *, product: Product) -> None:
    """A unit is one tile of rows and one of tokens."""
    job, x = Job(product, operands, product.epilogue.sources(others), work.thread), operands.x
    token_tiles = ceil_divide(x.tokens, unit_tokens)
    for unit in work.units():
        first = unit % token_tiles * unit_tokens
        job.run(unit // token_tiles, _consecutive(x, product.bits, first, minimum(x.tokens - first, unit_tokens)))


def _consecutive(x: Activations, bits: int, first: Value, count: Value) -> Tokens:
    step = x.offset(i64(1), bits)
    return Tokens(count, x.data + x.offset(first, bits), lambda token: step * token, lambda token: first + token)
