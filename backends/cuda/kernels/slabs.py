"""Reads weights in the card's layout. One thread holds one slab, so nothing here crosses threads.

`first` is a row of the whole tensor, in 64 bits. `row` is [rows, 1] and counts from there. `slab` is [1, slabs].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .packed import expand_slabs
from .primitives import pick_bytes


@triton.jit
def split4(words: tensor) -> tl.tuple:
    """[a, b, 4] as four of [a, b]."""
    even, odd = tl.split(tl.reshape(words, (words.shape[0], words.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _join4(first: tensor, second: tensor, third: tensor, fourth: tensor) -> tensor:
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _plane(w: tensor, AT: constexpr, TYPE: constexpr) -> tensor:
    return (w + tl.full((), AT, tl.int64)).to(tl.pointer_type(TYPE))


@triton.jit
def _along_slabs(start: tensor, index: tensor) -> tensor:
    """Triton lays threads along the most contiguous axis, and its versions settle a tie differently.

    So slabs are said to come in pairs, but unaligned, which keeps it from loading two in one thread.
    """
    PAIR: constexpr = min(index.shape[1], 2)
    return tl.load(tl.max_contiguous(tl.multiple_of(start + index, [1, 1]), [1, PAIR]))


@triton.jit
def _words(w: tensor, first: tensor, index: tensor, AT: constexpr, BITS: constexpr) -> tl.tuple:
    if BITS == 1:
        words = (_small(w, first, index, AT, 4),)
    elif BITS == 2:
        both = _small(w, first, index, AT, 8)
        words = (both.to(tl.int32), (both >> 32).to(tl.int32))
    else:
        PAIR: constexpr = min(index.shape[1], 2)
        offsets = (index * BITS)[:, :, None] + tl.arange(0, 4)[None, None, :]
        four = _plane(w, AT, tl.int32) + first * BITS + tl.max_contiguous(offsets, [1, PAIR, 4])
        words = split4(tl.load(four))
        if BITS == 8:
            words = words + split4(tl.load(four + 4))
    return words


@triton.jit
def _small(w: tensor, first: tensor, index: tensor, AT: constexpr, BYTES: constexpr) -> tensor:
    if BYTES == 1:
        value = _along_slabs(_plane(w, AT, tl.uint8) + first, index)
    elif BYTES == 2:
        value = _along_slabs(_plane(w, AT, tl.uint16) + first, index)
    elif BYTES == 4:
        value = _along_slabs(_plane(w, AT, tl.int32) + first, index)
    else:
        value = _along_slabs(_plane(w, AT, tl.int64) + first, index)
    return value


@triton.jit
def load_slabs(w: tensor, first: tensor, row: tensor, slab: tensor, L: constexpr, SPAN: constexpr) -> tl.tuple:
    """The factors, the groups' integers, and each plane's words. Slabs beyond the row repeat its last one."""
    SLABS: constexpr = L.columns // 32
    BLOCKS: constexpr = SLABS // L.block_slabs
    if SLABS % SPAN != 0:
        slab = tl.minimum(slab, SLABS - 1)
    if L.packing is not None:
        P: constexpr = L.packing
        blocks, tables = w + first * (BLOCKS * P.block_bytes), _plane(w, L.at_tables, tl.uint8)
        loaded = expand_slabs(blocks, tables, row * BLOCKS + slab // L.block_slabs, slab % L.block_slabs, P)
    else:
        loaded = _load_planes(w, first, row, slab, L)
    return loaded


@triton.jit
def _load_planes(w: tensor, first: tensor, row: tensor, slab: tensor, L: constexpr) -> tl.tuple:
    SLABS: constexpr = L.columns // 32
    BLOCKS: constexpr = SLABS // L.block_slabs
    index, block = row * SLABS + slab, row * BLOCKS + slab // L.block_slabs
    if L.factor_bytes > 0:
        factors = _small(w, first * BLOCKS, block, L.at_factors, L.factor_bytes)
    else:
        factors = block * 0
    groups = factors.to(tl.int32)
    if L.group_bytes > 0:
        groups = _small(w, first * SLABS, index, L.at_groups, L.group_bytes).to(tl.int32)
    if L.factor_bytes == 8:
        groups |= (factors >> 32).to(tl.int32) >> (slab % 8 * 4) << 8
    loaded = (factors.to(tl.int32), groups)
    if L.bits & 8:
        loaded = loaded + _words(w, first * SLABS, index, L.at8, 8)
    if L.bits & 4:
        loaded = loaded + _words(w, first * SLABS, index, L.at4, 4)
    if L.bits & 2:
        loaded = loaded + _words(w, first * SLABS, index, L.at2, 2)
    if L.bits & 1:
        loaded = loaded + _words(w, first * SLABS, index, L.at1, 1)
    return loaded


@triton.jit
def _plane_bits(loaded: tl.tuple, Q: constexpr, BITS: constexpr, LOWEST: constexpr) -> tensor:
    SHIFT: constexpr = Q // BITS * BITS - LOWEST
    word = loaded[2 + LOWEST + Q % BITS]
    if SHIFT >= 0:
        word = word >> SHIFT
    else:
        word = word << -SHIFT
    return word & ((((1 << BITS) - 1) << LOWEST) * 0x01010101)


@triton.jit
def quad(loaded: tl.tuple, Q: constexpr, L: constexpr) -> tensor:
    """Four consecutive codes, one to a byte."""
    if L.bits == 8:
        codes = loaded[2 + Q]
    elif L.book:
        # A permutation reads four nibbles, so a word's two quads share the work on it.
        word, none = loaded[2 + Q // 2], loaded[0] & 0
        SHIFT: constexpr = 16 * (Q % 2)
        within, half = (word & 0x77777777) >> SHIFT, (word >> 1 & 0x44444444 | 0x32103210) >> SHIFT
        low, high = (
            pick_bytes(none + L.book0, none + L.book1, within),
            pick_bytes(none + L.book2, none + L.book3, within),
        )
        codes = pick_bytes(low, high, half)
    else:
        codes = loaded[0] & 0
        if L.bits & 4:
            codes |= _plane_bits(loaded, Q, 4, 0)
        if L.bits & 2:
            codes |= _plane_bits(loaded, Q, 2, L.bits & 4)
        if L.bits & 1:
            codes |= _plane_bits(loaded, Q, 1, L.bits & 6)
        if L.step == 2:
            codes <<= 1
    return codes


@triton.jit
def _f16(bits: tensor) -> tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e4m3(codes: tensor) -> tensor:
    """From int8, on any card: shifted, its bits are an f16 that is 256 times too small. Only a NaN carries on."""
    bits = codes.to(tl.int32) << 7
    return _f16(bits ^ (bits + 0x80 & 0x4000)) * 256.0


@triton.jit
def scale_and_minimum(loaded: tl.tuple, HALF: constexpr, L: constexpr) -> tl.tuple:
    """Of one half of a slab: weight = scale · (code - zero) - minimum."""
    factors, groups = loaded[0], loaded[1]
    if L.scale_encoding == "f16":
        scale = _f16(factors)
    elif L.scale_encoding == "f32":
        scale = loaded[HALF].to(tl.float32, bitcast=True)
    elif L.scale_encoding == "half_e4m3":
        byte = groups >> (8 * HALF) & 255
        scale = _f16(tl.where(byte == 0x7F, 0, (byte & 0x7F) << 7)) * 128.0
    else:
        scale = tl.where(factors < 2, 0x00200000 << (factors & 1), (factors - 1) << 23).to(tl.float32, bitcast=True)
    minimum = _f16(factors >> 16) * L.minimum_sign
    if L.group_bytes > 0 and L.factor_bytes > 0:
        MASK: constexpr = (1 << L.group_bits) - 1
        if L.halves:
            groups = groups >> (HALF * L.group_bits * (1 + L.group_minimums))
        scale *= ((groups & MASK) - L.group_zero).to(tl.float32)
        if L.group_minimums:
            minimum *= (groups >> L.group_bits & MASK).to(tl.float32)
    return scale, minimum


@triton.jit
def _quad_values(loaded: tl.tuple, Q: constexpr, scale: tensor, minimum: tensor, L: constexpr) -> tensor:
    codes = quad(loaded, Q, L)
    if L.signed:
        codes ^= -0x7F7F7F80
    # A byte becomes a float by landing in the mantissa of 2²³, which is cheaper than a conversion.
    exponent = tl.full(codes.shape, 0x4B000000, tl.int32)
    values = ()
    for byte in tl.static_range(4):
        value = pick_bytes(codes, exponent, tl.full(codes.shape, 0x7440 + byte, tl.int32)).to(tl.float32, bitcast=True)
        value = (value - (8388608.0 + L.zero + 128 * L.signed)) * scale
        if L.minimum_sign != 0:
            value -= minimum
        values = values + (value,)
    return _join4(values[0], values[1], values[2], values[3])


@triton.jit
def _half_values(loaded: tl.tuple, HALF: constexpr, L: constexpr) -> tensor:
    scale, minimum = scale_and_minimum(loaded, HALF, L)
    return _join4(
        _quad_values(loaded, 4 * HALF, scale, minimum, L),
        _quad_values(loaded, 4 * HALF + 1, scale, minimum, L),
        _quad_values(loaded, 4 * HALF + 2, scale, minimum, L),
        _quad_values(loaded, 4 * HALF + 3, scale, minimum, L),
    )


@triton.jit
def load_columns(w: tensor, first: tensor, row: tensor, start: tensor, L: constexpr, WIDTH: constexpr) -> tl.tuple:
    SPAN: constexpr = WIDTH // 32
    return load_slabs(w, first, row, start // 32 + tl.arange(0, SPAN)[None, :], L, SPAN)


@triton.jit
def slab_values(loaded: tl.tuple, L: constexpr) -> tensor:
    """[rows, columns] as floats."""
    ROWS: constexpr = loaded[2].shape[0]
    SPAN: constexpr = loaded[2].shape[1]
    values = tl.join(_half_values(loaded, 0, L), _half_values(loaded, 1, L))
    values = tl.permute(tl.reshape(values, (ROWS, SPAN, 4, 4, 2)), (0, 1, 4, 3, 2))
    return tl.reshape(values, (ROWS, SPAN * 32))


@triton.jit
def _quad_codes(loaded: tl.tuple, Q: constexpr, L: constexpr) -> tensor:
    codes = quad(loaded, Q, L)
    if L.zero != 0:  # with its top bit set, no byte borrows from the next
        codes = (codes | -0x7F7F7F80) - L.zero * 0x01010101 ^ -0x7F7F7F80
    return _join4(codes.to(tl.int8), (codes >> 8).to(tl.int8), (codes >> 16).to(tl.int8), (codes >> 24).to(tl.int8))


@triton.jit
def slab_codes(loaded: tl.tuple, L: constexpr) -> tensor:
    """[rows, 32] as signed bytes less their zero, from one slab of each row."""
    ROWS: constexpr = loaded[2].shape[0]
    halves = ()
    for half in tl.static_range(2):
        quads = ()
        for q in tl.static_range(4):
            quads = quads + (_quad_codes(loaded, 4 * half + q, L),)
        halves = halves + (_join4(quads[0], quads[1], quads[2], quads[3]),)
    codes = tl.permute(tl.reshape(tl.join(halves[0], halves[1]), (ROWS, 4, 4, 2)), (0, 3, 2, 1))
    return tl.reshape(codes, (ROWS, 32))


@triton.jit
def weight_tile(w: tensor, first: tensor, row: tensor, start: tensor, L: constexpr, WIDTH: constexpr) -> tensor:
    """[rows, WIDTH] as floats, from column `start`. Columns beyond the row hold zeros or other weights."""
    if L.bits == 0:
        column = start + tl.arange(0, WIDTH)[None, :]
        at = w + first * L.stride + (row * L.stride + column)
        if L.columns % WIDTH == 0:
            tile = tl.load(at)
        else:
            tile = tl.load(at, column < L.columns, 0.0)
        if w.dtype.element_ty == tl.bfloat16:
            tile = tile.to(tl.float32)
        if w.dtype.element_ty == tl.int8:
            tile = _e4m3(tile)
    else:
        tile = slab_values(load_columns(w, first, row, start, L, WIDTH), L)
    return tile


@triton.jit
def tile_rows(start: tensor, L: constexpr, ROWS: constexpr) -> tensor:
    """Counted from `start`. Rows beyond the matrix repeat its last one."""
    row = tl.arange(0, ROWS)[:, None]
    if L.rows % ROWS != 0:
        row = tl.minimum(row, L.rows - 1 - start)
    return row
