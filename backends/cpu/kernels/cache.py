"""How a page of the cache lies in memory, head by head, and the kernel that writes it.

Keys are transposed, [head size, cells], so that lanes run over positions; a quantized block of them is the cells'
scales, then one row of cells per byte of codes. Values are [cells, head size], in ggml's own blocks. Latent
attention has only keys, whose first dimensions are turned into values as they are read.
"""

from collections.abc import Iterator, Sequence

from ....graph.dtypes import F16, F32, Q8_0, DType
from ....graph.ops import PAGE_CELLS
from ....graph.record import record
from ..dsl import (
    Bytes,
    Index,
    Ints,
    Kernel,
    Pointer,
    Value,
    Work,
    f32,
    i8,
    i32,
    i64,
    loop,
    narrow_to_f16,
    stack,
    target,
    transpose,
    u8,
    u16,
    unrolled,
    widen_f16,
)
from .encode import BLOCK, quantize_block, store_block
from .rows import Heads, pieces
from .unpack import load_floats

TURN = 4
"""How many dimensions of keys, or cells of values, go through one turn of an inner loop."""


@record
class CacheShape:
    dtype: DType
    heads: int
    head_size: int

    @property
    def row_bytes(self) -> int:
        return self.dtype.nbytes(self.head_size)

    @property
    def head_bytes(self) -> int:
        return PAGE_CELLS * self.row_bytes

    def key_offset(self, dim: Value) -> Value:
        """In a page, of the block that begins at this dimension."""
        return dim // self.dtype.block_values * (PAGE_CELLS * self.dtype.block_bytes)

    def head_of(self, cache: Pointer, page: Value, head: Value) -> Pointer:
        return cache + (page.to(i64) * self.heads + head) * self.head_bytes


