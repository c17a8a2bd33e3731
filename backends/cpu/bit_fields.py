"""How a row's slab of codes, 8 quads of `bits` bits to a byte, fills exactly `bits` words of 32 bits.

The packing is chosen so that a quad takes few instructions to get back. It serves kernels and NumPy arrays alike.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, TypeAlias

from ...formats.quants import Piece

Words: TypeAlias = Any
"""u32, as a kernel's value or an array."""

Bits: TypeAlias = Sequence[int]
"""For each bit of an item, lowest first, the number of a bit in the file's block; or `~` that, if it is inverted."""

SLAB = 32
"""The columns that share one activation scale."""
QUADS = SLAB // 4


class Part(NamedTuple):
    """Some bits of each code of a quad, from `lowest` up. They lie at `shift` in each byte of a word."""

    word: int
    shift: int
    lowest: int
    bits: int

    @property
    def mask(self) -> int:
        """Of these bits in the codes."""
        return ((1 << self.bits) - 1 << self.lowest) * 0x01010101


def parts_of(bits: int, quad: int) -> list[Part]:
    if bits == 6:  # three quads lie whole, and the fourth fills their top bits
        first, place = quad // 4 * 3, quad % 4
        return [Part(first + place, 0, 0, 6)] if place < 3 else [Part(first + n, 6, 2 * n, 2) for n in range(3)]
    planes = [plane for plane in (8, 4, 2, 1) if bits & plane]
    lowest = [sum(planes[:n]) for n in range(len(planes))]
    return [Part(low + quad * n // 8, quad * n % 8, low, n) for n, low in zip(planes, lowest, strict=True)]


def unpack_quad(bits: int, word: Callable[[int], Words], quad: int, up: int = 0) -> Words:
    """Each code is shifted `up` by so many bits, at no cost."""
    return reduce(or_, (shifted(word(p.word), p.lowest + up - p.shift) & p.mask << up for p in parts_of(bits, quad)))


def bits_of(pieces: Sequence[Piece]) -> list[int]:
    return [8 * piece.byte + piece.shift + bit for piece in pieces for bit in range(piece.bits)]


def shifted(word: Words, up: int) -> Words:
    return word << up if up >= 0 else word >> -up
