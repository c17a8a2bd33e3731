"""Random weights of any type. They are drawn in runs from a pool, which is far quicker than quantizing them all."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from seamline.formats.codec import decode, encode
from seamline.formats.quants import BLOCK_FORMATS, PACKED_FORMATS, Piece
from seamline.graph import dtypes

from .tensors import Dims

RUN = 256
_POOL_RUNS = 1 << 14
_DEVIATION = 0.02
_TRIAL_SCALE = 1e-3


def random_matrix(dtype: dtypes.DType, dims: Dims, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Its stored bytes, drawn as those of a file are."""
    return drawn(run_pool(dtype, rng), dims, rng)


def drawn(pool: NDArray[np.uint8], dims: Dims, rng: np.random.Generator) -> NDArray[np.uint8]:
    return pool[rng.integers(0, _POOL_RUNS, prod(dims) // RUN)]


def run_pool(dtype: dtypes.DType, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Valid runs of weights with a mean near 0 and a deviation near 0.02, one to a row."""
    if dtype.block_values <= 32 and dtype != dtypes.IQ4_NL:
        return encode(rng.normal(0, _DEVIATION, (_POOL_RUNS, RUN)).astype(np.float32), dtype)
    # The gguf package cannot quantize to the others, so take random bits and set the scales.
    pool = rng.integers(0, 256, (_POOL_RUNS, dtype.nbytes(RUN)), np.uint8)
    blocks = pool.reshape(-1, dtype.block_bytes)
    if dtype == dtypes.NVFP4:
        blocks[:, :4] = rng.integers(2, 6, (len(blocks), 4))
        return pool
    scales = rng.choice([-_TRIAL_SCALE, _TRIAL_SCALE], len(blocks))
    _set_scales(blocks, dtype, scales)
    _set_scales(blocks, dtype, scales * _DEVIATION / decode(pool[:64], dtype).std())
    return pool


def _set_scales(blocks: NDArray[np.uint8], dtype: dtypes.DType, scales: NDArray[np.float64]) -> None:
    """A minimum is set to the middle of the codes."""
    if form := BLOCK_FORMATS.get(dtype):
        both = zip(form.factors.values(), (scales, scales * ((1 << form.codes.bits) - 1) / 2), strict=False)
        factors = {(Piece(factor.byte, 0, 16),): values for factor, values in both}
    for pieces, values in factors.items() if form else [(PACKED_FORMATS[dtype].scale, scales)]:
        bits = values.astype(np.float16).view(np.uint16)
        for byte, shift, count in pieces:
            if count == 16:
                blocks[:, byte : byte + 2] = bits[:, None].view(np.uint8)
            else:
                blocks[:, byte] = blocks[:, byte] & (1 << shift) - 1 | (bits & (1 << count) - 1) << shift
                bits >>= count
