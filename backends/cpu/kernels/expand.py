"""Expands a block of a packed format into byte codes and f32 scales, in one lane of a band."""

from collections.abc import Iterator

from ....formats.quants import GridCodes, PackedFormat, TernaryCodes, grid_rows
from ..bit_fields import QUADS
from ..dsl import (
    Pointer,
    Value,
    f32,
    i32,
    i64,
    intrinsic,
    join,
    select,
    table,
    u8,
    u16,
    u32,
    widen_f16,
)
from ..layout import EXPANDED_GROUP, SLAB, Layout
from .fields import gather, read_integer

_SIGNS_PER_BYTE = 8


def expand_block(layout: Layout, stored: Pointer, expanded: Pointer, lane: Value) -> None:
    form = layout.packed
    assert form
    scales = _scales(form, stored)
    for slab, codes in enumerate(_slabs(form, stored)):
        words = (expanded + slab * layout.slab_bytes).view(u32) + lane
        quads = (codes + form.largest_code).view(u32)
        for quad in range(QUADS):
            words[quad * layout.band_rows] = quads[quad]
        for group, column in enumerate(range(slab * SLAB, (slab + 1) * SLAB, EXPANDED_GROUP)):
            words.view(f32)[(QUADS + group) * layout.band_rows] = scales[
                column * len(scales) // form.dtype.block_values
            ]


def _scales(form: PackedFormat, stored: Pointer) -> list[Value]:
    scale = widen_f16(read_integer(stored, form.scale).to(u16))
    if not form.group_scales:
        return [scale]
    factors = table(f32, form.group_factors)
    return [scale * factors[read_integer(stored, pieces)] for pieces in form.group_scales.pieces]


def _slabs(form: PackedFormat, stored: Pointer) -> Iterator[Value]:
    """The codes, in u8 lanes as two's complement."""
    spans = [slice(first, first + SLAB) for first in range(0, form.dtype.block_values, SLAB)]
    match form.codes:
        case GridCodes() as codes:
            yield from _from_grid(codes, stored)
        case TernaryCodes(digits):
            for span in spans:
                offsets, earlier = zip(*digits[span], strict=True)
                fractions = gather(stored, offsets) * u8(3**count for count in earlier)
                yield (fractions.to(u16) * 3 >> 8).to(u8) - 1


def _from_grid(codes: GridCodes, stored: Pointer) -> Iterator[Value]:
    rows = grid_rows(codes.grid)
    run = rows.shape[1]
    grid = table({4: i32, 8: i64}[run], rows.view(f"<i{run}").ravel().tolist())
    for first in range(0, len(codes.indices) * run, SLAB):
        indices = codes.indices.pieces[first // run : (first + SLAB) // run]
        values = join([(grid + read_integer(stored, pieces)).view(u8).load(run) for pieces in indices])
        yield select(_negated(codes, stored, first), -values, values) if codes.signs else values


def _negated(codes: GridCodes, stored: Pointer, first: int) -> Value:
    """A mask for the slab that starts at column `first`."""
    assert codes.signs
    word = u32(0)
    for index in range(SLAB // _SIGNS_PER_BYTE):
        signs = read_integer(stored, codes.signs.pieces[first // _SIGNS_PER_BYTE + index])
        if codes.signs.bits < _SIGNS_PER_BYTE:
            signs |= (intrinsic("ctpop", signs) & 1) << codes.signs.bits
        word |= signs << index * _SIGNS_PER_BYTE
    own_byte = word.view(u8).shuffle(column // _SIGNS_PER_BYTE for column in range(SLAB))
    return (own_byte & u8(1 << column % _SIGNS_PER_BYTE for column in range(SLAB))).differs(0)
