"""The parts of attention, for plans that leave it unfused. A unit is one head of one token."""

from dataclasses import replace

from ....graph.dtypes import F32
from ....graph.ops import PAGE_CELLS
from ..dsl import (
    Bytes,
    Int,
    Kernel,
    Size,
    Variable,
    Work,
    f32,
    fma,
    loop,
    maximum,
    minimum,
    stack,
    target,
    total,
    u8,
    vector_loop,
)
from .cache import CacheShape, widen_latents
from .cache_products import Addressing, Reach, cells_within, score_page, slice_width, slices, weigh_page
from .rows import Heads
from .within import Places


@Kernel
def scores(
    work: Work,
    x: Heads,
    heads: Int,
    cache: Bytes,
    addressing: Addressing,
    columns: Size,
    out: Heads,
    *,
    shape: CacheShape,
    reach: Reach,
) -> None:
    lanes, of_page = target().lanes, stack(f32, PAGE_CELLS)
    for unit in work.units():
        token, head = unit // heads, unit % heads
        start, stop = addressing.visible(token, reach)
        row = out.at(token, head)
        for offset, mask in vector_loop(columns):
            (row + offset).store(f32(0, lanes), mask)
        for page_start in loop(start - start % PAGE_CELLS, stop, PAGE_CELLS):
            page = shape.head_of(cache, addressing.pages(token)[page_start // PAGE_CELLS], head * shape.heads // heads)
            score_page(shape, page, [x.at(token, head)], [of_page])
            first = maximum(page_start, start)
            for offset, mask in vector_loop(minimum(page_start + PAGE_CELLS, stop) - first):
                (row + (first - start + offset)).store(
                    (of_page + (first - page_start + offset)).load(lanes, mask), mask
                )


@Kernel
def values(
    work: Work,
    x: Heads,
    heads: Int,
    cache: Bytes,
    addressing: Addressing,
    out: Heads,
    *,
    shape: CacheShape,
    reach: Reach,
    latent: int | None,
) -> None:
    wide = stack(f32, PAGE_CELLS * slice_width(1))
    for unit in work.units():
        token, head = unit // heads, unit % heads
        span = addressing.visible(token, reach)
        weights, result = x.at(token, head) + -span[0], out.at(token, head)
        result.store(f32(0, latent or shape.head_size))
        for page_start in loop(span[0] - span[0] % PAGE_CELLS, span[1], PAGE_CELLS):
            page = shape.head_of(cache, addressing.pages(token)[page_start // PAGE_CELLS], head * shape.heads // heads)
            cells, own = cells_within(span, page_start), [weights + page_start]
            if not latent:
                weigh_page(shape, page, cells, own, [result])
                continue
            for first, start, dims in slices(replace(shape, head_size=latent), 1):
                widen_latents(shape, page + shape.key_offset(first), start, dims, wide)
                weigh_page(CacheShape(F32, 1, dims), wide.view(u8), cells, own, [result + first + start])


@Kernel
def scores_within(
    work: Work, x: Heads, heads: Int, held: Heads, group: Int, size: Int, places: Places, columns: Size, out: Heads
) -> None:
    lanes = target().lanes
    for unit in work.units():
        token, head = unit // heads, unit % heads
        (first, length), query, row = places.text_of(token), x.at(token, head), out.at(token, head)
        for offset, mask in vector_loop(columns):
            (row + offset).store(f32(0, lanes), mask)
        for position in loop(minimum(length, columns)):
            key, running = held.at(first + position, head // group), Variable(f32(0, lanes))
            for dim, mask in vector_loop(size):
                running.value = fma((query + dim).load(lanes, mask), (key + dim).load(lanes, mask), running.value)
            row[position] = total(running.value)


@Kernel
def values_within(
    work: Work, x: Heads, heads: Int, held: Heads, group: Int, size: Int, places: Places, columns: Size, out: Heads
) -> None:
    lanes = target().lanes
    for unit in work.units():
        token, head = unit // heads, unit % heads
        (first, length), weights = places.text_of(token), x.at(token, head)
        for dim, mask in vector_loop(size):
            running = Variable(f32(0, lanes))
            for position in loop(minimum(length, columns)):
                value = (held.at(first + position, head // group) + dim).load(lanes, mask)
                running.value = fma(value, weights[position], running.value)
            (out.at(token, head) + dim).store(running.value, mask)
