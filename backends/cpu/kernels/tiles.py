"""What the inner loops of matrix multiplication work on.

Each product has a form for one token, which streams weights, and one for a tile of tokens, which reuses them. Both do
the same arithmetic in the same order for every output, and so give the same bits.
"""

from collections.abc import Callable
from typing import NamedTuple

from ....graph.record import record
from ..dsl import (
    Index,
    Pointer,
    Value,
    f32,
    loop,
    target,
)
from .activations import Activations

MOST_BANDS = 4
"""In a tile. A core reads faster from several places at once than from one."""


def tile_fetch_ahead() -> int:
    """In bytes. While several tokens are multiplied, the processor's own prefetcher stands still."""
    return 256 * target().lanes


class Bands(NamedTuple):
    """Evenly spaced bands."""

    start: Pointer
    stride: Value
    number: Value


@record
class Tile:
    """Some tokens times some bands."""

    x: Activations
    tokens: Value
    start: Pointer
    offset_of: Callable[[Index], Value]
    """Where each token of the tile lies in `x`, from `start`."""
    bands: Bands
    sums: Pointer
    """The result: [band, token, band rows]."""

    def token(self, index: Index) -> Pointer:
        return self.start + self.offset_of(index)

    def band(self, index: Value) -> Pointer:
        return self.bands.start + index * self.bands.stride

    def clear(self, band_rows: int) -> None:
        for index in loop(self.bands.number * self.tokens):
            (self.sums + index * band_rows).store(f32(0, band_rows))
