"""The small floats of quantized checkpoints, which safetensors files hold apart from their scales."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

FP8_TYPES = ("f8_e4m3", "f8_e5m2")
EXPONENT_TYPES = ("u8", "f8_e8m0")
"""A scale of one of these types is a power of two."""


@cache
def byte_values(type_name: str) -> NDArray[np.float32]:
    """The number that each byte stands for."""
    codes = np.arange(256)
    if type_name in EXPONENT_TYPES:
        values = np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    elif type_name == "f8_e5m2":  # the upper byte of an f16
        values = (codes << 8).astype(np.uint16).view(np.float16)
    else:
        exponent, fraction = codes >> 3 & 15, codes & 7
        sizes = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
        values = np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -sizes, sizes))
    return values.astype(np.float32)


def nearest_e4m3(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """As ggml rounds: a tie goes to the even code, and what is too large to ±448."""
    sizes = byte_values("f8_e4m3")[:127]
    low, high = (np.searchsorted((sizes[:-1] + sizes[1:]) / 2, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(low & 1, high, low) | np.signbit(values) << 7
    return np.where(np.isnan(values), 127, codes).astype(np.uint8)


def fp4_blocks(codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """GGUF's blocks of MXFP4 or NVFP4, from a checkpoint's codes [n, groups, bytes] and scales [n, groups].

    There a byte holds two neighbours. Here it holds a value from each half of its group, and the scales come first.
    """
    first, second = np.split(codes, 2, -1)
    pairs = np.stack([first & 15 | second << 4, first >> 4 | second & 240], -1)
    return np.concatenate([scales, pairs.reshape(len(codes), -1)], -1)
