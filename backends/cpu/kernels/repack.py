"""Rearranges rows as GGUF stores them into bands."""

from functools import reduce
from operator import or_

from ..bit_fields import shifted
from ..bit_moves import fields_of, word_runs
from ..dsl import UNSIGNED, Bytes, Int, Kernel, Longs, Pointer, Value, Work, loop, minimum, transpose, u8, u32
from ..layout import Layout


@Kernel
def repack(work: Work, source: Bytes, bands: Bytes, rows: Int, columns: Int, *, layout: Layout) -> None:
    """A unit is one band."""
    row_step = columns // layout.dtype.block_values * layout.dtype.block_bytes
    for band in work.units():
        repack_band(layout, source, row_step, rows, columns, band, bands + band * band_bytes(layout, columns))


@Kernel
def touch(work: Work, places: Longs) -> None:
    """A unit writes one byte, so that the system provides its page."""
    for index in work.units():
        Pointer.at(places[index], u8)[0] = 0


def band_bytes(layout: Layout, columns: Value) -> Value:
    return columns // layout.dtype.block_values * layout.block_bytes


def repack_band(
    layout: Layout, source: Pointer, row_step: Value, rows: Value, columns: Value, band: Value, into: Pointer
) -> None:
    """A vector of rows at a time. The last row stands in for the padding."""
    for top in loop(0, layout.band_rows, layout.lanes):
        starts = [source + minimum(band * layout.band_rows + top + n, rows - 1) * row_step for n in range(layout.lanes)]
        (_repack_blocks if layout.dtype.quantized else _repack_floats)(layout, starts, columns, into, top)


def _repack_blocks(layout: Layout, rows: list[Pointer], columns: Value, into: Pointer, top: Value) -> None:
    for block in loop(columns // layout.dtype.block_values):
        words, at = dict[int, Value](), block * layout.dtype.block_bytes
        for run in word_runs(layout):
            padded = [min(lane, len(run) - 1) for lane in range(layout.lanes)]
            square = [(row + at + run.start).view(u32).load(len(run)).shuffle(padded) for row in rows]
            words |= zip(run, transpose(square), strict=False)
        for offset, item_bytes, moves, flip in fields_of(layout):
            items = reduce(or_, (shifted(words[source], up) & mask for source, up, mask in moves)) ^ flip
            element = UNSIGNED[item_bytes]
            (into + block * layout.block_bytes + offset).view(element)[top] = items.to(element)


def _repack_floats(layout: Layout, rows: list[Pointer], columns: Value, into: Pointer, top: Value) -> None:
    element, whole = UNSIGNED[layout.dtype.block_bytes], columns - columns % layout.lanes
    rows, own = [row.view(element) for row in rows], into.view(element) + top
    for first in loop(0, whole, layout.lanes):
        for n, column in enumerate(transpose([(row + first).load(layout.lanes).to(u32) for row in rows])):
            own[(first + n) * layout.band_rows] = column.to(element)
    for index in loop(whole, columns):
        for lane, row in enumerate(rows):
            own[index * layout.band_rows + lane] = row[index]
