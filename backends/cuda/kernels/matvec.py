"""Matmuls of a few tokens, which are bound by reading the weights.

A program takes some rows for one token, with its threads along the columns. It works out its prologue `X` and
quantizes the token while its weights are on their way: that repeats a little work, and saves a launch.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import dot4, largest_magnitude, let_next_start, loop_bound, reciprocal, store_product, wait_for_earlier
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
def _weights(
    w: tensor, up: tensor, expert: tensor, tile: tensor, start: tensor, L: constexpr, UP: constexpr, T: constexpr
) -> tl.tuple:
    first, row = expert.to(tl.int64) * L.rows + tile * T.rows, tile_rows(tile * T.rows, L, T.rows)
    slab = start + tl.arange(0, T.span)[None, :]
    loaded = (load_slabs(w, first, row, slab, L, T.span),)
    if up is not None:
        loaded = loaded + (load_slabs(up, first, row, slab, UP, T.span),)
    return loaded


@triton.jit
def _activations(x: tl.tuple, source: tensor, start: tensor, X: constexpr, L: constexpr, T: constexpr) -> tl.tuple:
    column = (start + tl.arange(0, T.span))[:, None] * 32 + tl.arange(0, 32)[None, :]
    values, summands = X.terms(x, source, column, column < L.columns)
    total = tl.sum(tl.sum(summands, 0), 0)  # now, or older Tritons keep all its terms in registers
    return _quantized(values), total


@triton.jit
def _int8_rows(
    x: tl.tuple, w: tensor, up: tensor, others: tl.tuple, y: tensor, own: tensor, at: tl.tuple,
    X: constexpr, L: constexpr, UP: constexpr, E: constexpr, T: constexpr,
) -> None:  # fmt: skip
    source, _, expert, _ = at
    SLABS: constexpr = L.columns // 32
    if not T.early:
        wait_for_earlier()
    loaded = _weights(w, up, expert, own, 0, L, UP, T)
    if T.early:
        wait_for_earlier()
    if T.span >= SLABS:
        TILES: constexpr = (L.rows + T.rows - 1) // T.rows
        PROGRAMS: constexpr = (TILES + T.turns - 1) // T.turns
        quantized, total = _activations(x, source, 0, X, L, T)
        for turn in range(loop_bound(tl.cdiv(TILES - own, PROGRAMS)) if T.turns > 1 else 1):
            tile = own + turn * PROGRAMS
            sums = _slab_products(loaded[0], quantized, L)
            up_sums = _slab_products(loaded[1], quantized, UP) if up is not None else sums
            if T.turns > 1:
                if tile + PROGRAMS < TILES:
                    loaded = _weights(w, up, expert, tile + PROGRAMS, 0, L, UP, T)
            _store((tl.sum(sums, 1), tl.sum(up_sums, 1), total), x, others, y, tile, at, X, L, E, T)
    else:
        sums, up_sums = tl.full((T.rows, T.span), 0.0, tl.float32), tl.full((T.rows, T.span), 0.0, tl.float32)
        total = 0.0
        for start in range(0, SLABS, T.span):
            if not T.early:  # weights that are held from pass to pass take more registers
                loaded = _weights(w, up, expert, own, start, L, UP, T)
            quantized, part = _activations(x, source, start, X, L, T)
            total += part
            sums += _slab_products(loaded[0], quantized, L)
            if up is not None:
                up_sums += _slab_products(loaded[1], quantized, UP)
            if T.early:
                if start + T.span < SLABS:
                    loaded = _weights(w, up, expert, own, start + T.span, L, UP, T)
        _store((tl.sum(sums, 1), tl.sum(up_sums, 1), total), x, others, y, own, at, X, L, E, T)


@triton.jit
def _store(
    sums: tl.tuple, x: tl.tuple, others: tl.tuple, y: tensor, tile: tensor, at: tl.tuple,
    X: constexpr, L: constexpr, E: constexpr, T: constexpr,
) -> None:  # fmt: skip
    source, token, expert, live = at
    factor, column = X.factor(sums[2], x, source), tile * T.rows + tl.arange(0, T.rows)
    products = (sums[0] * factor, sums[1] * factor)
    store_product(products, others, y, token, live, column, column < L.rows, expert, E, L.rows)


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
    x: tl.tuple, w: tensor, up: tensor, others: tl.tuple, y: tensor, own: tensor, at: tl.tuple,
    X: constexpr, L: constexpr, UP: constexpr, E: constexpr, T: constexpr,
) -> None:  # fmt: skip
    if T.int8:
        _int8_rows(x, w, up, others, y, own, at, X, L, UP, E, T)
    else:
        first, row = at[2].to(tl.int64) * L.rows + own * T.rows, tile_rows(own * T.rows, L, T.rows)
        wait_for_earlier()
        _store(_float_sums(x, at[0], w, up, first, row, X, L, UP, T.span), x, others, y, own, at, X, L, E, T)


@triton.jit
def matvec(
    x: tl.tuple, inner: tensor, count: tensor, tokens: tensor, chosen: tensor, up: tensor, followers: tl.tuple,
    w0: tensor, e0: tl.tuple, y0: tensor, w1: tensor, e1: tl.tuple, y1: tensor, w2: tensor, e2: tl.tuple, y2: tensor,
    X: constexpr, L0: constexpr, L1: constexpr, L2: constexpr, UP: constexpr, E0: constexpr, E1: constexpr,
    E2: constexpr, T: constexpr, SHARING: constexpr, HEADS: constexpr, FOLLOWERS: constexpr, CODES: constexpr,
) -> None:  # fmt: skip
    """Up to three matrices, side by side. With experts, a token is a choice, and `SHARING` of them have one x."""
    let_next_start()
    # Programs that read the same weights are neighbours, so that all but one find them in the cache.
    token, own = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    live = token < tl.load(count) * inner * SHARING
    # A lone token starts at once, and waits for the count only to store.
    if live | (tokens == 1):
        expert = token % HEADS
        if chosen is not None:
            wait_for_earlier()
            expert = tl.load(chosen + token, live, 0)
        at = (token // SHARING, token, expert, live)
        EACH: constexpr = T.rows * T.turns
        END0: constexpr = (L0.rows + EACH - 1) // EACH
        if own < END0:
            _rows(x, w0, up, e0, y0, own, at, X, L0, UP, E0, T)
        if w1 is not None:
            END1: constexpr = END0 + (L1.rows + EACH - 1) // EACH
            if (own >= END0) & (own < END1):
                _rows(x, w1, None, e1, y1, own - END0, at, X, L1, None, E1, T)
            if w2 is not None:
                if own >= END1:
                    _rows(x, w2, None, e2, y2, own - END1, at, X, L2, None, E2, T)
    else:
        wait_for_earlier()
    if followers is not None:
        follow(followers, FOLLOWERS, CODES)
