"""Writes a shape as a GGUF file, in the types that a published file of some mix has."""

import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import cast

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFWriter, TokenType
from gguf import GGMLQuantizationType as Type

from seamline.formats.gguf_header import TENSOR_TYPES, TYPE_NUMBERS
from seamline.formats.gguf_writer import file_type
from seamline.formats.quants import BLOCK_FORMATS, PACKED_FORMATS
from seamline.graph import dtypes

from ..peer_cache import cached, whole_or_absent
from ..processes import BenchmarkError
from .catalog import SHAPES, Shape
from .random_weights import RUN, drawn, run_pool
from .tensors import Dims, block_dims, keys_of, tensor_dims

WEIGHT_TYPES = (*BLOCK_FORMATS, *PACKED_FORMATS, dtypes.F8_E4M3, dtypes.F16, dtypes.BF16, dtypes.F32)
MIXES = {each.name.upper(): TYPE_NUMBERS[each] for each in WEIGHT_TYPES} | {"Q4_K_M": Type.Q4_K}
"""The type of most matrices, by its number, as the gguf package lacks some. With experts, MXFP4 is theirs alone."""
_SCALED_MIXES = ("NVFP4", "F8_E4M3")
"""Their blocks' matrices have a `.scale` each, and the embedding is Q8_0."""

_ONES = dict.fromkeys(("norm", "norm_1", "norm_2", "_scale", "rope_freqs", "ssm_d"), (1.0, 1.0))
_SMALL_TENSORS = _ONES | {".scale": (0.5, 1.5), "ssm_a": (-0.2, -0.01), "ssm_conv1d": (-0.5, 0.5)}
_SMALL_TENSORS |= {"_clip": (1, 1), "_conv": (-0.5, 0.5), "_query": (-0.5, 0.5), "attn_rel_bias": (-0.2, 0.2)}
"""The ranges of values, by the end of the name. With these a state lasts for some tens of tokens."""


def shape_gguf(model: str, mix: str) -> Path:
    """A cached file with random weights."""
    return cached(f"shapes/{model}-{mix.upper()}.gguf", lambda path: write_shape(model, mix, path, fill=True))


def write_shape(model: str | Shape, mix: str, path: str | os.PathLike[str], fill: bool = False) -> None:
    """Without `fill` the weights are zero, and take no disk space where files may be sparse."""
    mix = mix.upper()
    if isinstance(model, str) and model not in SHAPES:
        raise BenchmarkError(f"There is no shape named {model}. Choose one of: {', '.join(SHAPES)}.")
    if mix not in MIXES:
        raise BenchmarkError(f"Shapes do not come in {mix}. Choose one of: {', '.join(MIXES)}.")
    shape = SHAPES[model] if isinstance(model, str) else model
    tensors = [_Tensor(name, dims, _stored_type(shape, mix, name, dims)) for name, dims in tensor_dims(shape)]
    for name, dims in [(each.name, each.dims) for each in tensors if mix in _SCALED_MIXES and each.kind == MIXES[mix]]:
        tensors.append(_Tensor(name.replace(".weight", ".scale"), dims[:-2] or (1,), Type.F32))
    if ragged := [each.dtype.name.upper() for each in tensors if each.dims[-1] % each.dtype.block_values]:
        raise BenchmarkError(f"This shape's rows are not whole {ragged[0]} blocks. Choose Q8_0 or MXFP4.")
    with whole_or_absent(Path(path)) as draft:
        _write_header(draft, shape, mix, tensors)
        _write_data(draft, shape, tensors, fill)


@dataclass(frozen=True)
class _Tensor:
    name: str
    dims: Dims
    kind: int

    @property
    def dtype(self) -> dtypes.DType:
        return TENSOR_TYPES[self.kind]

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(prod(self.dims))


def _range_of_small(name: str, dims: Dims) -> tuple[float, float] | None:
    """None for a matrix to multiply by."""
    zeros = (0, 0) if len(dims) == 1 or name.endswith(".bias") else None
    return next((bounds for end, bounds in _SMALL_TENSORS.items() if name.removesuffix(".weight").endswith(end)), zeros)


