"""Looks up rows of a matrix. A unit is one row of the result."""

from ..bit_fields import QUADS, SLAB
from ..dsl import Int, Ints, Kernel, Pointer, Value, Work, f32, fma, i32, i64, join, loop, target, u8, u32, vector_loop
from ..layout import Layout
from .matmul import Spread, Stored, Weights
from .rows import Matrix
from .unpack import Block, code_range, load_floats


@Kernel
def take_rows(work: Work, table: Matrix, width: Int, rows: Ints, out: Matrix) -> None:
    for index in work.units():
        row, result = table.row(rows[index].to(i64)), out.row(index)
        for offset, mask in vector_loop(width):
            (result + offset).store((row + offset).load(target().lanes, mask), mask)


@Kernel
def take_weight_rows(
    work: Work, weights: Weights, width: Int, rows: Ints, out: Matrix, *, stored: Stored, listed: bool
) -> None:
    """Reads the bands that matmul uses, so that a tied embedding is held once. Without `listed`, every row."""
    layout = stored.layout
    for index in work.units():
        row, result = rows[index].to(i64) if listed else index % weights.rows, out.row(index)
        matrix = weights if listed else weights.expert(index // weights.rows)
        band = matrix.bands(stored, width, Spread(row // layout.band_rows, i64(0), i64(1)), work.thread).start
        lane = row % layout.band_rows
        for block in loop(width // layout.dtype.block_values):
            start = band + block * layout.block_bytes
            if layout.dtype.quantized:
                _decode_lane(layout, start, lane, result + block * layout.dtype.block_values)
            else:
                result[block] = load_floats(start + lane * layout.dtype.block_bytes, layout.dtype, None)


def _decode_lane(layout: Layout, start: Pointer, row: Value, result: Pointer) -> None:
    block, lane = Block(layout, start, row // layout.lanes), row % layout.lanes
    for index in loop(layout.slabs):
        slab = block.slab(index)
        per_group = QUADS // len(slab.scales)
        for group, scale in enumerate(slab.scales):
            quads = [slab.quads[group * per_group + quad] for quad in range(per_group)]
            codes = join([quad.view(u32)[lane].view(u8) for quad in quads]).to(i32)
            values = fma(
                (codes - code_range(layout)[0]).to(f32), scale[lane], slab.offsets[group][lane] if slab.offsets else 0.0
            )
            (result + (index * SLAB + group * len(values))).store(values)
