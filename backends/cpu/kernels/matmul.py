"""Matrix multiplication: how it is divided into units, and what happens to the sums afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....graph.ops import ActivationKind
from ..dsl import (
    Bytes,
    Float,
    Floats,
    Index,
    Int,
    Ints,
    Kernel,
    Pointer,
    Value,
    Work,
    ceil_divide,
    f32,
    fma,
    i64,
    loop,
    minimum,
    select,
    stack,
    vector_loop,
)
from ..layout import Layout
from .activations import TILE_TOKENS, Activations
from .elementwise import activate
from .float_product import FloatProduct
from .integer_product import IntegerProduct
from .repack import band_bytes, repack_band, row_bytes
from .rows import Matrix
from .tiles import Bands, Tile

TILE_SUMS = 64 * TILE_TOKENS
"""The outputs of a unit. They stay in the nearest cache."""
_MANY_TOKENS = 32


@dataclass(frozen=True)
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
    rows: Int
    row_tiles: Int
    """How many units share the rows."""
    scratch: Bytes
    scratch_per_thread: Int

    def spread(self, layout: Layout, row_tile: Value, tokens: Value) -> Spread:
        """Many tokens take neighbouring bands, and so write whole runs of results. A few wait for the weights: their
        bands lie far apart, and those of the next unit follow each of them."""
        bands, tiles, many = ceil_divide(self.rows, layout.band_rows), self.row_tiles, tokens >= _MANY_TOKENS
        first, stop = (tile * bands // tiles for tile in (row_tile, row_tile + 1))
        near, far = Spread(first, i64(1), stop - first), Spread(row_tile, tiles, ceil_divide(bands - row_tile, tiles))
        return Spread(*(select(many, *choices) for choices in zip(near, far, strict=True)))

    def bands(self, stored: Stored, columns: Value, spread: Spread, thread: Value) -> Bands:
        size = band_bytes(stored.layout, columns)
        if not stored.in_file:
            return Bands(self.data + spread.first * size, spread.step * size, spread.number)
        own = self.scratch + thread * self.scratch_per_thread
        for n in loop(spread.number):
            repack_band(stored.layout, self.data, self.rows, columns, spread.first + n * spread.step, own + n * size)
        return Bands(own, size, spread.number)

    def expert(self, stored: Stored, columns: Value, index: Value) -> "Weights":
        layout = stored.layout
        repacked = ceil_divide(self.rows, layout.band_rows) * band_bytes(layout, columns)
        size = self.rows * row_bytes(layout, columns) if stored.in_file else repacked
        return self._replace(data=self.data + index * size)


@dataclass(frozen=True)
class Epilogue:
    """What becomes of the sums, in this order."""

    gate: ActivationKind | None = None
    bias: bool = False
    residual: bool = False


class Output(NamedTuple):
    result: Matrix
    bias: Floats
    residual: Matrix
    residual_scale: Float


class _Tokens(NamedTuple):
    """The tokens of a tile, and how to find each among the activations and in the output."""

    number: Value
    start: Pointer
    offset_of: Callable[[Index], Value]
    row_of: Callable[[Value], Value]


@dataclass(frozen=True)
class _Job:
    """Multiplies a few bands of one matrix, or of a gate and an up matrix, by a tile of tokens."""

    x: Activations
    matrices: Sequence[tuple[Weights, Stored]]
    out: Output
    epilogue: Epilogue
    bits: int
    thread: Value

    def run(self, row_tile: Value, tokens: _Tokens) -> None:
        first, layout = self.matrices[0][0], self.matrices[0][1].layout
        spread, band_rows = first.spread(layout, row_tile, tokens.number), layout.band_rows
        sums = [stack(f32, TILE_SUMS) for _ in self.matrices]
        for (weights, stored), into in zip(self.matrices, sums, strict=True):
            product = FloatProduct(stored.layout) if self.bits == 32 else IntegerProduct(stored.layout, self.bits)
            bands = weights.bands(stored, self.x.width, spread, self.thread)
            product.multiply(Tile(self.x, tokens.number, tokens.start, tokens.offset_of, bands, into))
        for band in loop(spread.number):
            start = (spread.first + band * spread.step) * band_rows
            for token in loop(tokens.number):
                own = [each + (band * tokens.number + token) * band_rows for each in sums]
                self._store(own, tokens.row_of(token), start, minimum(first.rows - start, band_rows))

    def _store(self, sums: Sequence[Pointer], row: Value, start: Value, count: Value) -> None:
        lanes, out = self.matrices[0][1].layout.lanes, self.out
        for offset, mask in vector_loop(count):
            column = start + offset
            value = (sums[0] + offset).load(lanes)
            if self.epilogue.gate:
                value = activate(value, self.epilogue.gate) * (sums[1] + offset).load(lanes)
            if self.epilogue.bias:
                value += (out.bias + column).load(lanes, mask)
            if self.epilogue.residual:
                value = fma(value, out.residual_scale, (out.residual.row(row) + column).load(lanes, mask))
            (out.result.row(row) + column).store(value, mask)


@Kernel
def matmul(
    work: Work,
    x: Activations,
    weights: Weights,
    up: Weights,
    out: Output,
    unit_tokens: Int,
    *,
    stored: tuple[Stored, ...],
    bits: int,
    epilogue: Epilogue,
) -> None:
    """A unit is one tile of rows and one of tokens. `up` is the second matrix of a gate."""
    job = _Job(x, list(zip((weights, up), stored, strict=False)), out, epilogue, bits, work.thread)
    token_tiles = ceil_divide(x.tokens, unit_tokens)
    for unit in work.units():
        _run_consecutive(job, unit // token_tiles, unit % token_tiles * unit_tokens, unit_tokens)


def _run_consecutive(job: _Job, row_tile: Value, first: Value, most: Value) -> None:
    tokens = minimum(job.x.tokens - first, most)
    start, step = job.x.data + job.x.offset(first, job.bits), job.x.offset(i64(1), job.bits)
    job.run(row_tile, _Tokens(tokens, start, lambda token: step * token, lambda token: first + token))


class Routing(NamedTuple):
    """A pair is a token and one of its experts, numbered token × used + choice."""

    chosen: Ints
    experts: Int
    pairs_per_input: Int
    """How many pairs read the same row of activations."""
    starts: Ints
    pairs: Ints
    """Sorted by expert: `starts` says where each expert's begin."""


