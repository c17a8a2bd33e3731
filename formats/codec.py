"""Stored bytes to floats and back, in NumPy. The `gguf` package defines each quant type that it has."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..graph import dtypes
from ..graph.dtypes import DType
from .packed_floats import byte_values, nearest_e4m3
from .quants import BLOCK_FORMATS, BlockFormat

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType

_CHUNK_VALUES = 1 << 21
_INFINITIES = {dtypes.F32: 0x7F800000, dtypes.F16: 0x7C00, dtypes.BF16: 0x7F80, dtypes.F8_E4M3: 0x7F}
"""Or a NaN, in a type that has no infinity."""
_NAN_EXPONENT = 255


def decode(stored: NDArray[np.uint8], dtype: DType) -> NDArray[np.float32]:
    """Rows of bytes, along the last axis, as rows of f32."""
    match dtype:
        case dtypes.F32:
            return stored.view(np.float32)
        case dtypes.F16:
            return stored.view(np.float16).astype(np.float32)
        case dtypes.BF16:
            return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        case dtypes.F8_E4M3:
            return byte_values(dtype.name)[stored]
        case dtypes.Q1_0 | dtypes.Q2_0:
            return _scaled_codes(stored, BLOCK_FORMATS[dtype])
    from gguf import quants

    with np.errstate(all="ignore"):  # a damaged scale is reported later, by its tensor or in the logits
        return np.asarray(quants.dequantize(np.ascontiguousarray(stored), _ggml_type(dtype)), np.float32)


def _scaled_codes(stored: NDArray[np.uint8], form: BlockFormat) -> NDArray[np.float32]:
    """For blocks that start with their only scale, and whose codes each lie in one piece."""
    blocks, codes = stored.reshape(*stored.shape[:-1], -1, form.dtype.block_bytes), form.codes
    places, shifts, _ = np.array([piece for (piece,) in codes.pieces], np.uint8).T
    values = (blocks.take(places, -1) >> shifts & (1 << codes.bits) - 1).view(np.int8) * codes.step - codes.zero
    scales = decode(np.ascontiguousarray(blocks[..., :2]), dtypes.F16)
    with np.errstate(all="ignore"):
        return np.asarray(values * scales, np.float32).reshape(*stored.shape[:-1], -1)


def encode(values: NDArray[np.float32], dtype: DType) -> NDArray[np.uint8]:
    """The inverse of `decode`, for the float types and the quant types with blocks of 32."""
    values = np.ascontiguousarray(values, np.float32)
    match dtype:
        case dtypes.F32:
            return values.view(np.uint8)
        case dtypes.F16:
            return values.astype(np.float16).view(np.uint8)
        case dtypes.F8_E4M3:
            return nearest_e4m3(values)
    from gguf import quants

    return np.asarray(quants.quantize(values, _ggml_type(dtype))).view(np.uint8)


def all_finite(stored: NDArray[np.uint8], dtype: DType) -> bool:
    """For rows of a type that Seamline writes, whose factors are f16 but for MXFP4's. Integers are always finite."""
    if dtype == dtypes.MXFP4:
        return bool((stored.reshape(-1, dtype.block_bytes)[:, 0] < _NAN_EXPONENT).all())
    if form := BLOCK_FORMATS.get(dtype):
        blocks = stored.reshape(-1, dtype.block_bytes)
        factors = (blocks[:, factor.byte : factor.byte + 2] for factor in form.factors.values())
        return all(all_finite(factor, dtypes.F16) for factor in factors)
    if dtype not in _INFINITIES:
        return True
    infinity = _INFINITIES[dtype]
    return bool((stored.view(f"<u{dtype.block_bytes}") & infinity).max() < infinity)


@cache
def _ggml_type(dtype: DType) -> "GGMLQuantizationType":
    from gguf import GGMLQuantizationType

    return GGMLQuantizationType[dtype.name.upper()]


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of a matrix's rows, each a few MiB once decoded."""
    step = max(_CHUNK_VALUES // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
