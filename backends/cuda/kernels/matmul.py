"""Matmuls of many tokens, on tensor cores: their activations, their programs and their epilogues."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import arrives_last, begin_launch, largest_magnitude, reciprocal, store_product
from .products import products_of, scales_at
from .slabs import tile_rows, weight_tile


@triton.jit
def _activations(
    x: tl.tuple, statistics: tl.tuple, row: tensor, present: tensor, column: tensor, X: constexpr, COLUMNS: constexpr
) -> tensor:
    values = X.values(statistics, x, row, present, column, column < COLUMNS, 0)
    return tl.where(present & (column < COLUMNS), values, 0.0)


@triton.jit
def prepare(
    x: tl.tuple, inner: tensor, count: tensor, prepared: tensor, scales: tensor,
    X: constexpr, COLUMNS: constexpr, STRIDE: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """Each row of the prologue `X`, as values of at most 1 and a scale. So f16 has the range of f32."""
    begin_launch()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    present = row < tl.load(count) * inner
    statistics = X.statistics(x, row, present)
    largest = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, COLUMNS, WIDTH):
        values = _activations(x, statistics, row, present, start + tl.arange(0, WIDTH)[None, :], X, COLUMNS)
        largest = tl.maximum(largest, largest_magnitude(values, 1)[:, None])
    inverse = reciprocal(largest)
    for start in range(0, STRIDE, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        values = _activations(x, statistics, row, present, column, X, COLUMNS) * inverse
        at = prepared + row.to(tl.int64) * STRIDE + column
        tl.store(at, values.to(prepared.dtype.element_ty), present & (column < STRIDE))
    tl.store(scales + row, largest, present)


@triton.jit
def quantize(
    x: tl.tuple, inner: tensor, count: tensor, prepared: tensor, scales: tensor,
    X: constexpr, COLUMNS: constexpr, STRIDE: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """Each row of the prologue `X` as signed bytes. A slab has a scale, and a sum for each half."""
    begin_launch()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    present = row < tl.load(count) * inner
    statistics = X.statistics(x, row, present)
    for start in range(0, STRIDE, WIDTH):
        column, slab = start + tl.arange(0, WIDTH)[None, :], start // 32 + tl.arange(0, WIDTH // 32)[None, :]
        values = tl.reshape(_activations(x, statistics, row, present, column, X, COLUMNS), (ROWS, WIDTH // 32, 32))
        scale = largest_magnitude(values, 2) * (1.0 / 127.0)
        # Adding 1.5 · 2²³ rounds to an integer in the mantissa's lowest bits.
        codes = (values * reciprocal(scale)[:, :, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        at = prepared + row.to(tl.int64) * STRIDE + column
        tl.store(at, tl.reshape(codes, (ROWS, WIDTH)), present & (column < STRIDE))
        low, high = tl.split(tl.sum(tl.reshape(codes.to(tl.int32), (ROWS, WIDTH // 32, 2, 16)), 3))
        at, inside = scales_at(scales, row, slab, STRIDE), present & (slab < STRIDE // 32)
        tl.store(at, scale, inside)
        tl.store(at + 16, scale * low.to(tl.float32), inside)
        tl.store(at + 32, scale * high.to(tl.float32), inside)


@triton.jit
def _tile(
    x: tensor, scales: tensor, w: tensor, up: tensor, others: tl.tuple, y: tensor, tile: tensor, at: tl.tuple,
    shared: tl.tuple, L: constexpr, UP: constexpr, E: constexpr, T: constexpr,
) -> None:  # fmt: skip
    """With several parts, each takes a share of the columns, and the last to arrive adds them up in a fixed order."""
    source, target, expert, live = at
    start = tile * T.rows
    first, row = expert.to(tl.int64) * L.rows + start, tile_rows(start, L, T.rows)
    totals = products_of(x, scales, source[:, None], w, up, first, row, L, UP, T)
    result, live = start + tl.arange(0, T.rows)[None, :], live[:, None]
    if T.parts > 1:
        sums, counters = shared
        SIZE: constexpr = T.tokens * T.rows
        own = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        sums += own * (T.parts * len(totals) * SIZE) + tl.arange(0, T.tokens)[:, None] * T.rows
        sums += tl.arange(0, T.rows)[None, :]
        for side in tl.static_range(len(totals)):
            tl.store(sums + (side * T.parts + tl.program_id(2)) * SIZE, totals[side], live)
        if arrives_last(counters + own, T.parts):
            wholes = ()
            for side in tl.static_range(len(totals)):
                whole = tl.full((T.tokens, T.rows), 0.0, tl.float32)
                for part in range(T.parts):
                    whole += tl.load(sums + (side * T.parts + part) * SIZE, live, 0.0, cache_modifier=".cg")
                wholes = wholes + (whole,)
            store_product(wholes, others, y, target[:, None], live, result, result < L.rows, expert, E, L.rows)
    else:
        store_product(totals, others, y, target[:, None], live, result, result < L.rows, expert, E, L.rows)


@triton.jit
def matmul(
    x: tensor, scales: tensor, inner: tensor, count: tensor, up: tensor, shared: tl.tuple,
    w0: tensor, e0: tl.tuple, y0: tensor, w1: tensor, e1: tl.tuple, y1: tensor, w2: tensor, e2: tl.tuple, y2: tensor,
    L0: constexpr, L1: constexpr, L2: constexpr, UP: constexpr, E0: constexpr, E1: constexpr, E2: constexpr,
    T: constexpr,
) -> None:  # fmt: skip
    """Up to three matrices, side by side."""
    begin_launch()
    tile, tokens = tl.program_id(1), tl.load(count) * inner
    if tl.program_id(0) * T.tokens < tokens:
        token = tl.program_id(0) * T.tokens + tl.arange(0, T.tokens)
        at = (tl.minimum(token, tokens - 1), token, tile * 0, token < tokens)
        END0: constexpr = (L0.rows + T.rows - 1) // T.rows
        if tile < END0:
            _tile(x, scales, w0, up, e0, y0, tile, at, shared, L0, UP, E0, T)
        if w1 is not None:
            END1: constexpr = END0 + (L1.rows + T.rows - 1) // T.rows
            if (tile >= END0) & (tile < END1):
                _tile(x, scales, w1, None, e1, y1, tile - END0, at, shared, L1, None, E1, T)
            if w2 is not None:
                if tile >= END1:
                    _tile(x, scales, w2, None, e2, y2, tile - END1, at, shared, L2, None, E2, T)


@triton.jit
def _experts(chosen: tensor, choice: tensor, choices: tensor, USED: constexpr) -> tensor:
    """Without `chosen`, every token has every matrix: they are its heads."""
    if chosen is not None:
        experts = tl.load(chosen + choice, choice < choices, 1 << 30)
    else:
        experts = tl.where(choice < choices, choice % USED, 1 << 30)
    return experts


@triton.jit
def sort_choices(
    chosen: tensor, count: tensor, order: tensor, spans: tensor, USED: constexpr, CHOICES: constexpr, WIDTH: constexpr
) -> None:
    """One program for each expert lists its choices, after those of the experts before it."""
    begin_launch()
    expert, choices = tl.program_id(0), tl.load(count) * USED
    begin = expert * 0
    for start in range(0, CHOICES, WIDTH):
        choice = start + tl.arange(0, WIDTH)
        begin += tl.sum((_experts(chosen, choice, choices, USED) < expert).to(tl.int32), 0)
    end = begin
    for start in range(0, CHOICES, WIDTH):
        choice = start + tl.arange(0, WIDTH)
        own = (_experts(chosen, choice, choices, USED) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, choice, own == 1)
        end += tl.sum(own, 0)
    tl.store(spans + 2 * expert, begin)
    tl.store(spans + 2 * expert + 1, end)


@triton.jit
def grouped_matmul(
    x: tensor, scales: tensor, order: tensor, spans: tensor, up: tensor, w0: tensor, e0: tl.tuple, y0: tensor,
    L0: constexpr, UP: constexpr, E0: constexpr, T: constexpr, SHARING: constexpr, EXPERTS: constexpr,
    PADDED: constexpr,
) -> None:  # fmt: skip
    """The grid is the worst case. Each program finds which expert's tile it has, and a spare one finds none."""
    begin_launch()
    each = tl.arange(0, PADDED)
    begins = tl.load(spans + 2 * each, each < EXPERTS, 0)
    tiles = (tl.load(spans + 2 * each + 1, each < EXPERTS, 0) - begins + T.tokens - 1) // T.tokens
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < EXPERTS:
        begin = tl.load(spans + 2 * expert) + (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)) * T.tokens
        place, end = begin + tl.arange(0, T.tokens), tl.load(spans + 2 * expert + 1)
        choice = tl.load(order + tl.minimum(place, end - 1))
        at = (choice // SHARING, choice, expert, place < end)
        _tile(x, scales, w0, up, e0, y0, tl.program_id(1), at, None, L0, UP, E0, T)


@triton.jit
def unpack_rows(
    w: tensor, indices: tensor, first: tensor, count: tensor, y: tensor,
    L: constexpr, STRIDE: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """Rows as floats: those that `indices` names, or else those from `first` on. Padding becomes zeros."""
    begin_launch()
    target = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live = target < tl.load(count)
    if indices is not None:
        row = tl.load(indices + target, live, 0)
    else:
        row = tl.where(live, first + target, 0)
    start = tl.program_id(1) * WIDTH
    column = start + tl.arange(0, WIDTH)[None, :]
    tile = tl.where(column < L.columns, weight_tile(w, start * 0, row.to(tl.int64), start, L, WIDTH), 0)
    tl.store(y + target.to(tl.int64) * STRIDE + column, tile.to(y.dtype.element_ty), live & (column < STRIDE))


@triton.jit
def finish_library_product(
    products: tensor, up: tensor, scales: tensor, inner: tensor, count: tensor, others: tl.tuple, y: tensor,
    first: tensor, columns: tensor, STRIDE: constexpr, E: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """Takes `columns` results of cuBLAS, from column `first` of y on. Without a gate, `up` is `products` again."""
    begin_launch()
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    present, inside, at = token < tl.load(count) * inner, column < columns, token * columns + column
    scale = tl.load(scales + token, present, 0.0)
    value = tl.load(products + at, present & inside, 0.0).to(tl.float32) * scale
    up_value = tl.load(up + at, present & inside, 0.0).to(tl.float32) * scale
    store_product((value, up_value), others, y, token, present, first + column, inside, 0, E, STRIDE)
