"""Where in a band each bit of a GGUF block goes. Repacking makes these moves, and restoring undoes them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ...formats.quants import Integers, Piece, TernaryCodes
from .bit_fields import QUADS, SLAB, Bits, bits_of, parts_of
from .layout import Layout


class Move(NamedTuple):
    source: int
    """The offset of a word in the block."""
    up: int
    mask: int
    """After the shift."""


class Field(NamedTuple):
    """It has an item for each row of the band."""

    offset: int
    item_bytes: int
    moves: list[Move]
    flip: int


def word_runs(layout: Layout) -> list[range]:
    """The offsets of a block's words, in runs that fill a vector. One more word overlaps them, if bytes are left."""
    size = layout.dtype.block_bytes
    odd, last = size % 4, size - 4
    first = odd if layout.packed or any(factor.byte == 0 for factor, _ in layout.factors) else 0
    words = range(first, last + 1, 4)
    runs = [words[start : start + layout.lanes] for start in range(0, len(words), layout.lanes)]
    return [*runs, range(1) if first else range(last, last + 1)] if odd else runs


@cache
def fields_of(layout: Layout) -> list[Field]:
    word_of = {word + byte: word for run in reversed(word_runs(layout)) for word in run for byte in range(4)}
    fields, offset = [], 0
    for bits in (_packed_items if layout.packed else _plain_items)(layout):
        masks, flip, size = defaultdict[tuple[int, int], int](int), 0, -(-len(bits) // 8)
        for place, bit in enumerate(bits):
            source, flip = max(bit, ~bit), flip | (bit < 0) << place
            word = word_of[source // 8]
            masks[word, place - (source - 8 * word)] |= 1 << place
        fields.append(Field(offset, size, [Move(*key, mask) for key, mask in masks.items()], flip))
        offset += size * layout.band_rows
    assert offset == layout.block_bytes
    return fields


def _plain_items(layout: Layout) -> Iterator[Bits]:
    form = layout.format
    for factor, _ in layout.factors:
        yield bits_of([Piece(factor.byte, 0, 8 * factor.size)])
    for slab in range(layout.slabs):
        for group in range(slab * layout.slab_groups, (slab + 1) * layout.slab_groups):
            integers = [_as_byte(each, group) for each in (form.group_scales, form.group_minimums) if each]
            if layout.nibble_groups:
                yield [*integers[0], *integers[1]]
            else:
                yield from integers
        words = [[0] * 32 for _ in range(form.codes.bits)]
        for quad in range(QUADS):
            for column in range(4):
                code = _flipped(form.codes, slab * SLAB + 4 * quad + column, form.codes.flip)
                for word, shift, lowest, bits in parts_of(form.codes.bits, quad):
                    words[word][8 * column + shift : 8 * column + shift + bits] = code[lowest : lowest + bits]
        yield from words


def _as_byte(integers: Integers, index: int) -> Bits:
    """To subtract half of the range, invert the top bit and extend it as a sign."""
    assert integers.zero in (0, 1 << integers.bits - 1)
    bits = _flipped(integers, index, integers.flip ^ integers.zero)
    return [*bits, *bits[-1:] * (8 - len(bits))] if integers.zero else bits


def _flipped(integers: Integers, index: int, flip: int) -> list[int]:
    return [~bit if flip >> place & 1 else bit for place, bit in enumerate(bits_of(integers.pieces[index]))]


def _packed_items(layout: Layout) -> Iterator[Bits]:
    assert layout.packed
    yield bits_of(layout.packed.scale)
    if grid := layout.grid:
        for slab in range(layout.slabs):
            yield from grid.items(slab)
    if isinstance(layout.packed.codes, TernaryCodes):
        yield from (bits_of([Piece(4 * word, 0, 32)]) for word in range(layout.ternary_words))
