"""Reads a repacked matrix back as GGUF stores it, for a device that borrows a host weight."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ...graph.record import record
from ...graph.types import TensorType
from ..host_memory import row_count
from .bit_fields import Words, shifted
from .bit_moves import fields_of
from .layout import Layout

Bytes = NDArray[np.uint8]


@record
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
    rows, words = layout.band_rows, defaultdict[int, Words](int)
    for offset, item_bytes, moves, flip in fields_of(layout):
        items = bands[..., offset : offset + item_bytes * rows].view(f"<u{item_bytes}").astype("<u4") ^ flip
        for source, up, mask in moves:
            words[source] |= shifted(items & mask, -up)
    blocks = np.zeros((len(bands), rows, bands.shape[1], layout.dtype.block_bytes), np.uint8)
    for source, word in words.items():
        blocks[..., source : source + 4] |= _by_row(word.view(np.uint8), rows)
    return blocks
