"""Rotary position embedding: alone, or with all else between a layer's projections and its attention."""

from collections.abc import Iterator
from typing import NamedTuple

from ....graph.record import record
from ....graph.rotary import Rotary
from ..dsl import (
    Bytes,
    Floats,
    Index,
    Int,
    Ints,
    Kernel,
    Pointer,
    Value,
    Work,
    cos_and_sin,
    f32,
    fma,
    i64,
    loop,
    stack,
    table,
    target,
    vector_loop,
    when,
)
from .cache import CacheShape, write_head
from .expressions import Formula, Row, Source
from .rows import Heads, pieces


@record
class Turn:
    """What is fixed about a rope when its kernel is compiled."""

    rotary: Rotary
    head_size: int
    divided: bool


class Positions(NamedTuple):
    data: Ints
    axes: Int
    divisors: Floats


class _Angles:
    """Of one token."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._cos, self._sin = turn, stack(f32, turn.rotary.dims), stack(f32, turn.rotary.dims)

    def take(self, positions: Positions, token: Value) -> None:
        turn = self._turn
        rotary, pairs, lanes = turn.rotary, turn.rotary.dims // 2, target().lanes
        frequencies, axis_of = table(f32, rotary.frequencies()), table(i64, rotary.axes or (0,))
        own = positions.data + token * positions.axes

        def prepare(start: Index, count: int) -> None:
            position = (own.gather((axis_of + start).load(count)) if rotary.axes else own[0]).to(f32)
            speed = (frequencies + start).load(count)
            if turn.divided:
                speed /= (positions.divisors + start).load(count)
            for values, into in zip(cos_and_sin(speed * position), (self._cos, self._sin), strict=True):
                (into + start).store(values * rotary.magnitude)

        for start in loop(0, pairs - pairs % lanes, lanes):
            prepare(start, lanes)
        if pairs % lanes:
            prepare(pairs - pairs % lanes, pairs % lanes)

    def rotate(self, source: Pointer, result: Pointer) -> None:
        """The two may be the same."""
        rotary, lanes = self._turn.rotary, target().lanes
        for first, count in pieces(rotary.dims // 2, lanes):
            _rotate(rotary, source, result, first, (self._cos + first).load(count), (self._sin + first).load(count))
        for first, count in pieces(self._turn.head_size - rotary.dims, lanes):
            (result + rotary.dims + first).store((source + rotary.dims + first).load(count))


@Kernel
def rope(work: Work, x: Heads, heads: Int, positions: Positions, out: Heads, *, turn: Turn) -> None:
    """A unit is one token."""
    angles = _Angles(turn)
    for token in work.units():
        angles.take(positions, token)
        for head in loop(heads):
            angles.rotate(x.at(token, head), out.at(token, head))


@record
class HeadsShape:
    turn: Turn
    keys: CacheShape
    values: CacheShape
    k_prologue: Formula
    q_prologue: Formula


class Caches(NamedTuple):
    keys: Bytes
    values: Bytes
    slots: Ints


@Kernel
def rotate_and_write(
    work: Work,
    caches: Caches,
    v: Heads,
    positions: Positions,
    heads: Int,
    queries: Heads,
    operands: Iterator[Source],
    *,
    shape: HeadsShape,
) -> None:
    """A unit is one cache head of one token, with its share of the queries. The keys' operands come first."""
    ks, qs = shape.k_prologue.sources(operands), shape.q_prologue.sources(operands)
    angles, key, count = _Angles(shape.turn), stack(f32, shape.turn.head_size), shape.keys.heads

    def rotate(row: Row, into: Pointer) -> None:
        for offset, mask in vector_loop(i64(shape.turn.head_size)):
            (into + offset).store(row.at(offset, target().lanes, mask), mask)
        angles.rotate(into, into)

    for unit in work.units():
        token, head = unit // count, unit % count
        with when(head.equals(0) | unit.equals(work.first)):
            angles.take(positions, token)
        rotate(Row(shape.k_prologue, ks, [token, head]), key)
        write_head(shape.keys, caches.keys, caches.slots[token], head, key, transposed=True)
        write_head(shape.values, caches.values, caches.slots[token], head, v.at(token, head), transposed=False)
        for query in loop(head * heads // count, (head + 1) * heads // count):
            rotate(Row(shape.q_prologue, qs, [token, query]), queries.at(token, query))


def _rotate(rotary: Rotary, source: Pointer, result: Pointer, pair: int, cos: Value, sin: Value) -> None:
    count, half = len(cos), rotary.dims // 2
    if rotary.adjacent:
        both = (source + 2 * pair).load(2 * count)
        a, b = both.shuffle(range(0, 2 * count, 2)), both.shuffle(range(1, 2 * count, 2))
    else:
        a, b = (source + pair).load(count), (source + half + pair).load(count)
    a, b = fma(a, cos, -(b * sin)), fma(a, sin, b * cos)
    if rotary.adjacent:
        (result + 2 * pair).store(a.shuffle((i // 2 + i % 2 * count for i in range(2 * count)), b))
    else:
        (result + pair).store(a)
        (result + half + pair).store(b)
