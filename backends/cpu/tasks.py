"""A split as a table of tasks, which the thread pool walks in native code."""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ...graph.record import record
from ...graph.types import Dim, Sizes, Symbol
from .dsl.kernel import Form, Specialised
from .isa import Isa
from .jit import address_of

MOST_FACTORS = 3
_CHUNK_COST = 1 << 16
_SMALLEST_CHUNK_COST = 1 << 14
"""Chunks get this small only where threads would otherwise stand idle."""
_ROUNDS = ((4, 1 << 18), (16, 1 << 22))
"""The most chunks that a thread gets, if they cost this much on average. Each one restarts the streams from memory."""


@record
class Count:
    """⌈dim · times / per⌉ + plus"""

    dim: Dim
    times: int = 1
    per: int = 1
    plus: int = 0

    @property
    def bound(self) -> int:
        dim = self.dim.bound if isinstance(self.dim, Symbol) else self.dim
        return -(-dim * self.times // self.per) + self.plus


class Offset(int):
    """An address, counted from one of a task's `bases`. So one lowering serves every layer."""

    base: int

    def __new__(cls, base: int, offset: int = 0) -> "Offset":
        made = super().__new__(cls, offset)
        made.base = base
        return made

    def __add__(self, further: int) -> "Offset":
        return Offset(self.base, int(self) + further)

    __radd__ = __add__


class Task(NamedTuple):
    """One kernel over a number of units, which threads may take in any order."""

    kernel: Specialised
    arguments: Mapping[str, object]
    units: Sequence[Count]
    """The number of units is the product of these."""
    cost: int
    """Roughly the bytes that it moves at the symbols' bounds. Cheap tasks are not worth dividing finely."""
    bases: Sequence[int] = ()

    def at(self, bases: Sequence[int]) -> "Task":
        return Task(self.kernel, self.arguments, self.units, self.cost, bases)


Stage = Sequence[Task]
"""Tasks that may run at the same time. A stage starts when all earlier ones are done."""


class Column(IntEnum):
    """A task's row in the table. Those from UNITS to DONE_AT are worked out at the start of each step."""

    KERNEL = 0
    SLOTS = 1
    NEXT_STAGE = 2
    UNITS = 3
    CHUNKS = 4
    SHARED_CHUNKS = 5  # of the stage, in its first row: 0 if one thread runs it all
    DONE_AT = 6  # the shared chunks up to the stage's end, in its first row
    MOST_CHUNKS = 7
    MOST_SHARED = 8  # what the whole stage is worth dividing into
    FACTORS = 9  # for each: the address of dim, then times, per and plus


ROW_SLOTS = Column.FACTORS + 4 * MOST_FACTORS


class _Encoded(NamedTuple):
    """What a task has in common with itself at other bases."""

    row: list[int]
    slots: list[int]
    offsets: list[tuple[int, int]]
    """The slots that hold one, each with its base."""


class TaskTable:
    def __init__(self, stages: Sequence[Stage], isa: Isa, threads: int) -> None:
        self._cells: dict[int | str, tuple[Any, int]] = {}
        rows: list[list[int]] = []
        slots: list[int] = []
        encoded: dict[tuple[int, ...], _Encoded] = {}
        for stage in stages:
            following, worth = len(rows) + len(stage), most_chunks(sum(task.cost for task in stage), threads)
            for task in stage:
                key = id(task.kernel), id(task.arguments), id(task.units), task.cost
                own = encoded[key] = encoded.get(key) or self._encoded(task, isa, threads)
                row, first = own.row.copy(), len(slots)
                row[Column.SLOTS], row[Column.NEXT_STAGE], row[Column.MOST_SHARED] = 8 * first, following, worth
                rows.append(row)
                slots += own.slots
                for slot, base in own.offsets:
                    slots[first + slot] += task.bases[base]
        self._slots = np.array(slots, np.int64)
        self._table = np.array([*rows, [1] * ROW_SLOTS], np.int64)  # the search for a stage to share ends at the last
        self.rows = self._table[:-1]
        self.rows[:, Column.SLOTS] += self._slots.ctypes.data
        self.address = self._table.ctypes.data
        self._symbols = [(name, cell) for name, (cell, _) in self._cells.items() if isinstance(name, str)]

    def set_sizes(self, sizes: Sizes) -> None:
        for name, cell in self._symbols:
            cell[0] = sizes[name]

    def _encoded(self, task: Task, isa: Isa, threads: int) -> _Encoded:
        row, slots = [0] * Column.FACTORS, self._arguments(task)
        row[Column.KERNEL], row[Column.MOST_CHUNKS] = address_of(task.kernel, isa), most_chunks(task.cost, threads)
        for factor in (*task.units, *[Count(1)] * (MOST_FACTORS - len(task.units))):
            row += self._cell(factor.dim), factor.times, factor.per, factor.plus
        offsets = [(slot, value.base) for slot, value in enumerate(slots) if isinstance(value, Offset)]
        return _Encoded(row, list(map(int, slots)), offsets)

    def _cell(self, dim: Dim) -> int:
        """The address where kernels find this size."""
        key = dim.name if isinstance(dim, Symbol) else dim
        if key not in self._cells:
            cell = np.array([0 if isinstance(key, str) else key], np.int64)
            self._cells[key] = cell, cell.ctypes.data
        return self._cells[key][1]

    def _arguments(self, task: Task) -> list[int]:
        kernel, slots = task.kernel.kernel, list[int]()
        if kernel.parameters.keys() != task.arguments.keys():
            raise TypeError(f"{kernel.body.__name__} takes {list(kernel.parameters)}")
        for name, form in kernel.forms.items():
            self._encode(form, task.arguments[name], slots)
        return slots

    def _encode(self, form: Form, value: Any, slots: list[int]) -> None:
        if isinstance(form, tuple):
            for field, part in zip(form, value, strict=True):
                if field == "int":  # nearly all are
                    slots.append(part)
                else:
                    self._encode(field, part, slots)
        elif isinstance(form, list):
            for item in value:
                self._encode(form[0], item, slots)
        elif form == "size":
            count = value if isinstance(value, Count) else Count(value)
            slots += self._cell(count.dim), count.times
        elif form == "float":
            slots += struct.unpack("q", struct.pack("d", value))
        else:
            slots.append(value)


def most_chunks(cost: int, threads: int) -> int:
    """Chunks shrink steadily, so an even number of rounds gives every thread the same share."""
    if threads == 1 or cost < 2 * _CHUNK_COST:
        return 1
    double_rounds = max(min(cost // each // threads, most) for most, each in _ROUNDS) // 2
    return double_rounds * 2 * threads or min(cost // _SMALLEST_CHUNK_COST, threads)
