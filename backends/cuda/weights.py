"""Brings a weight to a card piece by piece. The card repacks each piece as it arrives."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ...graph.types import TensorType
from ..cpu.layout import Layout as Bands
from ..cpu.restore import RepackedWeight
from ..host_memory import upload_spans
from ..interface import WeightData, aligned
from .hardware import Hardware
from .kernels.repack import repack, untangle
from .layout import PIECE_BYTES, layout_of
from .lowering.call import Context, tiles
from .packed import packing_of
from .repacking import bit_table, place_table
from .transfers import Bytes, Transfers

_TABLE_ROOM = 32 << 10
_BLOCK_ROOM = PIECE_BYTES - _TABLE_ROOM


class _Piece(NamedTuple):
    first_row: int
    rows: int
    content: Bytes


class WeightLoader:
    def __init__(self, hardware: Hardware, transfers: Transfers, staging: torch.Tensor, context: Context) -> None:
        self._hardware, self._transfers = hardware, transfers
        self._tile = context.tuned("repack", {}, blocks=32, width=32)
        self._tables, self._blocks = staging[:_TABLE_ROOM], staging[_TABLE_ROOM:]

    def load(self, target: torch.Tensor, data: WeightData, experts: Iterable[int] | None) -> None:
        kind, bands = data.type, _bands_of(data)
        row_bytes = kind.dtype.nbytes(kind.bounds[-1])
        pieces = _band_pieces(data, experts) if bands and isinstance(data, RepackedWeight) else _rows(data, experts)
        layout = layout_of(kind)
        if layout.packing:
            self._transfers.send(target[layout.at_tables :], np.frombuffer(packing_of(kind.dtype)[1], np.uint8))
        if layout.bits and (bands or not layout.packing):
            self._repack(target, kind, bands, pieces)
        elif bands:
            self._untangle(target, kind, bands, pieces)
        else:
            for piece in pieces:
                self._transfers.send(target[piece.first_row * row_bytes :], piece.content)

    def _repack(self, target: torch.Tensor, kind: TensorType, bands: Bands | None, pieces: Iterable[_Piece]) -> None:
        bits, places = bit_table(kind.dtype, bands), place_table(kind)
        bit_room, place_room = self._tables[: bits.nbytes], self._tables[aligned(bits.nbytes) :][: places.nbytes]
        self._transfers.send(bit_room, bits.view(np.uint8))
        self._transfers.send(place_room, places.reshape(-1).view(np.uint8))
        row_blocks = kind.bounds[-1] // kind.dtype.block_values
        each, width = self._tile
        arguments = {
            "w": target,
            "bits": bit_room.view(torch.int32),
            "places": place_room.view(torch.int64),
            "row_blocks": row_blocks,
            "lanes": bands.band_rows if bands else 1,
            "source_bytes": bands.block_bytes if bands else kind.dtype.block_bytes,
            "block_bytes": len(places),
            "BLOCKS": each,
            "BYTES": width,
        }
        for first_row, rows, content in pieces:
            self._transfers.send(self._blocks, content)
            own = {"source": self._blocks[: len(content)], "first": first_row * row_blocks, "blocks": rows * row_blocks}
            with self._hardware.current():
                grid = (tiles(rows * row_blocks, each), tiles(len(places), width))
                self._hardware.launch(repack, grid, arguments | own)

    def _untangle(self, target: torch.Tensor, kind: TensorType, bands: Bands, pieces: Iterable[_Piece]) -> None:
        element, columns = getattr(torch, f"int{8 * kind.dtype.block_bytes}"), kind.bounds[-1]
        for first_row, rows, content in pieces:
            self._transfers.send(self._blocks, content)
            arguments = {"source": self._blocks[: len(content)].view(element), "w": target.view(element)}
            sizes = {"first": first_row, "rows": rows, "columns": columns, "LANES": bands.band_rows, "WIDTH": 128}
            with self._hardware.current():
                self._hardware.launch(untangle, (tiles(rows, bands.band_rows), tiles(columns, 128)), arguments | sizes)


def _bands_of(data: WeightData) -> Bands | None:
    """A weight that the cpu back end lends goes as it lies there, since the host would be slow to restore it."""
    fits = isinstance(data, RepackedWeight) and data.layout.matrix_bytes(1, data.type.bounds[-1]) <= _BLOCK_ROOM
    return data.layout if fits and isinstance(data, RepackedWeight) else None


def _rows(data: WeightData, experts: Iterable[int] | None) -> Iterator[_Piece]:
    for _, _, span in upload_spans(data.type, experts):
        rows = np.ascontiguousarray(data.rows(span))
        step = max(_BLOCK_ROOM // rows.shape[1], 1)
        for start in range(0, len(rows), step):
            yield _Piece(span.start + start, len(part := rows[start : start + step]), part.reshape(-1))
        data.release()


def _band_pieces(data: RepackedWeight, experts: Iterable[int] | None) -> Iterator[_Piece]:
    bands, (height, columns) = data.layout, data.type.bounds[-2:]
    step = _BLOCK_ROOM // bands.matrix_bytes(1, columns) * bands.band_rows
    matrices = data.stored.reshape(-1, bands.matrix_bytes(height, columns))
    for matrix in range(len(matrices)) if experts is None else experts:
        for first in range(0, height, step):
            rows = min(step, height - first)
            content = matrices[matrix, bands.matrix_bytes(first, columns) :][: bands.matrix_bytes(rows, columns)]
            yield _Piece(matrix * height + first, rows, content)
