"""Matmuls of a few tokens, which are bound by reading the weights.

A program takes some rows for one token, with its threads along the columns. It works out its prologue `X` and
quantizes the token while its weights are on their way: that repeats a little work, and saves a launch.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import dot4, largest_magnitude, reciprocal, store_product
from .rowwise import follow
from .slabs import load_slabs, quad, scale_and_minimum, split4, tile_rows, weight_tile


@triton.jit
def _quantized(values: tensor) -> tl.tuple:
    """[slabs, 32] as eight quads of signed bytes, a scale, and each half's sum. All are [1, slabs]."""
    SPAN: constexpr = values.shape[0]
    scale = largest_magnitude(values, 1) * (1.0 / 127.0)
    # Adding 1.5 · 2²³ rounds to an integer in the mantissa's lowest bits.
    codes = (values * reciprocal(scale)[:, None] + 12582912.0).to(tl.int32, bitcast=True) & 255
    words = tl.sum(tl.reshape(codes, (SPAN, 8, 4)) << (8 * tl.arange(0, 4))[None, None, :], 2)
    low, high = tl.split(tl.permute(tl.reshape(words, (1, SPAN, 2, 4)), (0, 1, 3, 2)))
    quads = split4(low) + split4(high)
    sums = ()
    for half in tl.static_range(2):
        total = tl.zeros((1, SPAN), tl.int32)
        for q in tl.static_range(4 * half, 4 * half + 4):
            total = dot4(quads[q], tl.full((1, SPAN), 0x01010101, tl.int32), total)
        sums = sums + (total,)
    return quads + (scale[None, :],) + sums


@triton.jit
def _group_product(loaded: tl.tuple, x: tl.tuple, x_sum: tensor, HALF: constexpr, L: constexpr) -> tensor:
    total = tl.broadcast_to(x_sum * -L.zero, loaded[0].shape)
    for q in tl.static_range(4 * HALF, 4 * HALF + 8 - 4 * L.halves):
        total = dot4(quad(loaded, q, L), tl.broadcast_to(x[q], total.shape), total)
    scale, minimum = scale_and_minimum(loaded, HALF, L)
    result = total.to(tl.float32) * scale
    if L.minimum_sign != 0:
        result -= x_sum.to(tl.float32) * minimum
    return result


@triton.jit
def _slab_products(loaded: tl.tuple, x: tl.tuple, L: constexpr) -> tensor:
    if L.halves:
        result = _group_product(loaded, x, x[9], 0, L) + _group_product(loaded, x, x[10], 1, L)
    else:
        result = _group_product(loaded, x, x[9] + x[10], 0, L)
    return result * x[8]


