"""Stores floats as another type, for caches and for weights. Blocks of 32 get the bytes that ggml gives them."""

from functools import reduce
from operator import add

from ....formats.quants import BLOCK_FORMATS, BlockFormat
from ....graph.dtypes import BF16, F16, FLOATS, Q5_0, Q5_1, Q8_0, DType
from ..dsl import (
    Bytes,
    Kernel,
    Pointer,
    Value,
    Work,
    f32,
    fold,
    i32,
    intrinsic,
    maximum,
    minimum,
    narrow_to_f16,
    select,
    u8,
    u16,
    u32,
)
from .activations import largest_size
from .fields import write_integers
from .scale_search import encode_searched, inverse
from .unpack import load_floats

BLOCK = 32


def quantize_block(values: Value, dtype: DType) -> tuple[Value, Value]:
    """The bits of the f16 scale, and the codes as bytes. Q4_0's codes i and i + 16 share one."""
    if dtype == Q8_0:
        scale = largest_size(values) / 127.0
        return narrow_to_f16(scale), _rounded(values * inverse(scale)).to(u8)
    scale, codes = _around_zero(values, zero=8)
    low, high = codes.parts(BLOCK // 2)
    return narrow_to_f16(scale), low | high << 4


def _around_zero(values: Value, zero: int) -> tuple[Value, Value]:
    """The first value of the largest size gets code 0."""
    size = largest_size(values)
    lane = fold(select(intrinsic("fabs", values).equals(size), i32(range(BLOCK)), BLOCK - 1), minimum)
    scale = intrinsic("copysign", size, values[lane]) / -zero
    return scale, minimum(_truncate(values * inverse(scale) + (zero + 0.5)), 2 * zero - 1).to(u8)


def store_block(values: Value, dtype: DType, block: Pointer) -> None:
    scale, codes = quantize_block(values, dtype)
    block.view(u16).store(scale)
    (block + 2).store(codes)


def _store_five_bits(values: Value, form: BlockFormat, block: Pointer) -> None:
    if form.minimum:
        low = fold(values, minimum)
        # A NaN may lose every comparison, so it comes in through the size.
        scale = (fold(values, maximum) - low) / 31.0 + largest_size(values) * 0.0
        codes = _truncate((values - low) * inverse(scale) + 0.5).to(u8)
        (block + form.minimum.byte).view(u16).store(narrow_to_f16(low))
    else:
        scale, codes = _around_zero(values, form.codes.zero)
    block.view(u16).store(narrow_to_f16(scale))
    write_integers(block, (form.codes, codes))


def _store_few_bits(start: Pointer, source_type: DType, form: BlockFormat, block: Pointer) -> None:
    """One bit is a sign, and its scale the mean size. Two bits are -1, 0 or 1, and their scale the largest size."""
    values = load_floats(start, source_type, form.dtype.block_values)
    if form.codes.bits == 1:
        sizes = intrinsic("fabs", values)
        scale = reduce(add, (sizes[n] for n in range(len(sizes)))) / len(sizes)  # in ggml's order, for its bytes
        codes = select(values >= 0, u8(1, len(values)), 0)
    else:
        scale = largest_size(values)
        codes = (_rounded(values * inverse(scale)) + 1).to(u8)
    block.view(u16).store(narrow_to_f16(scale))
    write_integers(block, (form.codes, codes))


def _narrowed(values: Value, dtype: DType) -> Value:
    if dtype == BF16:
        bits = values.view(u32)
        nearest_even = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        return select(bits & 0x7FFFFFFF > 0x7F800000, bits >> 16 | 0x40, nearest_even).to(u16)
    return narrow_to_f16(values) if dtype == F16 else values


def _rounded(values: Value) -> Value:
    """A tie goes away from zero."""
    return _truncate(values + intrinsic("copysign", 0.49999997, values))


def _truncate(values: Value) -> Value:
    """Casting a NaN would be undefined. It is the scale that carries one onward."""
    return maximum(f32(-128, values.lanes), minimum(f32(128, values.lanes), values)).to(i32)


def unit_values(dtype: DType) -> int:
    return max(dtype.block_values, BLOCK)


@Kernel
def encode_blocks(work: Work, source: Bytes, blocks: Bytes, *, source_type: DType, dtype: DType) -> None:
    """A unit is one block, or 32 floats."""
    count = unit_values(dtype)
    for index in work.units():
        start, block = source + index * source_type.nbytes(count), blocks + index * dtype.nbytes(count)
        if count > BLOCK:
            form = BLOCK_FORMATS[dtype]
            (encode_searched if form.group_scales else _store_few_bits)(start, source_type, form, block)
            continue
        values = load_floats(start, source_type, BLOCK)
        if dtype in FLOATS:
            block.store(_narrowed(values, dtype).view(u8))
        elif dtype in (Q5_0, Q5_1):
            _store_five_bits(values, BLOCK_FORMATS[dtype], block)
        else:
            store_block(values, dtype, block)
