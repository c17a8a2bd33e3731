"""Tile sizes. They come from registers, shared memory and the width of a card, not from timing one."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..layout import SLAB, Layout
from .call import Context, power_of_two, tiles

MATVEC_TOKENS = 4
"""Up to here a matmul takes int8 activations and dp4a; above, f16 with a scale for each row, and tensor cores."""
ENOUGH_PROGRAMS = 256
"""About two for each multiprocessor of a large card."""
TENSOR_CORES = 80
"""Triton uses them from this capability on."""
BLACKWELL = 100
"""From here on the same kernel takes more registers."""


@dataclass(frozen=True)
class MatmulTile:
    tokens: int
    rows: int
    depth: int
    stride: int
    """Of the prepared activations, whose rows are padded with zeros."""
    dot: str

    @property
    def warps(self) -> int:
        return 8 if self.tokens * self.rows >= (128 if self.dot == "f16" else 64) * 64 else 4


def exact_dot(context: Context) -> str:
    return "tf32x3" if context.capability >= TENSOR_CORES else "ieee"


def matvec_tile(layouts: Sequence[Layout], gated: bool, int8: bool, tokens: int, context: Context) -> tuple[int, int]:
    """The rows of a program, and its threads. Each thread takes a slab, or a 128-bit load of floats, of every row."""
    pieces = tiles(layouts[0].columns, SLAB if layouts[0].bits else 8)
    if context.tall:
        return min(power_of_two(max(layout.rows for layout in layouts)), 256), min(power_of_two(pieces), 64)
    # More threads keep more loads in flight, so up to a quarter of them may idle.
    threads = next((n for n in (128, 64) if 3 * tiles(pieces, n) * n <= 4 * pieces), 32)
    if any(layout.packing for layout in layouts):
        rows = 4 if int8 else 2
    elif int8:
        rows = 16 if all(layout.bits <= 4 and not layout.book for layout in layouts) else 8
    else:
        rows = 4 if any(layout.bits for layout in layouts) else 8
    rows, total = rows // (1 + gated), sum(layout.rows for layout in layouts) // (1 + gated)
    while rows > 4 and tokens * total < ENOUGH_PROGRAMS * rows:
        rows //= 2
    return rows, threads


def matmul_tile(rows: int, columns: int, tokens: int, gated: bool, dot: str, context: Context) -> MatmulTile:
    """Turning a weight into a float costs as much as a hundred tokens' products with it, so tiles are tall."""
    stride = tiles(columns, 128) * 128
    if context.tall:
        return MatmulTile(64, min(max(power_of_two(rows), 16), 128), 128, stride, dot)
    if context.capability < TENSOR_CORES:
        return MatmulTile(16, 32, 32, stride, dot)
    if dot != "f16":
        return MatmulTile(16 if tokens <= 16 else 64, 32 if gated else 64, 32, stride, dot)
    if tokens <= 64:
        return MatmulTile(16 if tokens <= 16 else 64, 32, 128, stride, dot)
    # Either way each thread has one slab. With fewer slabs than threads, Triton shuffles them through shared memory.
    narrow = gated or tiles(tokens, 128) * tiles(rows, 128) < ENOUGH_PROGRAMS // 2
    return MatmulTile(128, 64, 128, stride, dot) if narrow else MatmulTile(128, 128, 64, stride, dot)
