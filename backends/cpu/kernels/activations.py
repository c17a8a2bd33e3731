"""Rounds activations to integers, with one scale per slab of 32, for multiplying by quantized weights.

A slab is its codes, then four facts: the scale and the sum of the codes, as f32; and as i32, what a dot product with
weights whose zero point is `ZERO` must start from, for all the codes and for the first 16.
Tokens lie in tiles; within a tile, slab by slab. So a matmul reads a tile from start to end.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..bit_fields import SLAB
from ..dsl import (
    Bytes,
    Int,
    Kernel,
    Pointer,
    Size,
    Value,
    Work,
    f32,
    fold,
    i8,
    i16,
    i32,
    loop,
    maximum,
    round_to_int,
    select,
    total,
)
from .expressions import Formula, Row, Source
from .rows import Extent

TILE_TOKENS = 64
SCALE, SUM, START, FIRST_HALF_START = range(FACTS := 4)
ZERO = 128


def code_bytes(bits: int) -> int:
    return SLAB * bits // 8


def slab_bytes(bits: int) -> int:
    return code_bytes(bits) + 4 * FACTS


def quantized_bytes(tokens: int, width: int, bits: int) -> int:
    tile = min(tokens, TILE_TOKENS)
    return -(-tokens // tile) * tile * width // SLAB * slab_bytes(bits)


class Activations(NamedTuple):
    """Quantized, or plain f32 rows."""

    data: Bytes
    stride: Int
    """In bytes: from a token's slab to its next, or from one f32 row to the next."""
    tokens: Size
    width: Int

    def offset(self, token: Value, bits: int) -> Value:
        if bits == 32:
            return token * self.stride
        return token // TILE_TOKENS * (self.width // SLAB * self.stride) + token % TILE_TOKENS * slab_bytes(bits)


@Kernel
def quantize(
    work: Work, extent: Extent, out: Activations, operands: Iterator[Source], *, bits: int, prologue: Formula
) -> None:
    """A unit is one token."""
    sources = prologue.sources(operands)
    for token in work.units():
        row, slabs = Row(prologue, sources, extent.indices(token, prologue.axes)), out.data + out.offset(token, bits)
        for slab in loop(out.width // SLAB):
            _store_slab(row.at(slab * SLAB, SLAB), slabs + slab * out.stride, bits)


def largest_size(values: Value) -> Value:
    """Compared as integers, so that a NaN wins and reaches the scale."""
    return fold(values.view(i32) & 0x7FFFFFFF, maximum).view(f32)


def _store_slab(values: Value, slab: Pointer, bits: int) -> None:
    top = 2 ** (bits - 1) - 1
    size = largest_size(values)
    codes = round_to_int(values * select(size > 1e-30, top / size, 0.0))
    if bits == 8:
        slab.view(i8).store(codes.to(i8))
    else:
        # A quad's even columns come first, as widening its bytes in place gives them.
        slab.view(i16).store(codes.to(i16).shuffle(quad + i for quad in range(0, SLAB, 4) for i in (0, 2, 1, 3)))
    first, last = map(total, codes.parts(SLAB // 2))
    for index, value in enumerate((size * (1 / top), (first + last).to(f32), (first + last) * -ZERO, first * -ZERO)):
        (slab + code_bytes(bits)).view(value.element)[index] = value