def _stored_type(shape: Shape, mix: str, name: str, dims: Dims) -> int:
    """The type that this tensor has in published files of this mix."""
    if _range_of_small(name, dims) or "ffn_gate_inp" in name or ".loop_" in name:
        return Type.F32
    if mix in _SCALED_MIXES and not name.startswith("blk."):
        return Type.Q8_0
    if mix == "MXFP4" and shape.count("expert_count") and "_exps" not in name:
        return Type.Q8_0
    if mix.startswith("Q") and name == "per_layer_model_proj.weight":
        return Type.BF16
    if mix.startswith("Q4") and (name.endswith("token_embd.weight") if shape.tied else name == "output.weight"):
        return Type.Q6_K
    if mix == "Q4_K_M" and "attn_qkv" in name and shape.architecture == "phi3":
        return Type.Q5_K
    if mix == "Q4_K_M" and any(part in name for part in ("attn_v.", "attn_qkv", "ffn_down")):
        place, count = int(name.split(".")[1]), shape.layers
        if shape.architecture in ("granitehybrid", "gemma4") and "attn_v" in name:  # only layers that have one count
            has_one = ["attn_v.weight" in block_dims(shape, layer) for layer in range(count)]
            place, count = sum(has_one[:place]), sum(has_one)
        if "ffn_down" in name and shape.count("loop.count"):  # it counts a layer in each pass
            count += (shape.count("loop.count") - 1) * (shape.count("loop.end") - shape.count("loop.start"))
        if place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2:
            return Type.Q8_0 if dims[-1] % RUN else Type.Q6_K
    return Type.Q5_0 if mix == "Q4_K_M" and dims[-1] % RUN else MIXES[mix]


def _write_header(path: Path, shape: Shape, mix: str, tensors: list[_Tensor]) -> None:
    writer = GGUFWriter(path, shape.architecture)
    writer.add_file_type(file_type("q3_k_s" if mix == "Q3_K" else mix.lower()))
    _add_hyperparameters(writer, shape)
    _add_vocabulary(writer, shape.vocab)
    for tensor in tensors:
        kind = cast(Type, tensor.kind)
        writer.add_tensor_info(tensor.name, tensor.dims, np.dtype(np.float32), tensor.nbytes, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _add_hyperparameters(writer: GGUFWriter, shape: Shape) -> None:
    for key, value in keys_of(shape).items():
        match value:
            case bool():
                writer.add_bool(f"{shape.architecture}.{key}", value)
            case int():
                writer.add_uint32(f"{shape.architecture}.{key}", value)
            case float():
                writer.add_float32(f"{shape.architecture}.{key}", value)
            case str():
                writer.add_string(f"{shape.architecture}.{key}", value)
            case list():
                writer.add_array(f"{shape.architecture}.{key}", value)


def _add_vocabulary(writer: GGUFWriter, size: int) -> None:
    """The smallest byte-level BPE that works: the 256 bytes, one merge and an end token, then padding."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_tokens = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    tokens = [*byte_tokens, "th", "<|endoftext|>"]
    end_token = len(tokens) - 1
    padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types([TokenType.NORMAL] * end_token + [TokenType.CONTROL] + [TokenType.UNUSED] * len(padding))
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(end_token)
    writer.add_eos_token_id(end_token)


def _write_data(path: Path, shape: Shape, tensors: list[_Tensor], fill: bool) -> None:
    rng, small_rng = np.random.default_rng(0), np.random.default_rng(1)
    pools = {kind: run_pool(TENSOR_TYPES[kind], rng) for kind in sorted({each.kind for each in tensors if fill})}
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        for tensor in tensors:
            end = file.seek(_aligned(end)) + tensor.nbytes
            if fill and (bounds := _range_of_small(tensor.name, tensor.dims)):
                file.write(small_rng.uniform(*bounds, tensor.dims).astype(np.float32).tobytes())
            elif fill:
                stored = drawn(pools[tensor.kind], tensor.dims, rng)
                if shape.uneven_routing and tensor.name.endswith("ffn_gate_inp.weight"):
                    rows = stored.view(np.float32).reshape(tensor.dims)
                    rows *= rng.lognormal(0, 0.5, (len(rows), 1))
                file.write(stored.data)
        file.truncate(_aligned(end))


def _aligned(offset: int) -> int:
    return offset + -offset % GGUF_DEFAULT_ALIGNMENT