@triton.jit
def _int8_sums(
    x: tl.tuple, source: tensor, w: tensor, up: tensor, first: tensor, row: tensor,
    X: constexpr, L: constexpr, UP: constexpr, SPAN: constexpr,
) -> tl.tuple:  # fmt: skip
    sums = tl.zeros((row.shape[0], SPAN), tl.float32)
    up_sums = tl.zeros((row.shape[0], SPAN), tl.float32)
    total = 0.0
    for start in range(0, L.columns // 32, SPAN):
        slab = start + tl.arange(0, SPAN)
        column = slab[:, None] * 32 + tl.arange(0, 32)[None, :]
        values, summands = X.terms(x, source, column, column < L.columns)
        loaded = load_slabs(w, first, row, slab[None, :], L, SPAN)
        if up is not None:
            up_loaded = load_slabs(up, first, row, slab[None, :], UP, SPAN)
        total += tl.sum(tl.sum(summands, 0), 0)  # now, or older Tritons keep all its terms in registers
        quantized = _quantized(values)
        sums += _slab_products(loaded, quantized, L)
        if up is not None:
            up_sums += _slab_products(up_loaded, quantized, UP)
    return tl.sum(sums, 1), tl.sum(up_sums, 1), total


@triton.jit
def _float_sums(
    x: tl.tuple, source: tensor, w: tensor, up: tensor, first: tensor, row: tensor,
    X: constexpr, L: constexpr, UP: constexpr, SPAN: constexpr,
) -> tl.tuple:  # fmt: skip
    # A thread has one load's worth of each row, and sums that at once.
    EACH: constexpr = 32 if L.bits > 0 else 128 // w.dtype.element_ty.primitive_bitwidth
    WIDTH: constexpr = SPAN * EACH
    ROWS: constexpr = row.shape[0]
    sums = tl.zeros((ROWS, SPAN), tl.float32)
    up_sums = tl.zeros((ROWS, SPAN), tl.float32)
    totals = tl.zeros((1, WIDTH), tl.float32)
    for start in range(0, L.columns, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        values, summands = X.terms(x, source, column, column < L.columns)
        totals += summands
        terms = weight_tile(w, first, row, start, L, WIDTH).to(tl.float32) * values
        sums += tl.sum(tl.reshape(terms, (ROWS, SPAN, EACH)), 2)
        if up is not None:
            terms = weight_tile(up, first, row, start, UP, WIDTH).to(tl.float32) * values
            up_sums += tl.sum(tl.reshape(terms, (ROWS, SPAN, EACH)), 2)
    return tl.sum(sums, 1), tl.sum(up_sums, 1), tl.sum(tl.sum(totals, 1), 0)


@triton.jit
def _rows(
    x: tl.tuple, w: tensor, up: tensor, others: tl.tuple, y: tensor, tile: tensor, at: tl.tuple,
    X: constexpr, L: constexpr, UP: constexpr, E: constexpr, INT8: constexpr, ROWS: constexpr, SPAN: constexpr,
) -> None:  # fmt: skip
    source, token, expert, live = at
    start = tile * ROWS
    first, row = expert.to(tl.int64) * L.rows + start, tile_rows(start, L, ROWS)
    if INT8:
        value, up_value, total = _int8_sums(x, source, w, up, first, row, X, L, UP, SPAN)
    else:
        value, up_value, total = _float_sums(x, source, w, up, first, row, X, L, UP, SPAN)
    factor, column = X.factor(total, x, source), start + tl.arange(0, ROWS)
    store_product(
        (value * factor, up_value * factor), others, y, token, live, column, column < L.rows, expert, E, L.rows
    )


@triton.jit
def matvec(
    x: tl.tuple, inner: tensor, count: tensor, tokens: tensor, chosen: tensor, up: tensor, followers: tl.tuple,
    w0: tensor, e0: tl.tuple, y0: tensor, w1: tensor, e1: tl.tuple, y1: tensor, w2: tensor, e2: tl.tuple, y2: tensor,
    X: constexpr, L0: constexpr, L1: constexpr, L2: constexpr, UP: constexpr, E0: constexpr, E1: constexpr,
    E2: constexpr, INT8: constexpr, SHARING: constexpr, HEADS: constexpr, ROWS: constexpr, SPAN: constexpr,
    FOLLOWERS: constexpr, CODES: constexpr,
) -> None:  # fmt: skip
    """Up to three matrices, side by side. With experts, a token is a choice, and `SHARING` of them have one x."""
    # Programs that read the same weights are neighbours, so that all but one find them in the cache.
    token, tile = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    live = token < tl.load(count) * inner * SHARING
    # A lone token starts at once, and waits for the count only to store.
    if live | (tokens == 1):
        expert = token % HEADS
        if chosen is not None:
            expert = tl.load(chosen + token, live, 0)
        at = (token // SHARING, token, expert, live)
        END0: constexpr = (L0.rows + ROWS - 1) // ROWS
        if tile < END0:
            _rows(x, w0, up, e0, y0, tile, at, X, L0, UP, E0, INT8, ROWS, SPAN)
        if w1 is not None:
            END1: constexpr = END0 + (L1.rows + ROWS - 1) // ROWS
            if (tile >= END0) & (tile < END1):
                _rows(x, w1, None, e1, y1, tile - END0, at, X, L1, None, E1, INT8, ROWS, SPAN)
            if w2 is not None:
                if tile >= END1:
                    _rows(x, w2, None, e2, y2, tile - END1, at, X, L2, None, E2, INT8, ROWS, SPAN)
    if followers is not None:
        follow(followers, FOLLOWERS, CODES)
