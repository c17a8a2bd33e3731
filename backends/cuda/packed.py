"""Packed formats would swell in planes, so they stay as GGUF stores them. Tables after the blocks say how to read them.

For each slab of a block, the first table lists the pieces of its indices, signs, group scales and scale, in that
order. An entry is byte | shift << 8 | bits << 11 | where the bits go << 16 | a number of 256s to add << 20.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...formats.quants import PACKED_FORMATS, GridCodes, Integers, PackedFormat, Piece, grid_rows
from ...graph.dtypes import DType
from ...graph.record import record

_SLAB = 32
_DIGITS = 5


@record
class Packing:
    """Kernels are specialised to it. Places count bytes from the first table."""

    block_bytes: int
    entries: int
    """For each slab."""
    run: int
    """The codes that one index gives."""
    index_pieces: int
    wide_indices: bool
    """Whether a piece may run on into the next byte."""
    sign_bits: int
    group_factors: bool
    scale_pieces: int
    at_factors: int
    at_codes: int


def _entries(pieces: Sequence[Piece], add: int = 0) -> list[int]:
    entries, place = [], 0
    for byte, shift, bits in pieces:
        entries.append(byte | shift << 8 | bits << 11 | place << 16 | add << 20)
        place += bits
    return entries


def _indices(form: PackedFormat) -> tuple[list[list[int]], bytes]:
    """Each index's entries, and the signed bytes that indices look up."""
    codes = form.codes
    if isinstance(codes, GridCodes):
        return [_entries(pieces) for pieces in codes.indices.pieces], grid_rows(codes.grid).tobytes()
    digits = [(byte * 3**before % 256 * 3 >> 8) - 1 for before in range(_DIGITS) for byte in range(256)]
    return [_entries([Piece(byte, 0, 8)], before) for byte, before in codes.digits], np.int8(digits).tobytes()  # type: ignore[arg-type]


def _spread(integers: Integers | None, slab: int, count: int, slabs: int) -> list[int]:
    """The one that covers each of `count` equal parts of a slab."""
    if integers is None:
        return []
    own = (integers.pieces[(slab * count + part) * len(integers) // (slabs * count)] for part in range(count))
    return [entry for (piece,) in own for entry in _entries([piece])]


@cache
def packing_of(dtype: DType) -> tuple[Packing, bytes]:
    """With its tables."""
    form, slabs = PACKED_FORMATS[dtype], dtype.block_values // _SLAB
    (indices, codes), signs = _indices(form), form.codes.signs if isinstance(form.codes, GridCodes) else None
    by_slab = np.array(indices, np.int32).reshape(slabs, -1)
    rest = [
        [*_spread(signs, slab, 4, slabs), *_spread(form.group_scales, slab, 2, slabs), *_entries(form.scale)]
        for slab in range(slabs)
    ]
    entries = np.concatenate([by_slab, np.array(rest, np.int32)], axis=1)
    factors = np.array(form.group_factors, np.float32).tobytes()
    packing = Packing(
        dtype.block_bytes,
        entries.shape[1],
        dtype.block_values // len(indices),
        len(indices[0]),
        bool(((by_slab >> 8 & 7) + (by_slab >> 11 & 31) > 8).any()),
        signs.bits if signs else 0,
        form.group_scales is not None,
        len(form.scale),
        entries.nbytes,
        entries.nbytes + len(factors),
    )
    return packing, entries.tobytes() + factors + codes
