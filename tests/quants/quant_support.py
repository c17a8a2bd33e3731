"""Random blocks, and what the gguf package and llama.cpp make of them."""

from functools import cache

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, quants

from seamline.formats.codec import decode
from seamline.formats.gguf_header import TYPE_NUMBERS
from seamline.graph.dtypes import DTYPES

DECODABLE = [name for name, dtype in DTYPES.items() if dtype.encoded]
NOT_IN_GGUF = ("q1_0", "q2_0", "f8_e4m3")
"""For these the standard is Seamline's NumPy decoder, which a test holds to llama.cpp's."""


def ggml_type(name):
    return TYPE_NUMBERS[DTYPES[name]] if name in NOT_IN_GGUF else GGMLQuantizationType[name.upper()]


def dequantized(stored, name):
    if name in NOT_IN_GGUF:
        return decode(stored, DTYPES[name]).astype(np.float64)
    with np.errstate(all="ignore"):
        return quants.dequantize(stored, ggml_type(name)).astype(np.float64)


def random_blocks(name, *shape):
    pool, count = _pool(name), int(np.prod(shape)) // DTYPES[name].block_values
    return pool[np.random.default_rng(shape).integers(0, len(pool), count)].reshape(*shape[:-1], -1)


@cache
def _pool(name):
    """Blocks of random bytes: those whose values come out of about one size."""
    dtype, rng = DTYPES[name], np.random.default_rng(0)
    pool = rng.integers(0, 256, (max(2**19 // dtype.block_values, 4096), dtype.block_bytes), np.uint8)
    sizes = np.abs(dequantized(pool, name)).max(-1)
    typical = np.nanmedian(sizes) if name == "nvfp4" else 1
    pool = pool[(sizes > typical / 4) & (sizes < typical * 4)]
    assert len(pool) > 100
    return pool


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def tensors_of(path):
    return {tensor.name: tensor for tensor in GGUFReader(path).tensors}
