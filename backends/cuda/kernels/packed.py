"""Expands slabs of a packed format to signed bytes and a scale for each half."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _integer(block: tensor, entries: tensor, FIRST: constexpr, PIECES: constexpr, WIDE: constexpr) -> tensor:
    value = tl.zeros(block.shape, tl.int32)
    for piece in tl.static_range(PIECES):
        entry = tl.load(entries + (FIRST + piece))
        held = tl.load(block + (entry & 255)).to(tl.int32)
        if WIDE:
            held |= tl.load(block + (entry & 255) + 1).to(tl.int32) << 8
        bits = held >> (entry >> 8 & 7) & ((1 << (entry >> 11 & 31)) - 1)
        value += (bits << (entry >> 16 & 15)) + (entry >> 20 << 8)
    return value


@triton.jit
def _quad(block: tensor, entries: tensor, codes: tensor, Q: constexpr, P: constexpr) -> tensor:
    if P.run == 1:
        quad = tl.zeros(block.shape, tl.int32)
        for byte in tl.static_range(4):
            index = _integer(block, entries, (4 * Q + byte) * P.index_pieces, P.index_pieces, P.wide_indices)
            quad |= tl.load(codes + index).to(tl.int32) << (8 * byte)
    else:
        QUADS: constexpr = P.run // 4
        index = _integer(block, entries, Q // QUADS * P.index_pieces, P.index_pieces, P.wide_indices)
        quad = tl.load(codes.to(tl.pointer_type(tl.int32)) + index * QUADS + Q % QUADS)
    if P.sign_bits > 0:
        signs = _integer(block, entries, 32 // P.run * P.index_pieces + Q // 2, 1, P.sign_bits == 7)
        if P.sign_bits == 7:
            parity = signs ^ signs >> 4
            parity ^= parity >> 2
            signs |= ((parity ^ parity >> 1) & 1) << 7
        # One bit to a byte. No code with a sign is zero, so negating one carries into no other.
        ones = (signs >> (4 * (Q % 2)) & 15) * 0x00204081 & 0x01010101
        quad = (quad ^ ones * 255) + ones
    return quad


@triton.jit
def expand_slabs(blocks: tensor, tables: tensor, block: tensor, slab: tensor, P: constexpr) -> tl.tuple:
    """`slab` counts within a block. Gives the bits of two scales, then eight quads."""
    at = blocks + block * P.block_bytes
    entries = tables.to(tl.pointer_type(tl.int32)) + slab * P.entries
    GROUPS: constexpr = 32 // P.run * P.index_pieces + 4 * (P.sign_bits > 0)
    bits = _integer(at, entries, GROUPS + 2 * P.group_factors, P.scale_pieces, True)
    scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    expanded = ()
    for half in tl.static_range(2):
        if P.group_factors:
            factors = (tables + P.at_factors).to(tl.pointer_type(tl.float32))
            own = scale * tl.load(factors + _integer(at, entries, GROUPS + half, 1, True))
        else:
            own = scale
        expanded = expanded + (own.to(tl.int32, bitcast=True),)
    for q in tl.static_range(8):
        expanded = expanded + (_quad(at, entries, tables + P.at_codes, q, P),)
    return expanded
