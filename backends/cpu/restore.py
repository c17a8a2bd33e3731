"""Reads a repacked matrix back as GGUF stores it, for a device that borrows a host weight."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.quants import Integers
from ...graph.types import TensorType
from ..host_memory import row_count
from .bit_fields import QUADS, unpack_quad
from .layout import Layout

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class RepackedWeight:
    type: TensorType
    layout: Layout
    stored: Bytes
    window: None = None

    def rows(self, span: slice) -> Bytes:
        layout, rows = self.layout, self.type.bounds[-2]
        matrix, row = np.divmod(np.arange(row_count(self.type))[span], rows)
        band, lane = np.divmod(matrix * layout.bands(rows) * layout.band_rows + row, layout.band_rows)
        blocks = self.type.bounds[-1] // layout.dtype.block_values
        bands = self.stored.reshape(-1, blocks, layout.block_bytes)[band[0] : band[-1] + 1]
        restored = _quantized_rows(bands, layout) if layout.dtype.quantized else _by_row(bands, layout.band_rows)
        return np.asarray(restored[band - band[0], lane]).reshape(len(row), -1)

    def release(self) -> None:
        return


def _by_row(fields: Bytes, rows: int) -> Bytes:
    """[band, block, row × item] as [band, row, block, item]."""
    return fields.reshape(*fields.shape[:2], rows, -1).transpose(0, 2, 1, 3)


def _quantized_rows(bands: Bytes, layout: Layout) -> Bytes:
    form, rows = layout.format, layout.band_rows
    blocks = np.zeros((len(bands), rows, bands.shape[1], layout.dtype.block_bytes), np.uint8)
    slabs = [layout.slab_offset(slab) for slab in range(layout.slabs)]

    def items(offset: int, size: int) -> Bytes:
        return _by_row(bands[..., offset : offset + size * rows], rows)

    quads = []
    for slab in slabs:
        fields = range(form.codes.bits)
        words = [np.ascontiguousarray(items(slab + layout.word_offset(field), 4)).view("<u4") for field in fields]
        quads += [unpack_quad(form.codes.bits, words.__getitem__, quad) for quad in range(QUADS)]
    _scatter(blocks, form.codes, np.concatenate(quads, -1).view(np.uint8))
    for factor, offset in layout.factors:
        blocks[..., factor.byte : factor.byte + factor.size] = items(offset, factor.size)
    groups = [slab + layout.group_offset(group) for slab in slabs for group in range(layout.slab_groups)]
    for index, integers in enumerate((form.group_scales, form.group_minimums)):
        if integers:
            values = np.concatenate([items(at + (0 if layout.nibble_groups else index * rows), 1) for at in groups], -1)
            _scatter(blocks, integers, values >> 4 * index & 15 if layout.nibble_groups else values + integers.zero)
    return blocks


def _scatter(blocks: Bytes, integers: Integers, values: NDArray[Any]) -> None:
    for index, pieces in enumerate(integers.pieces):
        value = values[..., index] ^ integers.flip
        for piece in pieces:
            blocks[..., piece.byte] |= (value & (1 << piece.bits) - 1) << piece.shift
            value = value >> piece.bits