def key_rows(shape: CacheShape, page: Pointer, cells: Sequence[Index]) -> Iterator[tuple[Value, bool, Sequence[Value]]]:
    """Loops over a head's dimensions. Gives each, whether it begins a turn of the loop, and a vector of keys from
    each of `cells` onward."""
    dtype, lanes = shape.dtype, target().lanes
    if not dtype.quantized:
        for dim, begins in unrolled(0, shape.head_size, TURN):
            row = page + dim * (PAGE_CELLS * dtype.block_bytes)
            yield dim, begins, [load_floats(row + cell * dtype.block_bytes, dtype, lanes) for cell in cells]
        return
    for index in loop(shape.head_size // BLOCK):
        block = page + index * (PAGE_CELLS * dtype.block_bytes)
        scales = [load_floats(block + cell * 2, F16, lanes) for cell in cells]
        for first in range(0, BLOCK, dtype.block_bytes - 2):
            for byte, begins in unrolled(0, dtype.block_bytes - 2, TURN):
                codes = [_codes(block + (byte + 2) * PAGE_CELLS + cell, dtype, lanes, first > 0) for cell in cells]
                yield index * BLOCK + first + byte, begins, [c * scale for c, scale in zip(codes, scales, strict=True)]


def load_values(shape: CacheShape, row: Pointer, start: int, count: int) -> Value:
    dtype = shape.dtype
    if not dtype.quantized:
        return load_floats(row + start * dtype.block_bytes, dtype, count)
    block = row + start // BLOCK * dtype.block_bytes
    upper, byte = divmod(start % BLOCK, dtype.block_bytes - 2)
    return _codes(block + 2 + byte, dtype, count, upper > 0) * widen_f16(block.view(u16)[0].broadcast(count))


def widen_page(shape: CacheShape, page: Pointer, into: Pointer, *, transposed: bool) -> None:
    """Write the page as an f32 cache would hold it."""
    lanes = target().lanes
    if transposed:
        cells = range(0, PAGE_CELLS, lanes)
        for dim, _, keys in key_rows(shape, page, cells):
            for cell, vector in zip(cells, keys, strict=True):
                into[dim * PAGE_CELLS + cell] = vector
        return
    for row in loop(PAGE_CELLS):
        for start, count in pieces(shape.head_size, lanes):
            into[row * shape.head_size + start] = load_values(shape, page + row * shape.row_bytes, start, count)


def widen_latents(shape: CacheShape, block: Pointer, start: int, count: int, into: Pointer) -> None:
    """Write `count` dimensions of a page of keys as an f32 cache of values would hold them.

    They begin `start` dimensions after `block`, which points at a whole block of them.
    """
    dtype, lanes = shape.dtype, target().lanes

    def key_row(dim: int, cell: Value) -> Value:
        if not dtype.quantized:
            return load_floats(block + (cell + dim * PAGE_CELLS) * dtype.block_bytes, dtype, lanes)
        own = block + dim // BLOCK * PAGE_CELLS * dtype.block_bytes
        upper, byte = divmod(dim % BLOCK, dtype.block_bytes - 2)
        codes = _codes(own + (byte + 2) * PAGE_CELLS + cell, dtype, lanes, upper > 0)
        return codes * load_floats(own + cell * 2, F16, lanes)

    for cell in loop(0, PAGE_CELLS, lanes):
        for first, dims in pieces(count, lanes):
            square = transpose([key_row(start + first + min(dim, dims - 1), cell) for dim in range(lanes)])
            for row, vector in enumerate(square):
                into[(cell + row) * count + first] = vector.shuffle(range(dims))


def _codes(source: Pointer, dtype: DType, count: int, upper_nibble: bool) -> Value:
    if dtype == Q8_0:
        return source.view(i8).load(count).to(i32).to(f32)
    packed = source.load(count).to(i32)
    return ((packed >> 4 if upper_nibble else packed & 15) - 8).to(f32)


@Kernel
def write_rows(work: Work, cache: Bytes, rows: Heads, slots: Ints, *, shape: CacheShape, transposed: bool) -> None:
    """A unit is one token."""
    for token in work.units():
        for head in loop(shape.heads):
            write_head(shape, cache, slots[token], head, rows.at(token, head), transposed)


def write_head(shape: CacheShape, cache: Pointer, slot: Value, head: Value, row: Pointer, transposed: bool) -> None:
    page = shape.head_of(cache, slot // PAGE_CELLS, head)
    (_write_key if transposed else _write_value)(shape, page, slot.to(i64) % PAGE_CELLS, row)


def _write_key(shape: CacheShape, page: Pointer, cell: Value, row: Pointer) -> None:
    dtype = shape.dtype
    if not dtype.quantized:
        element = f32 if dtype == F32 else u16
        narrowed, column = stack(element, shape.head_size), page.view(element) + cell
        _write_value(shape, narrowed.view(u8), i64(0), row)
        for dim, _ in unrolled(0, shape.head_size, 2 * TURN):
            column[dim * PAGE_CELLS] = narrowed[dim]
        return
    for index in loop(shape.head_size // BLOCK):
        block = page + index * (PAGE_CELLS * dtype.block_bytes)
        scale, codes = quantize_block((row + index * BLOCK).load(BLOCK), dtype)
        block.view(u16)[cell] = scale
        for byte in range(len(codes)):
            block[cell + (byte + 2) * PAGE_CELLS] = codes[byte]


def _write_value(shape: CacheShape, page: Pointer, cell: Value, row: Pointer) -> None:
    dtype, stored = shape.dtype, page + cell * shape.row_bytes
    if dtype.quantized:
        for index in loop(shape.head_size // BLOCK):
            store_block((row + index * BLOCK).load(BLOCK), dtype, stored + index * dtype.block_bytes)
        return
    for start, count in pieces(shape.head_size, target().lanes):
        values = (row + start).load(count)
        values = values if dtype == F32 else narrow_to_f16(values)
        stored.view(values.element)[start] = values
