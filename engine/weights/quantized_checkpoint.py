"""Shows the tensors of an MXFP4 or FP8 checkpoint as those of the plain model: each joined with its scales."""

import re
import reprlib
from collections.abc import Mapping
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats.codec import decode
from ...formats.packed_floats import EXPONENT_TYPES, FP8_TYPES, byte_values, mxfp4_blocks
from ...graph.dtypes import F16, FLOATS, MXFP4
from ...graph.types import TensorType
from ...models.common.settings import Settings
from .weight_data import Bytes, Derived, FileWeight, transposed

Stored = Mapping[str, FileWeight]
Block = tuple[int, int]

_SCALE_ENDINGS = ("_scale_inv", "_scale")
"""After a weight's name. Both multiply."""
_ACTIVATION_SCALES = re.compile(r"[._](activation_scale|input_scale|input_scale_ub|output_scale|[qkv]_scale|kv_scale)$")
"""For engines that round activations and the cache to FP8 too."""


def with_scales_applied(tensors: Stored, config: Settings) -> Mapping[str, WeightData]:
    holder = config if "quantization_config" in config else config.section("text_config")
    if "quantization_config" not in holder:
        return tensors
    scheme = holder.section("quantization_config")
    match method := scheme.get("quant_method"):
        case "mxfp4":
            return _from_mxfp4(tensors, config.source)
        case "fp8" | "fbgemm_fp8" if scheme.get("expert_dtype", "fp8") == "fp8":
            return _from_fp8(tensors, _block(scheme, "weight_block_size"), config.source)
        case "compressed-tensors" if _is_plain_fp8(scheme):
            groups = scheme.section("config_groups")
            blocks = [_block(groups.section(name).section("weights"), "block_structure") for name in groups.values]
            return _from_fp8(tensors, next(filter(None, blocks), None), config.source)
    raise UnsupportedError(
        f"{config.source} is quantized in a format of another engine ({reprlib.repr(method)}); of checkpoints, only "
        "MXFP4 and FP8 weights are read. Use its GGUF, or the plain model with `quantize`."
    )


def _is_plain_fp8(scheme: Settings) -> bool:
    dense = scheme.section("sparsity_config").get("format", "dense") == "dense"
    return scheme.get("format") == "float-quantized" and dense and not scheme.get("transform_config")


def _block(scheme: Settings, key: str) -> Block | None:
    if key not in scheme:
        return None
    if not isinstance(sizes := scheme.get(key), list) or len(sizes) != 2:
        scheme.refuse(key, "a height and a width")
    return scheme.integer(key, layer=0), scheme.integer(key, layer=1)


def _from_mxfp4(tensors: Stored, source: str) -> dict[str, WeightData]:
    weights: dict[str, WeightData] = dict(tensors)
    for stem in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes, exponents = tensors[f"{stem}_blocks"], tensors.get(f"{stem}_scales")
        shape = codes.type.bounds
        if codes.type.dtype.name != "u8" or len(shape) != 4 or shape[-1] != 16 or not all(shape):
            raise _damaged(source, f"{stem}_blocks is {codes.type}, but must be u8[experts,rows,blocks,16]")
        if not exponents or exponents.type.dtype.name not in EXPONENT_TYPES or exponents.type.bounds != shape[:-1]:
            raise _damaged(source, f"{stem}_blocks needs {stem}_scales, with a byte for each of its blocks")
        del weights[f"{stem}_blocks"], weights[f"{stem}_scales"]
        # The plain checkpoint has these matrices with inputs first. A Source that transposes them gets the blocks back.
        weights[stem] = transposed(_mxfp4_weight(codes, exponents))
    return weights


def _mxfp4_weight(codes: FileWeight, exponents: FileWeight) -> WeightData:
    *stack, blocks = exponents.type.bounds

    def compute(start: int, stop: int) -> Bytes:
        span = slice(start * blocks, stop * blocks)
        joined = mxfp4_blocks(codes.stored.raw().reshape(-1, 16)[span], exponents.stored.raw().reshape(-1, 1)[span])
        return joined.reshape(-1, blocks * MXFP4.block_bytes)

    return Derived(TensorType(MXFP4, (*stack, blocks * MXFP4.block_values)), [codes, exponents], compute)


def _from_fp8(tensors: Stored, block: Block | None, source: str) -> dict[str, WeightData]:
    weights: dict[str, WeightData] = {name: w for name, w in tensors.items() if not _ACTIVATION_SCALES.search(name)}
    for name, codes in tensors.items():
        if codes.type.dtype.name not in FP8_TYPES or name not in weights:
            continue
        scale_name = next((name + ending for ending in _SCALE_ENDINGS if name + ending in weights), None)
        if scale_name is None:
            raise _damaged(source, f"{name} is {codes.type}, but has no {name}{_SCALE_ENDINGS[0]}")
        scales = tensors[scale_name]
        tile = _tile(codes.type, scales.type, block)
        if tile is None:
            raise _damaged(source, f"{scale_name} is {scales.type}, which does not suit {codes.type}")
        del weights[scale_name]
        weights[name] = _fp8_weight(codes, scales, tile)
    return weights


def _tile(weight: TensorType, scales: TensorType, block: Block | None) -> Block | None:
    """The rows and columns that share a scale: a block, a whole row, or a whole matrix."""
    readable = scales.dtype in FLOATS or scales.dtype.name in EXPONENT_TYPES
    if len(weight.bounds) < 2 or not all(weight.bounds) or not readable:
        return None
    *stack, height, width = weight.bounds
    if block and scales.bounds == (*stack, -(-height // block[0]), -(-width // block[1])):
        return block
    if scales.bounds in ((*stack, height, 1), (*stack, height)):
        return 1, width
    return (height, width) if prod(scales.bounds) == prod(stack) else None


def _fp8_weight(codes: FileWeight, scales: FileWeight, tile: Block) -> WeightData:
    """In f16, which rounds the products 128 times more finely than E4M3 rounded the weights."""
    *stack, height, width = codes.type.bounds

    def compute(start: int, stop: int) -> Bytes:
        matrices, rows = np.divmod(np.arange(start, stop), height)
        grid = _scale_values(scales).reshape(prod(stack), -(-height // tile[0]), -1)
        factors = grid[matrices, rows // tile[0]][:, np.arange(width) // tile[1]]
        values = byte_values(codes.type.dtype.name)[codes.stored.raw().reshape(-1, width)[start:stop]]
        with np.errstate(all="ignore"):  # a damaged scale is reported later, by its tensor or in the logits
            return np.ascontiguousarray(values * factors, np.float16).view(np.uint8)

    return Derived(TensorType(F16, codes.type.shape), [codes, scales], compute)


def _scale_values(scales: FileWeight) -> NDArray[np.float32]:
    stored, dtype = scales.stored.raw(), scales.type.dtype
    return decode(stored, dtype) if dtype in FLOATS else byte_values(dtype.name)[stored]


def _damaged(source: str, fault: str) -> ModelFileError:
    return ModelFileError(f"In {source}, the tensor {fault}. Download the model again.")
