"""Fused attention: how it is divided into units.

Positions are cut into segments at fixed boundaries, whose partial results merge in order. So it changes no bit whether
one thread does a row's segments in turn (for many tokens) or several share them (for a few).
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..dsl import (
    Floats,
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
    loop,
    maximum,
    minimum,
    repeat_while,
    stack,
    when,
)
from .cache_products import Addressing, Reach
from .expressions import Source
from .rows import Heads
from .segments import SEGMENT, AttentionShape, Operands, Rows, Workspace, begin, finish, merge


class Partials(NamedTuple):
    """[tokens, segments, heads, partial size]. A token's first segment is the first that it sees."""

    data: Floats
    segments: Int

    def of(self, shape: AttentionShape, token: Value, segment: Value, head: Value) -> Pointer:
        heads = shape.groups * shape.group
        return self.data + ((token * self.segments + segment) * heads + head) * shape.partial_size


@Kernel
def attend_tiles(
    work: Work, x: Operands, tokens: Size, out: Heads, others: Iterator[Source], *, shape: AttentionShape
) -> None:
    """A unit is one token of a tile, for one group of heads. The first token of each run in a tile does all the run."""
    sources = shape.modifier.sources(others) if shape.modifier else []
    space = Workspace.on_stack(shape)
    tiles, size = ceil_divide(tokens, shape.tile_tokens), shape.tile_tokens
    for unit in work.units():
        # Later tokens see more, so they go first, and the small chunks at the end stay small.
        group, tile = unit // size % shape.groups, tiles - 1 - unit // (size * shape.groups)
        token, stop = tile * size + unit % size, minimum((tile + 1) * size, tokens)
        with when(token < stop), when((unit % size).equals(0) | _follows(x.addressing, token, shape.reach).equals(0)):
            count = _run_length(x.addressing, token, stop, shape.reach)
            for single in both_ways(count.equals(1)):
                rows = Rows(shape, x, space, sources, group, token, None if single else count)
                _attend_run(shape, rows, space.merged, x.sinks, out)


def _follows(addressing: Addressing, token: Value, reach: Reach) -> Value:
    """Whether a token comes next after the one before it, in one sequence, and sees at least as far."""
    before = maximum(token - 1, 0)
    same = addressing.sequences[token].equals(addressing.sequences[before])
    if reach.ahead:
        same &= addressing.ahead[token] + 1 >= addressing.ahead[before]
    return same & addressing.positions[token].equals(addressing.positions[before] + 1)


def _run_length(addressing: Addressing, first: Value, stop: Value, reach: Reach) -> Value:
    end = Variable(first + 1)
    with repeat_while(lambda: (end.value < stop) & _follows(addressing, minimum(end.value, stop - 1), reach)):
        end.value += 1
    return end.value - first


def _attend_run(shape: AttentionShape, rows: Rows, merged: Pointer, sinks: Heads, out: Heads) -> None:
    size = shape.partial_size
    for row in loop(rows.number):
        begin(shape, merged + row * size, sinks.at(*rows.token_and_head(row)))
    start, stop = rows.span()
    for segment in loop(start - start % SEGMENT, stop, SEGMENT):
        rows.attend(segment)
        for row in loop(rows.number):
            merge(shape, merged + row * size, rows.partial(row))
    for row in loop(rows.number):
        finish(shape, merged + row * size, out.at(*rows.token_and_head(row)))


@Kernel
def attend_segments(
    work: Work,
    x: Operands,
    tokens: Size,
    columns: Size,
    partials: Partials,
    others: Iterator[Source],
    *,
    shape: AttentionShape,
) -> None:
    """A unit is one segment of one group of heads for one token."""
    sources = shape.modifier.sources(others) if shape.modifier else []
    space = Workspace.on_stack(shape)
    segments = ceil_divide(columns, SEGMENT) + (shape.reach.window is not None)
    for unit in work.units():
        index, rest = unit % segments, unit // segments
        token, group = rest % tokens, rest // tokens
        start, stop = x.addressing.visible(token, shape.reach)
        segment = (start // SEGMENT + index) * SEGMENT
        with when(segment < stop):
            rows = Rows(shape, x, space, sources, group, token, None)
            rows.attend(segment)
            for row in loop(shape.group):
                into = partials.of(shape, token, index, group * shape.group + row)
                into.store(rows.partial(row).load(shape.values.head_size + 2))


@Kernel
def merge_segments(
    work: Work, addressing: Addressing, sinks: Heads, partials: Partials, out: Heads, *, shape: AttentionShape
) -> None:
    """A unit is one head of one token."""
    heads, merged = shape.groups * shape.group, stack(f32, shape.partial_size)
    for unit in work.units():
        token, head = unit // heads, unit % heads
        start, stop = addressing.visible(token, shape.reach)
        begin(shape, merged, sinks.at(token, head))
        for index in loop(ceil_divide(stop, SEGMENT) - start // SEGMENT):
            merge(shape, merged, partials.of(shape, token, index, head))
        finish(shape, merged, out.at(token, head))