@Kernel
def expert_matmul(
    work: Work, x: Activations, weights: Weights, routing: Routing, out: Output, *, stored: Stored, bits: int
) -> None:
    """A unit is one tile of rows of one expert, for all the tokens that chose it."""
    offsets = stack(i64, TILE_TOKENS)
    for unit in work.units():
        expert, row_tile = unit // weights.row_tiles, unit % weights.row_tiles
        job = _Job(x, [(weights.expert(stored, x.width, expert), stored)], out, Epilogue(), bits, work.thread)
        stop = routing.starts[expert + 1].to(i64)
        for first in loop(routing.starts[expert], stop, TILE_TOKENS):
            _run_pairs(job, row_tile, routing, routing.pairs + first, minimum(stop - first, TILE_TOKENS), offsets)


def _run_pairs(job: _Job, row_tile: Value, routing: Routing, pairs: Pointer, count: Value, offsets: Pointer) -> None:
    for index in loop(count):
        offsets[index] = job.x.offset(pairs[index].to(i64) // routing.pairs_per_input, job.bits)
    job.run(row_tile, _Tokens(count, job.x.data, offsets.__getitem__, lambda index: pairs[index].to(i64)))


@Kernel
def expert_matvec(
    work: Work, x: Activations, weights: Weights, routing: Routing, out: Output, *, stored: Stored, bits: int
) -> None:
    """For one token. A unit is one tile of rows of one chosen expert."""
    for unit in work.units():
        pair = unit // weights.row_tiles
        expert = weights.expert(stored, x.width, routing.chosen[pair].to(i64))
        job = _Job(x, [(expert, stored)], out, Epilogue(), bits, work.thread)
        _run_pair(job, unit % weights.row_tiles, pair, x.offset(pair // routing.pairs_per_input, bits))


def _run_pair(job: _Job, row_tile: Value, pair: Value, offset: Value) -> None:
    job.run(row_tile, _Tokens(i64(1), job.x.data + offset, lambda _: i64(0), lambda _: pair))
