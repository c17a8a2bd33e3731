"""Rotary position embedding."""

from ....graph.rotary import Rotary
from ..dsl import (
    Floats,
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
)
from .rows import Heads, pieces


@Kernel
def rope(
    work: Work,
    x: Heads,
    heads: Int,
    positions: Ints,
    axes: Int,
    divisors: Floats,
    out: Heads,
    *,
    rotary: Rotary,
    head_size: int,
    divided: bool,
) -> None:
    """A unit is one token."""
    pairs, lanes = rotary.dims // 2, target().lanes
    frequencies, axis_of = table(f32, rotary.frequencies()), table(i64, rotary.axes or (0,))
    cos, sin = stack(f32, pairs), stack(f32, pairs)

    def prepare(own: Pointer, start: Value | int, count: int) -> None:
        position = (own.gather((axis_of + start).load(count)) if rotary.axes else own[0]).to(f32)
        speed = (frequencies + start).load(count)
        if divided:
            speed /= (divisors + start).load(count)
        for values, into in zip(cos_and_sin(speed * position), (cos, sin), strict=True):
            (into + start).store(values * rotary.magnitude)

    for token in work.units():
        own = positions + token * axes
        for start in loop(0, pairs - pairs % lanes, lanes):
            prepare(own, start, lanes)
        if pairs % lanes:
            prepare(own, pairs - pairs % lanes, pairs % lanes)
        for head in loop(heads):
            source, result = x.at(token, head), out.at(token, head)
            for first, count in pieces(pairs, lanes):
                _rotate(rotary, source, result, first, (cos + first).load(count), (sin + first).load(count))
            for first, count in pieces(head_size - rotary.dims, lanes):
                (result + rotary.dims + first).store((source + rotary.dims + first).load(count))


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
