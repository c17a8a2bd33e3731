"""Attention within texts, with no cache: flash attention, and the two products of the unfused form."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import begin_launch, largest_magnitude, loop_bound, product, reciprocal


@triton.jit
def _heads(x: tensor, outer: tensor, token: tensor, live: tensor, H: constexpr) -> tensor:
    """`x` points at one head of the first token."""
    column = tl.arange(0, H.padded)[None, :]
    return tl.load(x + token.to(tl.int64)[:, None] * outer + column, live[:, None] & (column < H.size), 0.0)


@triton.jit
def _shrunk(rows: tensor, A: constexpr) -> tuple[tensor, tensor]:
    """Each row brought to at most 1, so that it fits f16, and its size before."""
    magnitude = largest_magnitude(rows, 1)
    rows *= reciprocal(magnitude)[:, None]
    if A.dot == "f16":
        rows = rows.to(tl.float16)
    return rows, magnitude


@triton.jit
def _text(positions: tensor, lengths: tensor, token: tensor, count: tensor) -> tuple[tensor, tensor]:
    """Its first token, and the one after its last, held within the step."""
    first = tl.maximum(token - tl.load(positions + token, token < count, 0), 0)
    return first, tl.minimum(first + tl.load(lengths + token, token < count, 0), count)


@triton.jit
def attention_within(
    q: tensor, q_outer: tensor, q_inner: tensor, k: tensor, k_outer: tensor, k_inner: tensor,
    v: tensor, v_outer: tensor, v_inner: tensor, positions: tensor, lengths: tensor, count: tensor, y: tensor,
    others: tl.tuple, K: constexpr, V: constexpr, A: constexpr, CAUSAL: constexpr, MODIFIER: constexpr,
) -> None:  # fmt: skip
    """A program has one head of `A.rows` tokens. Short texts share it, and the mask keeps them apart."""
    begin_launch()
    token, head, tokens = tl.program_id(0) * A.rows + tl.arange(0, A.rows), tl.program_id(1), tl.load(count)
    live = token < tokens
    first, stop = _text(positions, lengths, token, tokens)
    first, stop = tl.maximum(first, token + 1 - A.window), tl.minimum(stop, token + (1 if CAUSAL else A.window))
    begin, end = tl.min(tl.where(live, first, tokens), 0), tl.max(tl.where(live, stop, 0), 0)
    queries, magnitude = _shrunk(_heads(q + head * q_inner, q_outer, token, live, K), A)
    factor = (magnitude * A.scale)[:, None]
    k += head // A.group * k_inner
    v += head // A.group * v_inner

    largest = tl.full((A.rows,), -3e38, tl.float32)
    total = tl.full((A.rows,), 0.0, tl.float32)
    unit = tl.full((A.rows,), 0.0, tl.float32)
    result = tl.full((A.rows, V.padded), 0.0, tl.float32)
    for start in range(loop_bound(begin), loop_bound(end), A.cells):
        cell = start + tl.arange(0, A.cells)
        keys, key_sizes = _shrunk(_heads(k, k_outer, cell, cell < end, K), A)
        scores = product(queries, tl.trans(keys), tl.full((A.rows, A.cells), 0.0, tl.float32), A)
        scores = scores * factor * key_sizes[None, :]
        visible = (cell[None, :] >= first[:, None]) & (cell[None, :] < stop[:, None])
        if MODIFIER is not None:
            scores = MODIFIER.values((scores,), others, token[:, None], live[:, None], cell[None, :], visible, 0)
        scores = tl.where(visible, scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        total = total * kept + tl.sum(weights, 1)
        # The weights take on their values' sizes. A row's result is in a unit that keeps them at most 1.
        values, value_sizes = _shrunk(_heads(v, v_outer, cell, cell < end, V), A)
        weights = tl.where(visible, weights * value_sizes[None, :], 0.0)
        kept *= unit
        unit = tl.maximum(kept, tl.max(weights, 1))
        inverse = reciprocal(unit)
        result = product(weights * inverse[:, None], values, result * (kept * inverse)[:, None], A)
        largest = raised

    place = tl.arange(0, V.padded)[None, :]
    target = token.to(tl.int64) * (K.heads * A.group) + head
    tl.store(y + target[:, None] * V.size + place, result * (unit / total)[:, None], live[:, None] & (place < V.size))


@triton.jit
def product_within(
    x: tensor, x_outer: tensor, x_inner: tensor, held: tensor, held_outer: tensor, held_inner: tensor,
    positions: tensor, lengths: tensor, count: tensor, width: tensor, y: tensor, y_stride: tensor,
    H: constexpr, GROUP: constexpr, CELLS: constexpr, SCORES: constexpr,
) -> None:  # fmt: skip
    """For one token and head: its `width` of scores, or else its weighted sum of values."""
    begin_launch()
    token, head, tokens = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.load(count)
    if token < tokens:
        first, stop = _text(positions, lengths, token, tokens)
        x += token.to(tl.int64) * x_outer + head * x_inner
        y += (token.to(tl.int64) * H.heads * GROUP + head) * y_stride
        columns, column = tl.load(width), tl.arange(0, H.padded)
        vector = tl.load(x + column, column < H.size, 0.0) if SCORES else tl.full((H.padded,), 0.0, tl.float32)
        for start in range(0, loop_bound(columns), CELLS):
            cell = start + tl.arange(0, CELLS)
            seen = (first + cell < stop) & (cell < columns)
            rows = _heads(held + head // GROUP * held_inner, held_outer, first + cell, seen, H)
            if SCORES:
                tl.store(y + cell, tl.sum(rows * vector[None, :], 1), cell < columns)
            else:
                vector += tl.sum(rows * tl.load(x + cell, seen, 0.0)[:, None], 0)
        if not SCORES:
            tl.store(y + column, vector, column < H.size)
