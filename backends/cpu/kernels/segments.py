"""Attention of some rows to one segment of positions, and how the results of segments merge.

A row is one head of one token. A segment gives it a partial result: its weighted values, its largest score, and the
sum of its weights. Scores are in powers of two.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....graph.dtypes import F32
from ....graph.ops import PAGE_CELLS
from ....graph.record import record
from ..dsl import (
    LOWEST,
    Bytes,
    Float,
    Pointer,
    Value,
    Variable,
    exp2_negative,
    f32,
    fma,
    fold,
    i32,
    i64,
    loop,
    maximum,
    minimum,
    select,
    stack,
    target,
    total,
    u8,
    when,
)
from .cache import CacheShape, widen_latents, widen_page
from .cache_products import (
    Addressing,
    Ahead,
    Reach,
    cells_within,
    most_rows,
    score_page,
    slice_width,
    slices,
    weigh_page,
)
from .expressions import Formula, Row, Source
from .rows import Heads, pieces

SEGMENT = 256
_SCORE_STRIDE = SEGMENT + 16  # rows a power of two apart would crowd into a few sets of the cache
TILE_ROWS = 48
_MOST_ROWS = TILE_ROWS + 12
"""With those that fill up the last block."""
_WIDEST_SLICE = 128
_LOG2_E = 1 / math.log(2)


@record
class AttentionShape:
    keys: CacheShape
    values: CacheShape
    group: int
    """The query heads that are worked on together. They share a cache head, and fit a tile."""
    groups: int
    """A multiple of the cache heads."""
    reach: Reach
    modifier: Formula | None
    """Of the scaled scores. Its rows are indexed by token and head."""
    sinks: bool
    latent: bool
    """The values are the first dimensions of the keys, and have no pages of their own."""

    @property
    def partial_size(self) -> int:
        """In f32: the values, the largest score, the sum of weights; and padding to a cache line."""
        return -(-(self.values.head_size + 2) // 16) * 16

    @property
    def tile_tokens(self) -> int:
        return TILE_ROWS // self.group

    @property
    def most_stack_bytes(self) -> int:
        """However the heads are grouped, so that neither threads nor tokens decide whether attention is fused."""
        per_row = self.keys.head_size + _SCORE_STRIDE + 2 * self.partial_size + 4
        widened = PAGE_CELLS * (self.keys.head_size + self.values.head_size) + self.latent * SEGMENT * _WIDEST_SLICE
        return 4 * (_MOST_ROWS * per_row + widened)


class Workspace(NamedTuple):
    """The arrays of `Rows`, which the code for one token and that for several share."""

    queries: Pointer
    spans: Pointer
    scores: Pointer
    partials: Pointer
    merged: Pointer
    latents: Pointer

    @classmethod
    def on_stack(cls, shape: AttentionShape) -> "Workspace":
        return cls(
            stack(f32, _MOST_ROWS * shape.keys.head_size),
            stack(i64, _MOST_ROWS * 2),
            stack(f32, _MOST_ROWS * _SCORE_STRIDE),
            stack(f32, _MOST_ROWS * shape.partial_size),
            stack(f32, _MOST_ROWS * shape.partial_size),
            stack(f32, shape.latent * SEGMENT * _WIDEST_SLICE),
        )


class Operands(NamedTuple):
    queries: Heads
    scale: Float
    keys: Bytes
    values: Bytes
    addressing: Addressing
    sinks: Heads


class Rows:
    """The rows of one group of heads, for consecutive tokens of one sequence. They go in blocks of equal height."""

    def __init__(
        self,
        shape: AttentionShape,
        x: Operands,
        space: Workspace,
        sources: Sequence[Source],
        group: Value,
        first: Value,
        tokens: Value | None,
    ) -> None:
        """`sources` are the modifier's. `tokens` is None for a single one."""
        self._sources, self._group, self._first = sources, group, first
        self._shape, self._x, self._pages = shape, x, x.addressing.pages(first)
        self._head = group // (shape.groups // shape.keys.heads)
        most = shape.group * (1 if tokens is None else shape.tile_tokens)
        self._blocks = -(-most // most_rows())
        self._height = -(-most // self._blocks)
        self._widens = tokens is not None
        self.number = i64(most) if tokens is None else tokens * shape.group
        self._padded = (self.number + (self._height - 1)) // self._height * self._height
        self._queries, self._spans, self._scores, self._partials, _, self._latents = space
        scale = x.scale if shape.modifier else x.scale * _LOG2_E
        for row in loop(self._padded):
            token, head = self.token_and_head(row)
            query = x.queries.at(token, head)
            for start, count in pieces(shape.keys.head_size, target().lanes):
                self._queries[row * shape.keys.head_size + start] = (query + start).load(count) * scale
            self._spans[2 * row], self._spans[2 * row + 1] = x.addressing.visible(token, shape.reach)

    def token_and_head(self, row: Value) -> tuple[Value, Value]:
        real, size = minimum(row, self.number - 1), self._shape.group  # the last stands in for a ragged end's rows
        return self._first + real // size, self._group * size + real % size

    def span(self) -> tuple[Value, Value]:
        """The positions that any row sees."""
        return self._spans[0], self._spans[2 * self.number - 1]

    def partial(self, row: Value) -> Pointer:
        return self._partials + row * self._shape.partial_size

    def attend(self, segment: Value) -> None:
        """Work out each row's partial result."""
        shape, x, head = self._shape, self._x, self._head
        span = _clipped(self.span(), segment)
        first_page = self._pages[span[0] // PAGE_CELLS]
        scores = self._scores + -segment  # indexed by position
        block = self._block
        then = (shape.keys if shape.latent else shape.values).head_of(x.values, first_page, head)
        for kind, page, position, top, ahead in self._products(shape.keys, x.keys, span, then, transposed=True):
            queries = block(self._queries, top, shape.keys.head_size)
            score_page(kind, page, queries, block(scores + position, top, _SCORE_STRIDE), ahead)
        for row in loop(self._padded):
            start, stop = _clipped(self._block_span(row - row % self._height), segment)
            pages = start - start % PAGE_CELLS, select(start < stop, stop, 0)
            partial = self.partial(row)
            partial.store(f32(0, shape.values.head_size))
            modifier = Row(shape.modifier, self._sources, self.token_and_head(row)) if shape.modifier else None
            facts = _exponentiate(modifier, scores + row * _SCORE_STRIDE, pages, self._spans + 2 * row)
            partial[shape.values.head_size], partial[shape.values.head_size + 1] = facts
        following = minimum(segment + SEGMENT, self.span()[1] - 1) // PAGE_CELLS
        then = shape.keys.head_of(x.keys, self._pages[following], head)
        if shape.latent:
            self._weigh_latents(segment, span, then)
            return
        for kind, page, position, top, ahead in self._products(shape.values, x.values, span, then, transposed=False):
            cells, weights = cells_within(self._block_span(top), position), block(scores + position, top, _SCORE_STRIDE)
            weigh_page(kind, page, cells, weights, block(self._partials, top, shape.partial_size), ahead)

    def _weigh_latents(self, segment: Value, span: tuple[Value, Value], then: Pointer) -> None:
        """A few dimensions of the whole segment become values at a time, so that they stay in the first cache."""
        shape, keys = self._shape, self._shape.keys
        share = -(-keys.head_bytes * slice_width(self._height) // shape.values.head_size)
        for first, start, dims in slices(shape.values, self._height):
            (then + (first + start) // slice_width(self._height) * share).prefetch(share)
            values = self._latents + -segment * dims  # indexed by position
            for position in loop(span[0] - span[0] % PAGE_CELLS, span[1], PAGE_CELLS):
                page = keys.head_of(self._x.keys, self._pages[position // PAGE_CELLS], self._head)
                widen_latents(keys, page + keys.key_offset(first), start, dims, values + position * dims)
            for top in loop(0, self._padded, self._height):
                seen, weights = _clipped(self._block_span(top), segment), self._scores + -segment
                results = self._block(self._partials + first + start, top, shape.partial_size)
                with when(seen[0] < seen[1]):
                    wide = CacheShape(F32, 1, dims), values.view(u8)
                    weigh_page(*wide, seen, self._block(weights, top, _SCORE_STRIDE), results)

    def _block(self, array: Pointer, top: Value, stride: int) -> Sequence[Pointer]:
        return [array + top * stride + row * stride for row in range(self._height)]

    def _block_span(self, top: Value) -> tuple[Value, Value]:
        return self._spans[2 * top], self._spans[2 * (top + self._height) - 1]

    def _products(
        self, kind: CacheShape, cache: Pointer, span: tuple[Value, Value], then: Pointer, *, transposed: bool
    ) -> Iterator[tuple[CacheShape, Pointer, Value, Value, Ahead]]:
        """Loops over the pages in a span, and over the blocks that see each. `then` will be read after the last."""
        widens = self._widens and kind.dtype != F32  # once, for all the blocks
        wide = stack(f32, PAGE_CELLS * kind.head_size if widens else 0)
        share = -(-kind.head_bytes // self._blocks)
        for position in loop(span[0] - span[0] % PAGE_CELLS, span[1], PAGE_CELLS):
            page = kind.head_of(cache, self._pages[position // PAGE_CELLS], self._head)
            following = self._pages[minimum(position + PAGE_CELLS, span[1] - 1) // PAGE_CELLS]
            upcoming = kind.head_of(cache, following, self._head).unless(position + PAGE_CELLS >= span[1], then)
            if widens:
                widen_page(kind, page, wide, transposed=transposed)
            source = (replace(kind, dtype=F32), wide.view(u8)) if widens else (kind, page)
            for top in loop(0, self._padded, self._height):
                start, stop = self._block_span(top)
                with when((start < position + PAGE_CELLS) & (stop > position)):
                    yield *source, position, top, Ahead(upcoming + top // self._height * share, share)


def _clipped(span: tuple[Value, Value], segment: Value) -> tuple[Value, Value]:
    return maximum(span[0], segment), minimum(span[1], segment + SEGMENT)


def _exponentiate(
    modifier: Row | None, scores: Pointer, pages: tuple[Value, Value], span: Pointer
) -> tuple[Value, Value]:
    """Turn scores into weights, exactly 0 outside the row's span. Gives the largest score and the weights' sum."""
    start, stop = span[0], span[1]

    def seen(position: Value) -> Value:
        at = i32(range(PAGE_CELLS)) + position.to(i32)
        return (at >= start.to(i32)) & (at < stop.to(i32))

    largest, weight_sum = Variable(f32(LOWEST, PAGE_CELLS)), Variable(f32(0, PAGE_CELLS))
    for position in loop(*pages, PAGE_CELLS):
        page = scores + position
        if modifier:
            changed = modifier.at(position - start, PAGE_CELLS, seen(position), [page.load(PAGE_CELLS)])
            page.store(changed * _LOG2_E)
        with when((position < start) | (position + PAGE_CELLS > stop)):
            page.store(select(seen(position), page.load(PAGE_CELLS), -math.inf))
        largest.value = maximum(largest.value, page.load(PAGE_CELLS))
    peak = fold(largest.value, maximum)
    for position in loop(*pages, PAGE_CELLS):
        weights = exp2_negative((scores + position).load(PAGE_CELLS) - peak)
        scores[position], weight_sum.value = weights, weight_sum.value + weights
    return peak, total(weight_sum.value)


def begin(shape: AttentionShape, merged: Pointer, sink: Pointer) -> None:
    """A sink is a position whose values are all 0."""
    size = shape.values.head_size
    merged.store(f32(0, shape.partial_size))
    merged[size] = maximum(sink[0] * _LOG2_E, LOWEST) if shape.sinks else LOWEST
    merged[size + 1] = float(shape.sinks)


def merge(shape: AttentionShape, merged: Pointer, partial: Pointer) -> None:
    """A partial result that saw nothing leaves `merged` exactly as it was."""
    size = shape.values.head_size
    peak = maximum(merged[size], partial[size])
    old, new = exp2_negative(merged[size] - peak), exp2_negative(partial[size] - peak)
    for start, count in pieces(size, target().lanes):
        merged[start] = fma((partial + start).load(count), new, (merged + start).load(count) * old)
    merged[size], merged[size + 1] = peak, fma(partial[size + 1], new, merged[size + 1] * old)


def finish(shape: AttentionShape, merged: Pointer, result: Pointer) -> None:
    factor = 1.0 / merged[shape.values.head_size + 1]
    for start, count in pieces(shape.values.head_size, target().lanes):
        result[start] = (merged + start).load(count) * factor
