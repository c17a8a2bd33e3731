"""Tile sizes. They come from registers, shared memory and the width of a card, unless `tuned.py` has others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....graph.record import record
from ..layout import SLAB, Layout
from .call import Context, Counters, tiles

MATVEC_TOKENS = 4
"""Up to here a matmul takes int8 activations and dp4a; above, tensor cores."""
SMALL_BATCH = 32
"""Up to here a step is bound by reading, so programs share each long sum until the card is full."""
ENOUGH_PROGRAMS = 256
"""About two for each multiprocessor of a large card."""
TENSOR_CORES = 80
"""Triton uses them from this capability on."""
HOPPER = 90
"""From here on a launch can start before the one before it ends."""
BLACKWELL = 100
"""From here on the same kernel takes more registers."""
THREE_PROGRAMS = 168
"""With so many registers, three programs of four warps share a multiprocessor. Older Tritons would take more."""
METHODS = ("unpack", "pipelined", "int8", "library")
"""Of a matmul: unpack and multiply in turn; load the next weights meanwhile; multiply codes; unpack for cuBLAS."""
_SLOW_F16 = (86, 89, 120, 121)
"""On these cards f16 products with f32 sums run at a quarter of int8's rate. On others they run at half."""
_MOST_PARTS, _LEAST_TURNS = 8, 4


class Matrices(NamedTuple):
    """Those of one launch."""

    layouts: Sequence[Layout]
    types: str
    gated: bool
    may_round: bool
    """Whether activations may be int8."""
    stacked: bool = False

    @property
    def rows(self) -> int:
        return sum(layout.rows for layout in self.layouts) // (1 + self.gated)

    @property
    def columns(self) -> int:
        return self.layouts[0].columns

    def shape(self, tokens: int) -> dict[str, Any]:
        flags = {"gated": self.gated, "int8": self.may_round, "stacked": self.stacked}
        return {"types": self.types, "rows": self.rows, "columns": self.columns, "tokens": tokens, **flags}


@record
class MatvecTile:
    int8: bool
    rows: int
    span: int
    """How many threads a program has. Each takes a slab, or a 128-bit load of floats, of every row at a time."""
    turns: int
    """How many such tiles of rows a program takes, one after another. It quantizes its token once for all."""
    early: bool
    """Whether its first weights load while the launch before still runs."""
    registers: int


@record
class MatmulTile:
    method: str
    tokens: int
    rows: int
    depth: int
    parts: int
    """How many programs share the columns."""
    warps: int
    stages: int
    stride: int
    """Of the prepared activations, whose rows are padded with zeros."""
    dot: str


def exact_dot(context: Context) -> str:
    return "tf32x3" if context.capability >= TENSOR_CORES else "ieee"


def overlaps(context: Context) -> bool:
    """Whether launches start before earlier ones end. Only the tile search, on a card, turns that on."""
    return context.capability >= HOPPER and context.bucket <= SMALL_BATCH and context.tuned("overlap", {}, on=0)[0] > 0


