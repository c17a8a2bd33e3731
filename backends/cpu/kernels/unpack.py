"""Reads a band's weights into vectors."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ....formats.quants import Factor, TernaryCodes
from ....graph.dtypes import F8_E4M3, F16, F32, DType
from ..bit_fields import QUADS, unpack_quad
from ..dsl import Element, Index, OnUse, Pointer, Value, f32, i8, i16, i32, look_up, select, u8, u16, u32, widen_f16
from ..grids import tables_of
from ..layout import Layout
from .packed import GridSlab, ternary_quads

E4M3_FACTOR = 256.0


def load_floats(source: Pointer, dtype: DType, lanes: int | None) -> Value:
    if dtype == F32:
        return source.view(f32).load(lanes)
    if dtype == F8_E4M3:
        return load_small_e4m3(source, lanes) * E4M3_FACTOR
    bits = source.view(u16).load(lanes)
    return widen_f16(bits) if dtype == F16 else (bits.to(u32) << 16).view(f32)


def load_small_e4m3(source: Pointer, lanes: int | None) -> Value:
    """Seven places up, its bits are an f16 that lacks `E4M3_FACTOR`, with a copy of the sign above the exponent."""
    bits = (source.view(i8).load(lanes).to(i16) << 7).view(u16)
    # Only a NaN carries into that copy. So this clears it for a number, and makes an f16's NaN of a NaN.
    return widen_f16(bits ^ (bits + 0x80 & 0x4000))


class Slab(NamedTuple):
    """32 columns of a vector of rows. Within each of its one or two groups, weight = (code - zero) · scale + offset."""

    quads: Sequence[Value]
    scales: Sequence[Value]
    offsets: Sequence[Value]
    """Empty if they are all 0."""


def code_range(layout: Layout) -> tuple[int, int]:
    """The zero point of the unsigned codes that `Block` gives, which is 0 or a power of two; and the largest code."""
    if book := _code_book(layout):
        zero = 1 << (-min(book) - 1).bit_length()
        return zero, max(book) + zero
    if layout.packed:
        return layout.packed.largest_code, 2 * layout.packed.largest_code
    codes = layout.format.codes
    return codes.zero, codes.step * ((1 << codes.bits) - 1)


def _code_book(layout: Layout) -> Sequence[int] | None:
    return tables_of(layout.grid)[1] if layout.grid else None if layout.packed else layout.format.code_book


class Block:
    """One block of a quantized band, for one vector of its rows. With `signed`, codes with zero point 128 are i8."""

    def __init__(self, layout: Layout, start: Pointer, vector: Index, *, signed: bool = False) -> None:
        self._layout, self._start, self._signed = layout, start, signed
        self._first_row = vector * layout.lanes
        if layout.packed:
            self._scale = widen_f16(self._items(start, u16))
            return
        self._scale, *minimum = [self._factor(*each) for each in layout.factors] or [f32(1, layout.lanes)]
        self._minimum = None if not minimum else minimum[0] if layout.format.minimum_is_added else -minimum[0]

    def slab(self, index: Index) -> Slab:
        layout = self._layout
        start = self._start + layout.slab_offset(0) + index * layout.slab_bytes
        if layout.grid:
            looked_up = GridSlab(layout, layout.grid, start, self._items)
            scales = [self._scale * factor for factor in looked_up.group_factors(layout.slab_groups)]
            return Slab(OnUse(QUADS, lambda quad: self._coded(unpack_quad(4, looked_up.word, quad))), scales, [])
        if layout.packed and isinstance(codes := layout.packed.codes, TernaryCodes):
            return Slab(ternary_quads(layout, codes, start, index, self._items), [self._scale], [])
        groups = [self._group(start + layout.group_offset(group)) for group in range(layout.slab_groups)]
        offsets = [minimum for _, minimum in groups if minimum is not None]
        return Slab(OnUse(QUADS, partial(self._quad, start)), [scale for scale, _ in groups], offsets)

    def _items(self, field: Pointer, element: Element) -> Value:
        return (field.view(element) + self._first_row).load(self._layout.lanes)

    def _words(self, slab: Pointer, field: int) -> Value:
        return self._items(slab + self._layout.word_offset(field), u32)

    def _factor(self, factor: Factor, offset: int) -> Value:
        if factor.encoding == "f16":
            return widen_f16(self._items(self._start + offset, u16))
        exponent = self._items(self._start + offset, u8).to(u32)
        return select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).view(f32)

    def _group(self, field: Pointer) -> tuple[Value, Value | None]:
        layout = self._layout
        if not layout.format.group_scales:
            return self._scale, self._minimum
        if layout.format.group_encoding == "half_e4m3":
            byte = self._items(field, u8).to(u16)
            return self._scale * widen_f16(select(byte.equals(0x7F), 0, byte << 7 & 0x3F80)) * 128.0, None
        first = self._items(field, i8).to(i32)
        if self._minimum is None:
            return self._scale * first.to(f32), None
        if layout.nibble_groups:
            first, second = first & 15, first >> 4 & 15
        else:
            second = self._items(field + layout.band_rows, i8).to(i32)
        return self._scale * first.to(f32), self._minimum * second.to(f32)

    def _quad(self, slab: Pointer, quad: int) -> Value:
        stored = self._layout.format.codes
        return self._coded(unpack_quad(stored.bits, partial(self._words, slab), quad, up=stored.step - 1))

    def _coded(self, word: Value) -> Value:
        layout, codes = self._layout, word.view(u8)
        if book := _code_book(layout):
            codes = look_up([entry + (0 if self._signed else code_range(layout)[0]) for entry in book], codes)
        elif self._signed:
            codes ^= 0x80
        return codes.view(i8) if self._signed else codes
