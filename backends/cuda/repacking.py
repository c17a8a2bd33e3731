"""Where each bit of the card's layout lies in a block of the file, or in a band of the cpu back end."""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.quants import BLOCK_FORMATS, BlockFormat, Integers
from ...graph.dtypes import DType
from ...graph.types import TensorType
from ..cpu.bit_moves import fields_of
from ..cpu.layout import Layout as Bands
from .layout import Bit, layout_of, planes_of, stays_signed

Bytes = NDArray[np.uint8]


class Source(NamedTuple):
    byte: int
    shift: int
    flip: bool = False
    lane_step: int = 0


def _in_file(form: BlockFormat, bit: Bit) -> Source:
    name, index, place = bit
    field = getattr(form, name)
    if not isinstance(field, Integers):
        return Source(field.byte + place // 8, place % 8)
    held = [(piece.byte, piece.shift + n) for piece in field.pieces[index] for n in range(piece.bits)]
    flipped = field.flip ^ (0x80 if stays_signed(name, field) else 0)
    return Source(*held[place], bool(flipped >> place & 1))


def _in_band(bands: Bands) -> dict[tuple[int, int], Source]:
    """For each byte and shift of the file's block."""
    found = {}
    for offset, item_bytes, moves, flip in fields_of(bands):
        for source, up, mask in moves:
            for place in (place for place in range(8 * item_bytes) if mask >> place & 1):
                moved = Source(offset + place // 8, place % 8, bool(flip >> place & 1), item_bytes)
                found[divmod(8 * source + place - up, 8)] = moved
    return found


@cache
def bit_table(dtype: DType, bands: Bands | None = None) -> NDArray[np.int32]:
    """As the repack kernel reads it. A packed format lies on a card as it does in the file."""
    if form := BLOCK_FORMATS.get(dtype):
        sources = [bit and _in_file(form, bit) for plane in planes_of(dtype).values() for bit in plane]
    else:
        sources = [Source(*divmod(bit, 8)) for bit in range(8 * dtype.block_bytes)]
    if bands:
        moved = _in_band(bands)
        sources = [s and moved[s[:2]]._replace(flip=s.flip ^ moved[s[:2]].flip) for s in sources]
    return np.array(
        [s.byte << 8 | s.lane_step << 5 | 16 | s.flip << 3 | s.shift if s else 0 for s in sources], np.int32
    )


def place_table(kind: TensorType) -> NDArray[np.int64]:
    """For each byte of the first block: its place in the tensor, and the step to the next block's."""
    if kind.dtype not in BLOCK_FORMATS:
        return np.array([(byte, kind.dtype.block_bytes) for byte in range(kind.dtype.block_bytes)], np.int64)
    layout, sizes = layout_of(kind), {name: len(bits) // 8 for name, bits in planes_of(kind.dtype).items()}
    return np.array([(getattr(layout, name) + n, size) for name, size in sizes.items() for n in range(size)], np.int64)


def restored(stored: Bytes, kind: TensorType) -> Bytes:
    """A tensor in the card's layout, as GGUF stores it."""
    if kind.dtype not in BLOCK_FORMATS:
        return stored[: kind.nbytes]
    count, entries = prod(kind.bounds) // kind.dtype.block_values, bit_table(kind.dtype).reshape(-1, 8).tolist()
    blocks = np.zeros((kind.dtype.block_bytes, count), np.uint8)
    for (place, step), bits in zip(place_table(kind).tolist(), entries, strict=True):
        held = stored[place::step][:count].copy()
        for bit, entry in enumerate(bits):
            blocks[entry >> 8] |= ((held >> bit ^ (entry >> 3 & 1)) & (entry >> 4 & 1)) << (entry & 7)
    return np.ascontiguousarray(blocks.T).reshape(-1)
