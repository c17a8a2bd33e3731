"""The inner loops of a matmul, one for each method. Each gives a tile of sums, or two for a gate."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .primitives import product, round_to_tf32
from .slabs import load_columns, load_slabs, scale_and_minimum, slab_codes, slab_values, weight_tile


@triton.jit
def scales_at(scales: tensor, token: tensor, slab: tensor, STRIDE: constexpr) -> tensor:
    """Of int8 activations: the scales of 16 tokens are neighbours, and their two sums follow."""
    return scales + (token // 16 * (STRIDE // 32) + slab) * 48 + token % 16


@triton.jit
def _slab_product(codes: tensor, x_scale: tensor, loaded: tl.tuple, total: tensor, L: constexpr) -> tensor:
    weights = slab_codes(loaded, L)
    for half in tl.static_range(1 + L.halves):
        # Triton's shortest int8 product is a slab.
        own = tl.where(tl.arange(0, 32)[None, :] // 16 == half, weights, 0) if L.halves else weights
        # A sum that starts from the bits of 1.5 · 2²³ needs no conversion, which is slow.
        sums = tl.dot(codes, tl.trans(own), tl.full(total.shape, 0x4B400000, tl.int32), out_dtype=tl.int32)
        scale = tl.trans(scale_and_minimum(loaded, half, L)[0])
        total += (sums.to(tl.float32, bitcast=True) * scale - 12582912.0 * scale) * x_scale
    return total


@triton.jit
def _less_minimums(
    total: tensor, scales: tensor, source: tensor, w: tensor, first: tensor, row: tensor, begin: tensor,
    SHARE: constexpr, L: constexpr, T: constexpr,
) -> tensor:  # fmt: skip
    """They meet the activations' sums in a product of their own, which is a 32nd as long."""
    if L.minimum_sign != 0:
        for step in range(0, SHARE // 32, 16):
            slab = step + tl.arange(0, 16)[None, :]
            inside, slab = slab < SHARE // 32, tl.minimum(begin // 32 + slab, L.columns // 32 - 1)
            loaded, at = load_slabs(w, first, row, slab, L, 16), scales_at(scales, source, slab, T.stride)
            for half in tl.static_range(1 + L.halves):
                sums = tl.load(at + 16 + 16 * half, inside, 0.0)
                if not L.halves:
                    sums += tl.load(at + 32, inside, 0.0)
                minimums = tl.trans(round_to_tf32(scale_and_minimum(loaded, half, L)[1]))
                total = tl.dot(round_to_tf32(-sums), minimums, total, input_precision="tf32")
    return total


@triton.jit
def products_of(
    x: tensor, scales: tensor, source: tensor, w: tensor, up: tensor, first: tensor, row: tensor,
    L: constexpr, UP: constexpr, T: constexpr,
) -> tl.tuple:  # fmt: skip
    """Over this program's share of the columns."""
    SHARE: constexpr = (L.columns + T.depth - 1) // T.depth // T.parts * T.depth
    begin = tl.program_id(2) * SHARE if T.parts > 1 else 0
    total = tl.full((T.tokens, T.rows), 0.0, tl.float32)
    up_total = tl.full((T.tokens, T.rows), 0.0, tl.float32)
    x += source.to(tl.int64) * T.stride + tl.arange(0, T.depth)[None, :]
    if T.method == "pipelined":
        loaded = load_columns(w, first, row, begin, L, T.depth)
        if up is not None:
            up_loaded = load_columns(up, first, row, begin, UP, T.depth)
    for step in range(0, SHARE, T.depth):
        column = begin + step
        values = tl.load(x + column)
        if T.method == "int8":
            x_scale = tl.load(scales_at(scales, source, column // 32, T.stride))
            total = _slab_product(values, x_scale, load_columns(w, first, row, column, L, 32), total, L)
            if up is not None:
                up_total = _slab_product(values, x_scale, load_columns(up, first, row, column, UP, 32), up_total, UP)
        elif T.method == "pipelined":
            following = begin + tl.minimum(step + T.depth, SHARE - T.depth)
            weights = slab_values(loaded, L)
            loaded = load_columns(w, first, row, following, L, T.depth)
            total = product(values, tl.trans(weights), total, T)
            if up is not None:
                weights = slab_values(up_loaded, UP)
                up_loaded = load_columns(up, first, row, following, UP, T.depth)
                up_total = product(values, tl.trans(weights), up_total, T)
        else:
            total = product(values, tl.trans(weight_tile(w, first, row, column, L, T.depth)), total, T)
            if up is not None:
                up_total = product(values, tl.trans(weight_tile(up, first, row, column, UP, T.depth)), up_total, T)
    if T.method == "int8":
        total = _less_minimums(total, scales, source, w, first, row, begin, SHARE, L, T)
        if up is not None:
            up_total = _less_minimums(up_total, scales, source, up, first, row, begin, SHARE, UP, T)
    else:
        scale = tl.load(scales + source)
        total, up_total = total * scale, up_total * scale
    if up is not None:
        totals = (total, up_total)
    else:
        totals = (total,)
    return totals
