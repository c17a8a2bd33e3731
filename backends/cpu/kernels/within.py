"""Attention within texts, with no cache.

Lanes run over queries. So keys and values are read as they lie, whatever the head size, and the softmax needs no sum
across lanes. Tiles of queries and blocks of keys are counted from their text's start: its bits depend on nothing else.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ....graph.record import record
from ..dsl import (
    LOWEST,
    Float,
    Index,
    Ints,
    Kernel,
    Pointer,
    Size,
    Value,
    Variable,
    Work,
    exp2_negative,
    f32,
    fma,
    i32,
    i64,
    loop,
    maximum,
    minimum,
    select,
    stack,
    target,
    transpose,
    unrolled,
    vector_loop,
    when,
)
from .expressions import Formula, Row
from .rows import Heads

_VECTORS = 3
"""Of queries, in a strip: those that go through the inner loops together."""
_TILE_QUERIES = 192
_BLOCK_KEYS = 128
_USUAL_SIZE = 128
"""Larger heads get smaller tiles and blocks."""
WIDEST_HEAD = 512
_LOG2_E = 1 / math.log(2)


class Places(NamedTuple):
    positions: Ints
    lengths: Ints
    tokens: Size

    def text_of(self, token: Value) -> tuple[Value, Value]:
        """Its first token and its length, held within the step."""
        first = token - minimum(maximum(self.positions[token].to(i64), 0), token)
        return first, minimum(self.lengths[token].to(i64), self.tokens - first)


@record
class WithinShape:
    heads: int
    group: int
    key_size: int
    value_size: int
    window: int | None
    causal: bool
    modifier: Formula | None

    @property
    def tile(self) -> int:
        """A whole number of strips, at any width of vector."""
        return _TILE_QUERIES // self._shrink

    @property
    def block(self) -> int:
        return _BLOCK_KEYS // self._shrink

    @property
    def _shrink(self) -> int:
        return 1 << ((max(self.key_size, self.value_size) - 1) // _USUAL_SIZE).bit_length()

    def seen(self, position: Value, length: Value) -> tuple[Value, Value]:
        """The first position that a query sees, and the one after its last."""
        reach = 1 if self.causal else self.window
        start = position * 0 if self.window is None else maximum(position + (1 - self.window), 0)
        return start, position * 0 + length if reach is None else minimum(position + reach, length)


@Kernel
def attend_within(
    work: Work, q: Heads, scale: Float, k: Heads, v: Heads, places: Places, out: Heads, *, shape: WithinShape
) -> None:
    """A unit is one head of the tiles that begin within a tile's length of tokens."""
    tile = _Tile(shape)
    for unit in work.units():
        head, earliest = unit % shape.heads, unit // shape.heads * shape.tile
        for token in loop(earliest, minimum(earliest + shape.tile, places.tokens)):
            first, length = places.text_of(token)
            with when(((token - first) % shape.tile).equals(0) & (token - first < length)):
                queries, results = (x._replace(data=x.at(first, head)) for x in (q, out))
                keys, values = (x._replace(data=x.at(first, head // shape.group)) for x in (k, v))
                factor = scale if shape.modifier else scale * _LOG2_E
                tile.attend(queries, results, keys, values, factor, token - first, length)


def _fetching(shape: WithinShape, k: Heads, v: Heads, start: Value) -> Callable[[], None]:
    """Each call asks for one more key and value of a block. They lie too far apart for the processor to guess."""
    position = Variable(start)

    def fetch() -> None:
        with when(position.value < start + shape.block):
            k.at(position.value, i64(0)).prefetch(4 * shape.key_size)
            v.at(position.value, i64(0)).prefetch(4 * shape.value_size)
            position.value += 1

    return fetch


def _padded(size: int) -> int:
    """An odd number of cache lines, so that rows do not crowd into a few sets."""
    return (-(-size // 16) | 1) * 16


class _Tile:
    """A strip's state has a row for each dimension of its queries and of its results, for its largest scores, and for
    the sums of its weights. Scores are in powers of two."""

    def __init__(self, shape: WithinShape) -> None:
        self._shape, self._lanes = shape, target().lanes
        self._width = width = _VECTORS * self._lanes
        self._vectors, self._height = range(0, width, self._lanes), target().registers // 4
        self._key_stride, self._value_stride = _padded(shape.key_size), _padded(shape.value_size)
        self._results = self._key_stride * width
        self._peaks = self._results + self._value_stride * width
        self._sums = self._peaks + width
        self._states = stack(f32, (self._sums + width) * shape.tile // width)
        self._keys = stack(f32, (shape.block + self._height) * self._key_stride)
        self._values = stack(f32, shape.block * self._value_stride)
        self._scores = stack(f32, (shape.block + self._height) * width)

    def attend(self, q: Heads, out: Heads, k: Heads, v: Heads, scale: Value, first: Value, length: Value) -> None:
        """The operands point at one head of the text's first token."""
        shape, stop = self._shape, minimum(first + self._shape.tile, length)
        for top, state in self._strips(first, stop):
            self._begin(q, scale, top, stop, state)
        start, end = shape.seen(first, length)[0], shape.seen(stop - 1, length)[1]
        for block in loop(start, end, shape.block):
            block_end = minimum(block + shape.block, end)
            keys = self._gathered(k, shape.key_size, self._keys, block, block_end)
            values = self._gathered(v, shape.value_size, self._values, block, block_end)
            fetch = _fetching(shape, k, v, block_end)
            for top, state in self._strips(first, stop):
                earliest, latest = (shape.seen(at, length) for at in (top, minimum(top + self._width, stop) - 1))
                span = maximum(earliest[0], block), minimum(latest[1], block_end)
                scores = self._scores + -span[0] * self._width  # indexed by position
                with when(span[0] < span[1]):
                    self._score(state, keys, scores, span, fetch)
                    if shape.causal or shape.window:
                        with when((span[0] < latest[0]) | (span[1] > earliest[1])):
                            self._mask(scores, span, top, length)
                    self._weigh(state, values, scores, span, self._exponentiate(state, scores, span))
        for top, state in self._strips(first, stop):
            self._finish(out, top, stop, state)

    def _strips(self, first: Value, stop: Value) -> Iterator[tuple[Value, Pointer]]:
        for top in loop(first, stop, self._width):
            yield top, self._states + (top - first) // self._width * (self._sums + self._width)

    def _rows(self, x: Heads, top: Value, stop: Value) -> list[Pointer]:
        """The last token stands in for those that a ragged end lacks."""
        return [x.at(minimum(top + lane, stop - 1), i64(0)) for lane in range(self._lanes)]

    def _begin(self, q: Heads, scale: Value, top: Value, stop: Value, state: Pointer) -> None:
        for at in loop(0, self._width, self._lanes):
            rows = self._rows(q, top + at, stop)
            for dim, mask in vector_loop(i64(self._shape.key_size)):
                for n, column in enumerate(transpose([(row + dim).load(self._lanes, mask) for row in rows])):
                    state[(dim + n) * self._width + at] = column * scale
        for row in loop(self._value_stride):
            state[row * self._width + self._results] = f32(0, self._width)
        state[self._peaks], state[self._sums] = f32(LOWEST, self._width), f32(0, self._width)

    def _finish(self, out: Heads, top: Value, stop: Value, state: Pointer) -> None:
        for at in loop(0, minimum(stop - top, self._width), self._lanes):
            rows, factor = self._rows(out, top + at, stop), 1.0 / (state + self._sums + at).load(self._lanes)
            for dim, mask in vector_loop(i64(self._shape.value_size)):
                columns = [state + self._results + ((dim + n) * self._width + at) for n in range(self._lanes)]
                for row, result in zip(rows, transpose([x.load(self._lanes) * factor for x in columns]), strict=True):
                    (row + dim).store(result, mask)

    def _gathered(self, x: Heads, size: int, into: Pointer, start: Value, stop: Value) -> Pointer:
        """A copy that is indexed by position. A head's rows lie too far apart to stay in the cache."""
        rows = into + -start * _padded(size)
        for position in loop(start, stop):
            rows[position * _padded(size)] = x.at(position, i64(0)).load(size)
        return rows

    def _score(
        self, state: Pointer, keys: Pointer, scores: Pointer, span: tuple[Value, Value], fetch: Callable[[], None]
    ) -> None:
        """The rows that fill up the last turn are never read."""
        for top in loop(*span, self._height):
            fetch()
            own, stride = keys + top * self._key_stride, self._key_stride
            sums = self._products(state, (0, self._shape.key_size), lambda n, dim: (own + dim)[n * stride])  # noqa: B023
            for offset, score in sums:
                if modifier := self._shape.modifier:
                    score = Row(modifier, [], []).at(i64(0), self._lanes, None, [score]) * _LOG2_E
                (scores + top * self._width)[offset] = score

    def _mask(self, scores: Pointer, span: tuple[Value, Value], top: Value, length: Value) -> None:
        for at in loop(0, self._width, self._lanes):
            positions = minimum(i32(range(self._lanes)) + (top + at).to(i32), (length - 1).to(i32))
            start, stop = self._shape.seen(positions, length.to(i32))
            for position in loop(*span):
                row, seen = (
                    scores + (position * self._width + at),
                    (start <= position.to(i32)) & (stop > position.to(i32)),
                )
                row.store(select(seen, row.load(self._lanes), -math.inf))

    def _exponentiate(self, state: Pointer, scores: Pointer, span: tuple[Value, Value]) -> Pointer:
        """Turn scores into weights. Gives the factors by which earlier results shrink."""
        lanes, factors = self._lanes, stack(f32, self._width)
        peaks, sums = (
            {at: Variable((state + row + at).load(lanes)) for at in self._vectors} for row in (self._peaks, self._sums)
        )
        for position, _ in unrolled(*span, 2):
            for at, peak in peaks.items():
                peak.value = maximum(peak.value, (scores + position * self._width + at).load(lanes))
        for at, peak in peaks.items():
            factors[at] = factor = exp2_negative((state + self._peaks + at).load(lanes) - peak.value)
            state[self._peaks + at], sums[at].value = peak.value, sums[at].value * factor
        for position in loop(*span):
            for at, running in sums.items():
                row = scores + position * self._width + at
                row[0] = weights = exp2_negative(row.load(lanes) - (state + self._peaks + at).load(lanes))
                running.value += weights
        for at, running in sums.items():
            state[self._sums + at] = running.value
        return factors

    def _weigh(
        self, state: Pointer, values: Pointer, weights: Pointer, span: tuple[Value, Value], factors: Pointer
    ) -> None:
        for dim in loop(0, self._shape.value_size, self._height):
            own, results = values + dim, state + self._results + dim * self._width
            for offset, added in self._products(weights, span, lambda n, at: (own + at * self._value_stride)[n]):  # noqa: B023
                factor = (factors + offset % self._width).load(self._lanes)
                results[offset] = fma((results + offset).load(self._lanes), factor, added)

    def _products(
        self, rows: Pointer, span: tuple[Index, Index], factor: Callable[[int, Value], Value]
    ) -> list[tuple[int, Value]]:
        """A few weighted sums of a strip's rows: each vector of them, with its offset among such rows."""
        sums = {(n, at): Variable(f32(0, self._lanes)) for n in range(self._height) for at in self._vectors}
        for index, _ in unrolled(*span, 4):
            vectors = {at: (rows + index * self._width + at).load(self._lanes) for at in self._vectors}
            for n in range(self._height):
                weight = factor(n, index)
                for at, vector in vectors.items():
                    sums[n, at].value = fma(vector, weight, sums[n, at].value)
        return [(n * self._width + at, running.value) for (n, at), running in sums.items()]
