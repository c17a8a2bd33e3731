"""Attention over the paged cache: flash attention, and the two products of the unfused form."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .cache import cache_rows, read_cache
from .primitives import (
    arrives_last,
    begin_launch,
    largest_magnitude,
    let_next_start,
    loop_bound,
    product,
    reciprocal,
    wait_for_earlier,
)
from .rowwise import follow


@triton.jit
def _queries(heads: tensor, live: tensor, K: constexpr) -> tensor:
    column = tl.arange(0, K.padded)[None, :]
    return tl.load(heads[:, None] + K.start + column, live[:, None] & (column < K.size), 0.0)


@triton.jit
def _shrunk(queries: tensor, magnitude: tensor, A: constexpr) -> tensor:
    queries *= reciprocal(magnitude)[:, None]
    if A.dot == "f16":
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def _merge(
    results: tensor, totals: tensor, y: tensor, first: tensor, stop: tensor, cache_head: tensor,
    parts: tensor, K: constexpr, V: constexpr, A: constexpr,
) -> None:  # fmt: skip
    """In a fixed order, so that results do not vary from run to run."""
    row = first + tl.arange(0, A.merged)[:, None]
    live = (row < stop) & (row % A.span < A.group)
    target = row // A.span * (K.heads * A.group) + cache_head * A.group + row % A.span
    index, column = target * A.parts + tl.arange(0, A.parts)[None, :], tl.arange(0, V.padded)[None, :]
    at = results + index[:, :, None] * V.size + column[:, None, :]
    held = live & (tl.arange(0, A.parts)[None, :] < parts)
    values = tl.load(at, held[:, :, None] & (column < V.size)[:, None, :], 0.0, cache_modifier=".cg")
    largest = tl.load(totals + 2 * index, held, -3e38, cache_modifier=".cg")
    total = tl.load(totals + 2 * index + 1, held, 0.0, cache_modifier=".cg")
    weights = tl.exp(largest - tl.max(largest, 1)[:, None])
    weights /= tl.sum(weights * total, 1)[:, None]
    tl.store(y + target * V.size + column, tl.sum(values * weights[:, :, None], 1), live & (column < V.size))


@triton.jit
def attention(
    q: tensor, q_outer: tensor, q_inner: tensor, keys: tensor, key_scales: tensor, values: tensor, value_scales: tensor,
    table: tensor, table_stride: tensor, sequences: tensor, positions: tensor, ahead: tensor, count: tensor,
    y: tensor, shared: tl.tuple, sinks: tl.tuple, others: tl.tuple,
    K: constexpr, REST: constexpr, V: constexpr, A: constexpr, SINKS: constexpr, MODIFIER: constexpr,
    EARLY: constexpr, followers: tl.tuple, FOLLOWERS: constexpr, CODES: constexpr,
) -> None:  # fmt: skip
    """A program has `A.rows` rows. Each token takes `A.span` of them, for the query heads of one cache head.

    Without `values`, `K` is the part of each key that is also its value, and is read once. `REST` is any other part.
    The grid's third axis shares out the positions. Parts meet in `shared`, and the last to arrive merges them.
    With `EARLY`, the step's positions may be read while the launch before still runs.
    """
    let_next_start()
    if not EARLY:
        wait_for_earlier()
    # The latest tokens see the most, so they start first.
    tile, cache_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    row = tile * A.rows + tl.arange(0, A.rows)
    token, head = row // A.span, cache_head * A.group + row % A.span
    live = (row % A.span < A.group) & (token < tl.load(count))
    NONE: constexpr = 1 << 30
    sequence, position = tl.load(sequences + token, live, NONE), tl.load(positions + token, live, 0)
    earliest = tl.maximum(position + 1 - A.window, 0)
    if ahead is not None:
        position += tl.load(ahead + token, live, 0)

    if EARLY:
        wait_for_earlier()
    if A.parts > 1:
        longest = tl.max(position + 1 - earliest, 0)
        parts = tl.where(longest <= A.alone, 1, tl.minimum(tl.cdiv(longest, A.cells), A.parts))
        live &= tl.program_id(2) < parts
        sequence = tl.where(live, sequence, NONE)
    else:
        parts: constexpr = 1  # type: ignore[no-redef]

    q += token.to(tl.int64) * q_outer + head * q_inner
    queries = _queries(q, live, K)
    # Queries are brought to at most 1, and scores are summed in f32: neither can overflow f16.
    magnitude = largest_magnitude(queries, 1)
    if REST is not None:
        rest = _queries(q, live, REST)
        magnitude = tl.maximum(magnitude, largest_magnitude(rest, 1), tl.PropagateNan.ALL)
        rest = _shrunk(rest, magnitude, A)
    queries = _shrunk(queries, magnitude, A)
    factor = (magnitude * A.scale)[:, None]

    largest = tl.full((A.rows,), -3e38, tl.float32)
    total = tl.full((A.rows,), 0.0, tl.float32)
    slot_row = token * (K.heads * A.group) + head
    if SINKS is not None:  # a sink is a position whose values are all 0
        sink = SINKS.values((row,), sinks, slot_row, live, row, live, 0)
        largest = tl.where((tl.program_id(2) > 0) | (sink < largest), largest, sink)
        total += (tl.program_id(2) == 0).to(tl.float32)
    result = tl.full((A.rows, V.padded), 0.0, tl.float32)
    current = tl.min(sequence, 0)
    while current < NONE:
        own = sequence == current
        begin, end = tl.min(tl.where(own, earliest, NONE), 0), tl.max(tl.where(own, position, 0), 0) + 1
        if A.parts > 1:
            share = tl.cdiv(end - begin, parts * A.cells) * A.cells
            begin += tl.program_id(2) * share
            end = tl.minimum(end, begin + share)
        pages, last = table + current * table_stride, tl.where(own, position, -1)
        for start in range(loop_bound(begin), loop_bound(end), A.cells):
            cell = start + tl.arange(0, A.cells)
            rows = cache_rows(pages, cell, cell < end, cache_head, K.heads)
            seen_keys = read_cache(keys, key_scales, rows, cell < end, K)
            scores = product(queries, tl.trans(seen_keys), tl.full((A.rows, A.cells), 0.0, tl.float32), A)
            if REST is not None:
                scores = product(rest, tl.trans(read_cache(keys, key_scales, rows, cell < end, REST)), scores, A)
            scores *= factor
            visible = (cell[None, :] >= earliest[:, None]) & (cell[None, :] <= last[:, None])
            if MODIFIER is not None:
                seen = cell[None, :] - earliest[:, None]
                scores = MODIFIER.values((scores,), others, slot_row[:, None], live[:, None], seen, visible, 0)
            scores = tl.where(visible, scores, float("-inf"))
            raised = tl.maximum(largest, tl.max(scores, 1))
            weights, kept = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
            total = total * kept + tl.sum(weights, 1)
            seen_values = seen_keys if values is None else read_cache(values, value_scales, rows, cell < end, V)
            result = product(weights, seen_values, result * kept[:, None], A)
            largest = raised
        current = tl.min(tl.where(sequence > current, sequence, NONE), 0)

    target = token.to(tl.int64) * (K.heads * A.group) + head
    place = tl.arange(0, V.padded)[None, :]
    if parts == 1:
        tl.store(y + target[:, None] * V.size + place, result / total[:, None], live[:, None] & (place < V.size))
    elif A.parts > 1 and tl.program_id(2) < parts:
        results, totals, counters = shared
        own_part = target * A.parts + tl.program_id(2)
        tl.store(totals + 2 * own_part, largest, live)
        tl.store(totals + 2 * own_part + 1, total, live)
        tl.store(results + own_part[:, None] * V.size + place, result, live[:, None] & (place < V.size))
        if arrives_last(counters + tile * K.heads + cache_head, parts):
            stop = tl.max(tl.where(live, row, -1), 0) + 1
            for first in range(loop_bound(tile * A.rows), loop_bound(stop), A.merged):
                _merge(results, totals, y, first, stop, cache_head, parts, K, V, A)
    if followers is not None:
        follow(followers, FOLLOWERS, CODES)


@triton.jit
def cache_product(
    x: tensor, outer: tensor, inner: tensor, cache: tensor, scales: tensor, table: tensor, table_stride: tensor,
    sequences: tensor, positions: tensor, ahead: tensor, count: tensor, width: tensor, y: tensor, y_stride: tensor,
    C: constexpr, GROUP: constexpr, WINDOW: constexpr, CELLS: constexpr,
) -> None:  # fmt: skip
    """For one token and head: its scores if there is a `width` of them, or else its weighted sum of values."""
    begin_launch()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if token < tl.load(count):
        x += token * outer + head.to(tl.int64) * inner
        y += (token * C.heads * GROUP + head) * y_stride
        pages, position = table + tl.load(sequences + token) * table_stride, tl.load(positions + token)
        seen, column = tl.minimum(position + 1, WINDOW), tl.arange(0, C.padded)
        earliest = position + 1 - seen
        if ahead is not None:
            seen += tl.load(ahead + token)
        if width is not None:
            columns, vector = tl.load(width), tl.load(x + column, column < C.size, 0.0)
        else:
            columns, vector = seen, tl.full((C.padded,), 0.0, tl.float32)
        for start in range(0, loop_bound(columns), CELLS):
            cell = start + tl.arange(0, CELLS)
            rows = cache_rows(pages, earliest + cell, cell < seen, head // GROUP, C.heads)
            held = read_cache(cache, scales, rows, cell < seen, C).to(tl.float32)
            if width is not None:
                tl.store(y + cell, tl.sum(held * vector[None, :], 1), cell < columns)
            else:
                vector += tl.sum(held * tl.load(x + cell, cell < seen, 0.0)[:, None], 0)
        if width is None:
            tl.store(y + column, vector, column < C.size)
