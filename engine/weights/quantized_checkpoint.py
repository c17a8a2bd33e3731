"""Shows the tensors of an MXFP4, NVFP4 or FP8 checkpoint as those of the plain model: each joined with its scales."""

import re
import reprlib
from collections.abc import Mapping
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats.codec import decode
from ...formats.packed_floats import EXPONENT_TYPES, FP8_TYPES, byte_values, fp4_blocks
from ...graph.dtypes import F8_E4M3, F16, F32, FLOATS, MXFP4, NVFP4, DType
from ...graph.types import TensorType
from ...models.common.settings import Settings
from .weight_data import Bytes, Derived, FileWeight, transposed

Stored = Mapping[str, FileWeight]
Block = tuple[int, int]

_SCALE_ENDINGS = ("_scale_inv", "_scale")
"""After a weight's name. Both multiply."""
_ACTIVATION_SCALES = re.compile(r"[._]((activation|input|input_global|output|[qkv]|kv)_scale|input_scale_ub)$")
"""For engines that round activations and the cache to FP8 or FP4 too."""
_MODELOPT_ALGORITHMS = ("FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
_COMPRESSED_FORMATS = ("float-quantized", "nvfp4-pack-quantized")
_NVFP4_GROUP, _MXFP8_GROUP = 16, 32


def with_scales_applied(tensors: Stored, config: Settings) -> Mapping[str, WeightData]:
    holder = config if "quantization_config" in config else config.section("text_config")
    if "quantization_config" not in holder:
        return _by_their_companions(tensors, config.source)
    scheme = holder.section("quantization_config")
    match method := scheme.get("quant_method"):
        case "mxfp4":
            return _from_mxfp4(tensors, config.source)
        case "fp8" | "mxfp8" | "fbgemm_fp8" if scheme.get("expert_dtype", "fp8") == "fp8":
            return _from_fp8(tensors, _block(scheme, "weight_block_size"), config.source)
        case "modelopt" | "modelopt_mixed" if scheme.get("quant_algo") in _MODELOPT_ALGORITHMS:
            return _from_nvfp4_and_fp8(tensors, None, config.source)
        case "compressed-tensors" if _has_plain_floats(scheme):
            groups = scheme.section("config_groups")
            blocks = [_block(groups.section(name).section("weights"), "block_structure") for name in groups.values]
            return _from_nvfp4_and_fp8(tensors, next(filter(None, blocks), None), config.source)
    raise UnsupportedError(
        f"{config.source} is quantized in a format of another engine ({reprlib.repr(method)}); of checkpoints, only "
        "MXFP4, NVFP4 and FP8 weights are read. Use its GGUF, or the plain model with `quantize`."
    )


def _has_plain_floats(scheme: Settings) -> bool:
    groups, formats = scheme.section("config_groups"), [scheme.get("format")]
    if formats == ["mixed-precision"]:
        formats = [groups.section(name).get("format") for name in groups.values]
    dense = scheme.section("sparsity_config").get("format", "dense") == "dense"
    return all(each in _COMPRESSED_FORMATS for each in formats) and dense and not scheme.get("transform_config")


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
        weights[stem] = transposed(_fp4_weight(codes, exponents, MXFP4))
    return weights


def _fp4_weight(codes: FileWeight, scales: FileWeight, dtype: DType) -> WeightData:
    *stack, groups = scales.type.bounds
    in_block = dtype.block_bytes - dtype.block_values // 2
    blocks = groups // in_block

    def compute(start: int, stop: int) -> Bytes:
        span = slice(start * blocks, stop * blocks)
        own = codes.stored.raw().reshape(-1, in_block, dtype.block_values // in_block // 2)[span]
        return fp4_blocks(own, scales.stored.raw().reshape(-1, in_block)[span]).reshape(-1, blocks * dtype.block_bytes)

    return Derived(TensorType(dtype, (*stack, blocks * dtype.block_values)), [codes, scales], compute)


def _from_nvfp4_and_fp8(tensors: Stored, block: Block | None, source: str) -> dict[str, WeightData]:
    """ModelOpt's scale for the whole matrix multiplies it. That of compressed-tensors divides it."""
    others, weights = dict(tensors), dict[str, WeightData]()
    for name, codes in tensors.items():
        if codes.type.dtype.name != "u8" or not name.endswith((".weight", ".weight_packed")):
            continue
        stem, shape, divides = name.rpartition(".")[0], codes.type.bounds, name.endswith("_packed")
        names = f"{stem}.weight_scale", f"{stem}.weight_global_scale" if divides else f"{stem}.weight_scale_2"
        groups, whole = (others.pop(each, None) for each in names)
        _require_nvfp4_rows(codes, 2, name, source)
        if not groups or groups.type != TensorType(F8_E4M3, _nvfp4_groups(shape)):
            raise _damaged(source, f"{name} needs {names[0]}, with an E4M3 for each {_NVFP4_GROUP} of its weights")
        if not whole or whole.type.dtype not in FLOATS or prod(whole.type.bounds) != 1:
            raise _damaged(source, f"{name} needs {names[1]}, a single float")
        del others[name]
        weights[f"{stem}.weight"] = _fp4_weight(codes, groups, NVFP4)
        weights[f"{stem}.scale"] = _matrix_scales(whole, -1 if divides else 1)
    return _from_fp8(others, block, source) | weights


def _by_their_companions(tensors: Stored, source: str) -> Mapping[str, WeightData]:
    """Stacks of experts that the config is silent about: MXFP8, or NVFP4 whose scale is `amax` over a denominator."""
    if not any(
        weight.type.dtype.name in ("u8", *FP8_TYPES) and f"{n}_scale" in tensors for n, weight in tensors.items()
    ):
        return tensors
    others, weights = dict(tensors), dict[str, WeightData]()
    for name, codes in tensors.items():
        if codes.type.dtype.name != "u8" or f"{name}_amax" not in tensors:
            continue
        names, shape = [name + end for end in ("_scale", "_amax", "_outer_scale_denominator")], codes.type.bounds
        _require_nvfp4_rows(codes, 3, name, source)
        wanted = [TensorType(F8_E4M3, _nvfp4_groups(shape)), TensorType(F32, shape[:1]), TensorType(F32, (1,))]
        for companion, kind in zip(names, wanted, strict=True):
            if companion not in tensors or tensors[companion].type != kind:
                raise _damaged(source, f"{name} needs {companion}, as {kind}")
        _, groups, largest, denominator = map(others.pop, (name, *names))
        weights[name] = _fp4_weight(codes, groups, NVFP4)
        weights[f"{name}.scale"] = _matrix_scales(largest, over=denominator)
    return _from_fp8(others, None, source) | weights


def _require_nvfp4_rows(codes: FileWeight, rank: int, name: str, source: str) -> None:
    if len(shape := codes.type.bounds) != rank or not all(shape) or 2 * shape[-1] % NVFP4.block_values:
        raise UnsupportedError(
            f"In {source}, the tensor {name} is {codes.type}, but Seamline reads NVFP4 only as matrices whose "
            f"rows are a multiple of {NVFP4.block_values} long. Use the plain model with `quantize`."
        )


def _nvfp4_groups(codes: tuple[int, ...]) -> tuple[int, ...]:
    return *codes[:-1], 2 * codes[-1] // _NVFP4_GROUP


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
        beside = f"{name.removesuffix('.weight')}.scale"
        if codes.type.dtype == F8_E4M3 and tile == codes.type.bounds[-2:] and beside not in tensors:
            weights[beside] = _matrix_scales(scales)
        else:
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
    if scales.dtype.name in EXPONENT_TYPES and scales.bounds == (*stack, height, width / _MXFP8_GROUP):
        return 1, _MXFP8_GROUP
    if scales.bounds in ((*stack, height, 1), (*stack, height)):
        return 1, width
    return (height, width) if prod(scales.bounds) == prod(stack) else None


def _fp8_weight(codes: FileWeight, scales: FileWeight, tile: Block) -> WeightData:
    """In f16, which rounds the products 128 times more finely than E4M3 rounded the weights."""
    *stack, height, width = codes.type.bounds

    def compute(start: int, stop: int) -> Bytes:
        matrices, rows = np.divmod(np.arange(start, stop), height)
        grid = scales.stored.raw().reshape(prod(stack), -(-height // tile[0]), -1)
        factors = _scale_values(scales, grid[matrices, rows // tile[0]])[:, np.arange(width) // tile[1]]
        values = byte_values(codes.type.dtype.name)[codes.stored.raw().reshape(-1, width)[start:stop]]
        with np.errstate(all="ignore"):  # a damaged scale is reported later, by its tensor or in the logits
            return np.ascontiguousarray(values * factors, np.float16).view(np.uint8)

    return Derived(TensorType(F16, codes.type.shape), [codes, scales], compute)


def _matrix_scales(scales: FileWeight, power: int = 1, over: FileWeight | None = None) -> WeightData:
    """As GGUF's `.scale`, beside weights that stay as they are."""

    def compute(start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):
            values = _scale_values(scales).reshape(1, -1) ** power
            return (values / _scale_values(over) if over else values).view(np.uint8)

    return Derived(TensorType(F32, (prod(scales.type.bounds),)), [scales], compute)


def _scale_values(scales: FileWeight, part: Bytes | None = None) -> NDArray[np.float32]:
    stored, dtype = scales.stored.raw() if part is None else part, scales.type.dtype
    return decode(stored, dtype) if dtype in FLOATS else byte_values(dtype.name)[stored]


def _damaged(source: str, fault: str) -> ModelFileError:
    return ModelFileError(f"In {source}, the tensor {fault}. Download the model again.")
