"""What changes from picture to picture: which pixels a tower sees, and where each patch lies."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Builder, Node
from ...graph.dtypes import F32, I32, DType
from ...graph.record import record
from ...graph.types import Symbol
from .params import TowerParams

PIXELS = "pixels"
PATCHES, ROWS, COLUMNS = "P", "N", "L"
"""The names of symbols."""


@record
class View:
    """The part of a picture that one run of a tower sees."""

    sizes: tuple[tuple[int, int], ...]
    """The picture is resized to each height and width in turn."""
    tile: tuple[int, int, int] | None = None
    """The top, left and side of a square that is then cut out."""

    @property
    def size(self) -> tuple[int, int]:
        return (self.tile[2], self.tile[2]) if self.tile else self.sizes[-1]


@record
class Grid:
    """A view's patches, which lie line after line."""

    height: int
    width: int

    @property
    def index(self) -> NDArray[np.int64]:
        return np.arange(self.height * self.width)

    @property
    def y(self) -> NDArray[np.int64]:
        return self.index // self.width

    @property
    def x(self) -> NDArray[np.int64]:
        return self.index % self.width


Fill = Callable[[Grid], NDArray[Any]]


class Patches:
    def __init__(self, g: Builder, p: TowerParams, most_rows: int) -> None:
        self._g, self._merge = g, p.merge
        self._count, self._rows = Symbol(PATCHES, most_rows * p.merge**2), Symbol(ROWS, most_rows)
        self.fills: dict[str, Fill] = {}
        """How to make each input but the pixels."""
        self.pixels = g.input(PIXELS, [self._count, 3 * p.patch**2])
        """Normalised, by channel, line and column."""

    def each(self, name: str, fill: Fill, *shape: int, dtype: DType = I32) -> Node:
        """An input with an entry for each patch."""
        return self._input(name, fill, [self._count, *shape], dtype)

    def attend(self, q: Node, k: Node, v: Node, scale: float) -> Node:
        """Every patch sees every other."""
        lengths = self.each("count", lambda grid: np.full_like(grid.index, grid.height * grid.width))
        addressing = self.each("index", lambda grid: grid.index), lengths
        return self._g.attend_within(q, k, v, addressing, Symbol(COLUMNS, self._count.bound), scale=scale)

    def squares(self, x: Node) -> list[Node]:
        """For each place in a row's square of patches, line after line, that patch of every row."""
        side = self._merge

        def at(y: int, x: int) -> Node:
            def fill(grid: Grid) -> NDArray[np.int64]:
                return grid.index.reshape(grid.height, grid.width)[y::side, x::side].ravel()

            return self._input(f"square{y}_{x}", fill, [self._rows], I32)

        return [self._g.take_rows(x, at(*place)) for place in np.ndindex(side, side)]

    def pooled(self, x: Node) -> Node:
        """The mean of each row's square."""
        first, *others = self.squares(x)
        return sum(others, first) * self._merge**-2

    def _input(self, name: str, fill: Fill, shape: list[Symbol | int], dtype: DType) -> Node:
        kind = np.float32 if dtype == F32 else np.int32
        self.fills[f"patch_{name}"] = lambda grid: np.ascontiguousarray(fill(grid), kind)
        return self._g.input(f"patch_{name}", shape, dtype)
