"""Brings back only the logits that a sampler may draw. A row of them all is a hundred times as large."""

import numpy as np
import torch
from numpy.typing import NDArray

from ...graph.record import record
from ..interface import Best
from .hardware import Hardware
from .kernels.candidates import select
from .lowering.call import Counters, power_of_two, tiles
from .tables import Tables
from .transfers import Transfers

_GROUPS, _LANES, _ROOM = 2048, 32, 256
_MOST_WANTED, _MOST_ROWS, _MOST_COLUMNS = 128, 128, 1 << 19
_LOWEST = np.finfo(np.float32).min


@record
class Selection:
    columns: int
    turns: int
    groups: int = _GROUPS
    lanes: int = _LANES
    room: int = _ROOM
    """A row of results is their count, ids in the rest of this, and as much again for their values."""


class Candidates:
    def __init__(self, hardware: Hardware, transfers: Transfers, tables: Tables, scratch: torch.Tensor) -> None:
        self._hardware, self._transfers, self._tables = hardware, transfers, tables
        self._scratch = scratch.view(torch.int32)
        self._rows = np.zeros((0, 0), np.float32)
        self._written: list[tuple[int, NDArray[np.int32]]] = []

    def of(self, logits: torch.Tensor, shape: tuple[int, ...], stride: int, best: Best) -> NDArray[np.float32] | None:
        """The rows, with the lowest float for all but the best. None if they must be fetched whole."""
        rows, columns = shape
        if not (0 < rows <= _MOST_ROWS and best.wanted <= _MOST_WANTED and 2 * _ROOM < columns <= _MOST_COLUMNS):
            return None
        found, groups = self._scratch[: rows * 2 * _ROOM], min(_GROUPS, power_of_two(columns))
        arguments = {"logits": logits.view(torch.float32), "stride": stride, "wanted": best.wanted, "found": found}
        arguments |= {"among": min(best.among, columns), "scratch": self._scratch[_MOST_ROWS * 2 * _ROOM :]}
        arguments |= {"counters": self._tables.place(Counters()), "num_warps": 8}
        arguments["C"] = Selection(columns, power_of_two(tiles(columns, groups)), groups)
        with self._hardware.current():
            self._hardware.launch(select, (groups // _LANES, rows), arguments)
        self._clear(rows, columns)  # while the card is still busy
        results = self._transfers.fetch(found.view(torch.uint8)).view(np.int32).reshape(rows, 2, _ROOM)
        for row, (ids, bits) in enumerate(results):
            own, values = ids[1 : 1 + ids[0]], bits[1 : 1 + ids[0]].view(np.float32)
            if ids[0] >= _ROOM or not np.isfinite(values).all():  # many are equal, or some took a better one's place
                return None
            self._written.append((row, own))
            self._rows[row, own] = values
        return self._rows[:rows]

    def _clear(self, rows: int, columns: int) -> None:
        for row, ids in self._written:
            self._rows[row, ids] = _LOWEST
        self._written.clear()
        if len(self._rows) < rows or self._rows.shape[1] != columns:
            self._rows = np.full((rows, columns), _LOWEST, np.float32)
