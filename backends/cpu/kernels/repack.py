"""Rearranges rows as GGUF stores them into bands."""

from ..bit_fields import QUADS, pack_quads
from ..dsl import Bytes, Int, Kernel, Pointer, Value, Work, loop, minimum, u8, u16, u32
from ..layout import SLAB, Layout
from .expand import expand_block
from .fields import read_integers


@Kernel
def repack(work: Work, source: Bytes, bands: Bytes, rows: Int, columns: Int, *, layout: Layout) -> None:
    """A unit is one band."""
    row_step = columns // layout.dtype.block_values * layout.dtype.block_bytes
    for band in work.units():
        repack_band(layout, source, row_step, rows, columns, band, bands + band * band_bytes(layout, columns))


def band_bytes(layout: Layout, columns: Value) -> Value:
    return columns // layout.dtype.block_values * layout.block_bytes


def repack_band(
    layout: Layout, source: Pointer, row_step: Value, rows: Value, columns: Value, band: Value, into: Pointer
) -> None:
    """The last row stands in for the padding."""
    for lane in loop(layout.band_rows):
        row = source + minimum(band * layout.band_rows + lane, rows - 1) * row_step
        for block in loop(columns // layout.dtype.block_values):
            stored, repacked = row + block * layout.dtype.block_bytes, into + block * layout.block_bytes
            if layout.packed:
                expand_block(layout, stored, repacked, lane)
            elif layout.dtype.quantized:
                _repack_block(layout, stored, repacked, lane)
            else:
                _copy_item(stored, repacked, lane, layout.dtype.block_bytes)


def _repack_block(layout: Layout, stored: Pointer, repacked: Pointer, lane: Value) -> None:
    form = layout.format
    for factor, offset in layout.factors:
        _copy_item(stored + factor.byte, repacked + offset, lane, factor.size)
    integers = [read_integers(stored, each) - each.zero for each in (form.group_scales, form.group_minimums) if each]
    if layout.nibble_groups:
        integers = [integers[0] | integers[1] << 4]
    for slab in range(layout.slabs):
        start = repacked + layout.slab_offset(slab)
        for index, values in enumerate(integers):
            for group in range(layout.slab_groups):
                field = start + (layout.group_offset(group) + index * layout.band_rows)
                field[lane] = values[slab * layout.slab_groups + group]
        quads = read_integers(stored, form.codes, slice(slab * SLAB, (slab + 1) * SLAB)).view(u32)
        for index, word in enumerate(pack_quads(form.codes.bits, [quads[quad] for quad in range(QUADS)])):
            (start + layout.word_offset(index)).view(u32)[lane] = word


def _copy_item(source: Pointer, vector: Pointer, lane: Value, size: int) -> None:
    element = {1: u8, 2: u16, 4: u32}[size]
    vector.view(element)[lane] = source.view(element)[0]
