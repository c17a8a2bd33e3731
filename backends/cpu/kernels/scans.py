"""The convolution and the recurrence.

A slot is a row of tiles, each some rows of a few columns, and a unit takes one tile through one run. Every token reads
the tile where the last one left it, and writes it to its slot or else to the stack. So nothing is copied, and one piece
of code serves prefill and decode, with the same bits.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ....graph.record import record
from ....graph.state_ops import NO_SLOT
from ..dsl import (
    Floats,
    Index,
    Int,
    Ints,
    Kernel,
    Pointer,
    Size,
    Value,
    Variable,
    Work,
    both_ways,
    exp,
    f32,
    flushing_denormals,
    fma,
    i64,
    loop,
    minimum,
    repeat_while,
    stack,
    target,
    when,
)
from .expressions import Formula, Row, Source
from .rows import Heads, Matrix

_TOKENS_AHEAD = 3
"""Tokens' rows lie too far apart for the processor's own prefetcher."""
_PARTIAL_SUMS = 2
"""Over a tile's rows, so that additions do not wait for each other."""


@record
class Tiling:
    """Of a matrix of state."""

    rows: int
    columns: int
    tile_columns: int

    @property
    def tiles(self) -> int:
        return -(-self.columns // self.tile_columns)

    def widths(self, tile: Value) -> Iterator[int]:
        """Writes the body for whole tiles, and again for a last one that is narrower."""
        whole, rest = divmod(self.columns, self.tile_columns)
        if whole and rest:
            yield from (self.tile_columns if is_whole else rest for is_whole in both_ways(tile < whole))
        else:
            yield rest or self.tile_columns


class Slots(NamedTuple):
    state: Matrix
    number: Int
    loads: Ints
    stores: Ints
    tokens: Size

    def runs(self, work: Work) -> Iterator[tuple[Value, Value, Value]]:
        """Units are tiles times tokens, and those that start a run do it all. Gives the tile, and the run's tokens."""
        for unit in work.units():
            first = unit % self.tokens
            with when(first.equals(0) | self.loads[first].differs(NO_SLOT)):
                yield unit // self.tokens, first, self._end_of_run(first)

    def _end_of_run(self, first: Value) -> Value:
        stop = Variable(first + 1)
        with repeat_while(lambda: (stop.value < self.tokens) & self.loads[self.within(stop.value)].equals(NO_SLOT)):
            stop.value += 1
        return stop.value

    def within(self, token: Value) -> Value:
        return minimum(token, self.tokens - 1)

    def ahead_of(self, token: Value) -> Value:
        return self.within(token + _TOKENS_AHEAD)

    def has(self, slot: Value) -> Value:
        return (slot >= 0) & (slot.to(i64) < self.number)


class _Tile:
    """Where one tile lies, as a run goes on."""

    def __init__(self, slots: Slots, first: Value, offset: Value, rows: int, width: int) -> None:
        self._slots, self._first, self._offset, self._unstored = slots, first, offset, stack(f32, rows * width)
        with when(slots.has(slots.loads[first]).equals(0)):
            for row in loop(rows):
                (self._unstored + row * width).store(f32(0, width))

    def before(self, token: Value) -> Pointer:
        starts = token.equals(self._first)
        return self._in((self._slots.stores + (token - 1)).unless(starts, self._slots.loads + token)[0])

    def after(self, token: Value) -> Pointer:
        return self._in(self._slots.stores[token])

    def _in(self, slot: Value) -> Pointer:
        return self._unstored.unless(self._slots.has(slot), self._slots.state.row(slot.to(i64)) + self._offset)


def _vectors(width: int) -> Iterator[tuple[Value, int]]:
    """The offset and length of each."""
    lanes = target().lanes
    for offset in loop(0, width - width % lanes, lanes):
        yield offset, lanes
    if width % lanes:
        yield i64(width - width % lanes), width % lanes


class DynamicTaps(NamedTuple):
    """[tokens, heads, taps]"""

    data: Floats
    token_stride: Int
    head_stride: Int
    step: Int

    def of(self, token: Value, channel: Value, lanes: int, head_size: int, taps: int) -> list[Value]:
        """For `lanes` channels from this one, and the oldest token first."""
        starts = [self.data + (token * self.token_stride + lag * self.step) for lag in reversed(range(taps))]
        if head_size % target().lanes:  # a vector may span several heads
            return [start.gather((channel + i64(range(lanes))) // head_size * self.head_stride) for start in starts]
        return [start[channel // head_size * self.head_stride] for start in starts]


@Kernel
def convolve(
    work: Work,
    slots: Slots,
    x: Matrix,
    weight: Floats,
    dynamic: DynamicTaps,
    out: Matrix,
    others: Iterator[Source],
    *,
    tiling: Tiling,
    epilogue: Formula,
    head_size: int,
) -> None:
    """`head_size` channels share dynamic taps. It is 0 if there are none."""
    sources, taps = epilogue.sources(others), tiling.rows + 1
    for number, first, stop in slots.runs(work):
        column = number * tiling.tile_columns
        for width in tiling.widths(number):
            tile, by_tap = _Tile(slots, first, column * tiling.rows, tiling.rows, width), stack(f32, taps * width)
            for offset, lanes in _vectors(width):
                by_channel = (weight + (column + offset) * taps).load(lanes * taps)
                for tap in range(taps):
                    (by_tap + tap * width + offset).store(by_channel.shuffle(range(tap, lanes * taps, taps)))
            for token in loop(first, stop):
                before, after, row = tile.before(token), tile.after(token), Row(epilogue, sources, [token])
                for offset, lanes in _vectors(width):
                    # Not the results: a line that is read before it is written goes between cores twice.
                    (x.row(slots.ahead_of(token)) + column + offset).prefetch()
                    seen = [(before + tap * width + offset).load(lanes) for tap in range(taps - 1)]
                    seen.append((x.row(token) + column + offset).load(lanes))
                    factors = [(by_tap + tap * width + offset).load(lanes) for tap in range(taps)]
                    if head_size:
                        added = dynamic.of(token, column + offset, lanes, head_size, taps)
                        factors = [own + more for own, more in zip(factors, added, strict=True)]
                    mixed = seen[0] * factors[0]
                    for tap in range(1, taps):
                        mixed = fma(seen[tap], factors[tap], mixed)
                        (after + (tap - 1) * width + offset).store(seen[tap])
                    (out.row(token) + column + offset).store(row.at(column + offset, lanes, given=[mixed]))


class Recurrence(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    log_decay: Heads
    beta: Heads
    out: Heads


class _Dot:
    """A vector times a tile, in one order of summation."""

    def __init__(self, vector: Pointer, width: int) -> None:
        self._vector, self._sums = vector, [Variable(f32(0, width)) for _ in range(_PARTIAL_SUMS)]

    def add(self, row: Index, turn: int, values: Value) -> None:
        self._sums[turn].value = fma(self._vector[row], values, self._sums[turn].value)

    @property
    def total(self) -> Value:
        return sum((each.value for each in self._sums[1:]), self._sums[0].value)


def _rows(count: int) -> Iterator[tuple[Index, int]]:
    """Each row, and the partial sum that takes it."""
    whole = count - count % _PARTIAL_SUMS
    for first in loop(0, whole, _PARTIAL_SUMS):
        yield from ((first + turn, turn) for turn in range(_PARTIAL_SUMS))
    yield from ((whole + turn, turn) for turn in range(count - whole))


@Kernel
def recur(work: Work, slots: Slots, x: Recurrence, *, tiling: Tiling, delta: bool, key_heads: int, group: int) -> None:
    """`group` value heads in a row share a key head. A pass over a tile also recalls what it has for the next key."""
    rows = tiling.rows
    with flushing_denormals():
        for number, first, stop in slots.runs(work):
            head, column = number // tiling.tiles, number % tiling.tiles * tiling.tile_columns
            key_head = head // group % key_heads
            for width in tiling.widths(number % tiling.tiles):
                tile = _Tile(slots, first, (head * tiling.columns + column) * rows, rows, width)
                recalled = Variable(f32(0, width))
                if delta:
                    recall, loaded = _Dot(x.k.at(first, key_head), width), tile.before(first)
                    for row, turn in _rows(rows):
                        recall.add(row, turn, (loaded + row * width).load(width))
                    recalled.value = recall.total
                for token in loop(first, stop):
                    ahead = slots.ahead_of(token)
                    for each in (x.q, x.k):
                        each.at(ahead, key_head).prefetch(4 * rows)
                    for each in (x.v, x.out):
                        (each.at(ahead, head) + column).prefetch(4 * width)
                    before, after, key = tile.before(token), tile.after(token), x.k.at(token, key_head)
                    decay, value = exp(x.log_decay.at(token, head)[0]), (x.v.at(token, head) + column).load(width)
                    written = (fma(-decay, recalled.value, value) if delta else value) * x.beta.at(token, head)[0]
                    result = _Dot(x.q.at(token, key_head), width)
                    recall = _Dot(x.k.at(slots.within(token + 1), key_head), width)
                    for row, turn in _rows(rows):
                        values = fma(key[row], written, (before + row * width).load(width) * decay)
                        (after + row * width).store(values)
                        result.add(row, turn, values)
                        if delta:
                            recall.add(row, turn, values)
                    (x.out.at(token, head) + column).store(result.total)
                    recalled.value = recall.total