def matvec_tile(matrices: Matrices, tokens: int, context: Context) -> MatvecTile:
    layouts, int8 = matrices.layouts, matrices.may_round
    pieces = tiles(matrices.columns, SLAB if layouts[0].bits else 8)
    # More threads keep more loads in flight, so up to a quarter of them may idle.
    threads = next((n for n in (128, 64) if 3 * tiles(pieces, n) * n <= 4 * pieces), 32)
    if any(layout.packing for layout in layouts):
        rows = 4 if int8 else 2
    elif int8:
        rows = 16 if all(layout.bits <= 4 and not layout.book for layout in layouts) else 8
    else:
        rows = 4 if any(layout.bits for layout in layouts) else 8
    rows //= 1 + matrices.gated
    while rows > 4 and tokens * matrices.rows < ENOUGH_PROGRAMS * rows:
        rows //= 2
    # Weights that come early wait in registers beside all of the token, so only half as many fit.
    early = overlaps(context)
    turns = 2 if early and rows * (1 + matrices.gated) == 16 else 1
    usual = {"rows": rows // turns, "threads": threads, "turns": turns}
    rows, threads, turns = context.tuned("matvec", matrices.shape(tokens), **usual)
    is_one_pass = int8 and pieces <= threads
    is_full = is_one_pass and rows * (1 + matrices.gated) == 16 and context.capability < BLACKWELL
    registers = THREE_PROGRAMS * (is_full and turns == 1 and not early)  # any other would spill
    return MatvecTile(int8, rows, threads, turns if is_one_pass else 1, early, registers)


def matmul_tile(matrices: Matrices, tokens: int, dot: str, context: Context) -> MatmulTile:
    """A choice that these matrices rule out becomes the nearest that they allow."""
    method = _method(matrices, tokens, dot, context)
    height, rows, depth = _matmul_sizes(matrices, tokens, method, dot, context)
    programs = tiles(tokens, height) * tiles(matrices.rows, rows)
    splits = tokens <= 2 * SMALL_BATCH and not context.plain
    usual = {"method": method, "tokens": height, "rows": rows, "depth": depth}
    parts = min(2 * ENOUGH_PROGRAMS // programs, _MOST_PARTS, matrices.columns // depth // _LEAST_TURNS)
    usual["parts"] = max(parts, 1) if splits else 1
    usual["warps"] = 8 if height * rows >= (128 if dot == "f16" else 64) * 64 and method != "int8" else 4
    usual["stages"] = 3 if context.capability in (80, 90) else 2
    shape = matrices.shape(tokens) | {"dot": dot}
    method, height, rows, depth, parts, warps, stages = context.tuned("matmul", shape, **usual)
    method = method if method in methods_for(matrices, dot, context) else "unpack"
    depth, stride = SLAB if method == "int8" else depth, tiles(matrices.columns, 128) * 128
    launched = tiles(tokens, height) * sum(tiles(layout.rows, rows) for layout in matrices.layouts)
    parts = 1 if matrices.stacked or launched > Counters().length else max(parts, 1)
    parts = next(count for count in range(parts, 0, -1) if tiles(matrices.columns, depth) % count == 0)
    return MatmulTile(method, height, rows, depth, parts, warps, stages, stride, dot)


def methods_for(matrices: Matrices, dot: str, context: Context) -> list[str]:
    allowed = {
        "unpack": True,
        "pipelined": all(layout.bits for layout in matrices.layouts),  # Triton does as much for floats
        "int8": matrices.may_round and context.capability >= TENSOR_CORES,
        "library": dot == "f16" and not matrices.stacked,
    }
    return [method for method in METHODS if allowed[method]]


def _method(matrices: Matrices, tokens: int, dot: str, context: Context) -> str:
    if context.capability < TENSOR_CORES:
        wishes = ["library"]
    elif dot != "f16" or any(layout.packing for layout in matrices.layouts):
        wishes = []
    else:
        # With two scales to a slab, the work around int8 products outlasts the f16 ones. Several matrices spill.
        is_lean = len(matrices.layouts) == 1 and not matrices.layouts[0].halves
        wishes = [*["int8"] * (is_lean and tokens > 64 and context.capability in _SLOW_F16), "pipelined"]
    return next((wish for wish in wishes if wish in methods_for(matrices, dot, context)), "unpack")


def _matmul_sizes(matrices: Matrices, tokens: int, method: str, dot: str, context: Context) -> tuple[int, int, int]:
    """Turning a weight into a float costs as much as a hundred tokens' products with it, so tiles are tall."""
    if context.capability < TENSOR_CORES:
        return 16, 32, 32
    if dot != "f16":
        return 16 if tokens <= 16 else 64, 32 if matrices.gated else 64, 32
    if method == "int8":  # a slab for each thread, and each sum is held twice
        return 32 if matrices.gated else 64, 128, SLAB
    if tokens <= 64:
        return 16 if tokens <= 16 else 32 if tokens <= 32 else 64, 32, 128
    narrow = matrices.gated or tiles(tokens, 128) * tiles(matrices.rows, 128) < ENOUGH_PROGRAMS // 2
    # Either way each thread has one slab. With fewer slabs than threads, Triton shuffles them through shared memory.
    return (128, 64, 128) if narrow else (128, 128, 64)
