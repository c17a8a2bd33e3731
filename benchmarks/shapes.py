"""GGUF files with a published model's exact shapes and quant mix, but not its weights. llama.cpp opens them too.

python -m benchmarks.shapes qwq-32b Q4_K_M out.gguf              # all-zero weights: a sparse file, for planning
python -m benchmarks.shapes llama-3.2-1b Q4_K_M out.gguf --fill  # seeded random weights, for timing
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import cast

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFWriter, TokenType
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from seamline.formats.codec import encode
from seamline.formats.gguf_header import TENSOR_TYPES, TYPE_NUMBERS
from seamline.formats.gguf_writer import file_type
from seamline.graph import dtypes

from .peer_cache import cached, whole_or_absent
from .processes import BenchmarkError

Dims = tuple[int, ...]
Keys = Mapping[str, int | float | str | list[int]]


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    rope_base: float
    tied: bool = False
    norm_eps: float = 1e-5
    extra_keys: Keys = field(default_factory=dict)
    """`layers` leaves out the blocks that `nextn_predict_layers` adds."""
    global_kv_heads: int = 0
    """Of Gemma 4's layers without a window, if their keys serve as their values."""

    def count(self, key: str) -> int:
        value = self.extra_keys.get(key, 0)
        assert isinstance(value, int)
        return value

    def attends(self, layer: int) -> bool:
        if self.architecture == "granitehybrid":
            return layer % 10 == 5
        return layer >= self.layers or (layer + 1) % (self.count("full_attention_interval") or 1) == 0


def _state_keys(key_heads: int, key_size: int, value_heads: int, value_size: int) -> Keys:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": key_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_size,
    }


def delta_keys(key_heads: int, value_heads: int, size: int = 128, rope_dims: int = 64) -> Keys:
    """Of Qwen3.5's gated delta rule."""
    return {
        **_state_keys(key_heads, size, value_heads, size),
        "full_attention_interval": 4,
        "rope.dimension_count": rope_dims,
        "rope.dimension_sections": [11, 11, 10, 0],
    }


_PHI3_KEYS = {"rope.scaling.original_context_length": 4096, "attention.sliding_window": 2047}
_GEMMA_KEYS: dict[str, int | float | str] = {
    "attention.sliding_window": 1024,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 8.0,
}
_GRANITE_KEYS = {
    "expert_count": 32,
    "expert_used_count": 8,
    "attention.scale": 0.015625,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 6.0,
}
_GPT_OSS_KEYS: dict[str, int | float | str] = {
    "expert_count": 32,
    "expert_used_count": 4,
    "expert_feed_forward_length": 2880,
    "attention.sliding_window": 128,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
_A3B_KEYS = {
    **delta_keys(16, 32),
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
}
_GRANITE_H_KEYS = {
    **_state_keys(1, 128, 48, 64),
    "attention.scale": 0.0078125,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 6.0,
    "rope.scaling.finetuned": False,
}


def _latent_keys(head_size: int, value_size: int, used: int, shared: int, expert_width: int) -> Keys:
    return {
        "attention.kv_lora_rank": 512,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": head_size,
        "attention.value_length_mla": value_size,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_count": 64,
        "expert_used_count": used,
        "expert_shared_count": shared,
        "expert_feed_forward_length": expert_width,
    }


_V2_LITE_KEYS: Keys = {
    **_latent_keys(192, 128, used=6, shared=2, expert_width=1408),
    "attention.q_lora_rank": 0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
_GLM_FLASH_KEYS: Keys = {
    **_latent_keys(256, 256, used=4, shared=1, expert_width=1536),
    "attention.q_lora_rank": 768,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.8,
}


def _gemma4_keys(window: int, period: int, shared: int = 0, per_layer: int = 0) -> Keys:
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": period,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


_E2B_KEYS = _gemma4_keys(512, 5, shared=20, per_layer=256)
_A4B_KEYS = {**_gemma4_keys(1024, 6), "expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 704}
_INKLING_KEYS: Keys = {
    "attention.sliding_window": 1024,
    "attention.relative_length": 16,
    "attention.relative_extent": 1024,
    "attention.relative_clip": 8.0,
    "attention.qk_clip": 512**0.5,
    "attention.log_scale_floor": 8192,
    "attention.log_scale_alpha": 0.1,
    "activation.situ_beta": 4.0,
    "activation.situ_linear_beta": 25.0,
    "attn_res.block_size": 2,
    "shortconv.l_cache": 4,
    "expert_count": 32,
    "expert_used_count": 8,
    "expert_feed_forward_length": 1152,
    "expert_weights_scale": 8.0,
    "final_logit_softcapping": 30.0,
    "rope.dimension_count": 0,
    "loop.start": 2,
    "loop.end": 6,
    "loop.count": 3,
    "loop.gate_rank": 64,
}
_V2_LITE = Shape("deepseek2", 27, 2048, 10944, 16, 1, 576, 102400, 163840, 1e4, False, 1e-6, _V2_LITE_KEYS)
SHAPES = {
    "qwq-32b": Shape("qwen2", 64, 5120, 27648, 40, 8, 128, 152064, 40960, 1e6),
    "qwen3-32b": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960, 1e6, norm_eps=1e-6),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e6, tied=True, norm_eps=1e-6),
    "qwen3.5-0.8b": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320, 262144, 1e7, True, 1e-6, delta_keys(16, 16)),
    "qwen3.5-4b": Shape("qwen35", 32, 2560, 9216, 16, 4, 256, 248320, 262144, 1e7, True, 1e-6, delta_keys(16, 32)),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, False, 1e-6, _A3B_KEYS),
    "phi-3-mini": Shape("phi3", 32, 3072, 8192, 32, 32, 96, 32064, 4096, 1e4, extra_keys=_PHI3_KEYS),
    "gemma-3-12b": Shape(
        "gemma3", 48, 3840, 15360, 16, 8, 256, 262208, 131072, 1e6, tied=True, norm_eps=1e-6, extra_keys=_GEMMA_KEYS
    ),
    "gemma-4-e2b": Shape("gemma4", 35, 1536, 6144, 8, 1, 512, 262144, 131072, 1e6, True, 1e-6, _E2B_KEYS),
    "gemma-4-26b-a4b": Shape("gemma4", 30, 2816, 2112, 16, 8, 512, 262144, 262144, 1e6, True, 1e-6, _A4B_KEYS, 2),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, tied=True),
    "granite-1b-a400m": Shape(
        "granitemoe", 24, 1024, 512, 16, 8, 64, 49155, 4096, 1e4, tied=True, norm_eps=1e-6, extra_keys=_GRANITE_KEYS
    ),
    "granite-4.0-h-1b": Shape(
        "granitehybrid", 40, 1536, 4096, 12, 4, 128, 100352, 131072, 1e4, tied=True, extra_keys=_GRANITE_H_KEYS
    ),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 10240, 20, 1, 576, 154880, 202752, 1e6, extra_keys=_GLM_FLASH_KEYS),
    "deepseek-v2-lite": _V2_LITE,
    # Two ninths of its layers, and of its vocabulary, so that the head keeps its share of the time.
    "deepseek-v2-lite-6l": replace(_V2_LITE, layers=6, vocab=22784),
    # Inkling-2-Mini, with a third of its layers, of its core and of its vocabulary, and a quarter of its experts.
    "inkling-2-mini-8l": Shape(
        "inkling2_loop", 8, 2304, 1152, 24, 8, 128, 66688, 1 << 20, 1e4, False, 1e-6, _INKLING_KEYS
    ),
    # A third of the 20B's layers, so that two engines can hold it at once in 23 GiB.
    "gpt-oss-20b-8l": Shape("gpt-oss", 8, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, extra_keys=_GPT_OSS_KEYS),
}
MIXES: dict[str, int] = {
    "F32": Type.F32,
    "F16": Type.F16,
    "BF16": Type.BF16,
    "Q8_0": Type.Q8_0,
    "Q4_0": Type.Q4_0,
    "Q4_K_M": Type.Q4_K,
    "MXFP4": Type.Q8_0,
    **{each.name.upper(): TYPE_NUMBERS[each] for each in (dtypes.Q1_0, dtypes.Q2_0, dtypes.NVFP4, dtypes.F8_E4M3)},
}
"""The type of most matrices, by its number, as the gguf package lacks some. MXFP4 is for experts only."""
_SCALED_MIXES = ("NVFP4", "F8_E4M3")
"""Their blocks' matrices have a `.scale` each, and the embedding is Q8_0."""

_QWEN35 = ("qwen35", "qwen35moe")
_ONES = dict.fromkeys(("norm", "norm_1", "norm_2", "_scale", "rope_freqs", "ssm_d"), (1.0, 1.0))
_SMALL_TENSORS = _ONES | {".scale": (0.5, 1.5), "ssm_a": (-0.2, -0.01), "ssm_conv1d": (-0.5, 0.5)}
_SMALL_TENSORS |= {"_clip": (1, 1), "_conv": (-0.5, 0.5), "_query": (-0.5, 0.5), "attn_rel_bias": (-0.2, 0.2)}
"""The ranges of values, by the end of the name. With these a state lasts for some tens of tokens."""
_RUN = 256
"""Random weights are drawn in runs of this many, from a pool: that is far quicker than quantizing them all."""
_POOL_RUNS = 1 << 14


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
        _write_data(draft, tensors, fill)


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


def tensor_dims(shape: Shape) -> Iterator[tuple[str, Dims]]:
    yield "token_embd.weight", (shape.vocab, shape.width)
    yield "output_norm.weight", (shape.width,)
    if not shape.tied:
        yield "output.weight", (shape.vocab, shape.width)
    if shape.architecture == "gemma4":
        yield "rope_freqs.weight", (shape.head_size // 2,)
    if shape.architecture == "inkling2_loop":
        yield from ((f"{name}.weight", (shape.width,)) for name in ("token_embd_norm", "output_res_query"))
    if size := shape.count("embedding_length_per_layer_input"):
        yield "per_layer_token_embd.weight", (shape.vocab, shape.layers * size)
        yield "per_layer_model_proj.weight", (shape.layers * size, shape.width)
        yield "per_layer_proj_norm.weight", (size,)
    for layer in range(shape.layers + shape.count("nextn_predict_layers")):
        for name, dims in _block_dims(shape, layer).items():
            yield f"blk.{layer}.{name}", dims


def _block_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    width = shape.width
    if shape.architecture == "deepseek2":
        dims = _latent_dims(shape) | _deepseek_moe_dims(shape, layer)
    elif shape.architecture == "gemma4":
        dims = _gemma4_dims(shape, layer)
    elif shape.architecture == "inkling2_loop":
        dims = _inkling_dims(shape, layer)
    else:
        dims = (_attention_dims if shape.attends(layer) else _recurrent_dims)(shape) | _feed_forward_dims(shape)
    if layer >= shape.layers:
        dims |= {f"nextn.{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
        dims["nextn.eh_proj.weight"] = (width, 2 * width)
    return dims


def _recurrent_dims(shape: Shape) -> dict[str, Dims]:
    inner, heads, groups = (shape.count(f"ssm.{key}") for key in ("inner_size", "time_step_rank", "group_count"))
    width, channels = shape.width, inner + 2 * groups * shape.count("ssm.state_size")
    dims: dict[str, Dims] = {
        "attn_norm.weight": (width,),
        "ssm_conv1d.weight": (channels, shape.count("ssm.conv_kernel")),
        "ssm_dt.bias": (heads,),
        "ssm_out.weight": (width, inner),
    }
    if shape.architecture in _QWEN35:
        rows = {"attn_qkv": channels, "attn_gate": inner, "ssm_beta": heads, "ssm_alpha": heads}
        dims |= {f"{name}.weight": (count, width) for name, count in rows.items()}
        return dims | {"ssm_a": (heads,), "ssm_norm.weight": (inner // heads,)}
    dims |= {"ssm_in.weight": (inner + channels + heads, width), "ssm_conv1d.bias": (channels,)}
    return dims | {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_norm.weight": (groups, inner // groups)}


def _attention_dims(shape: Shape) -> dict[str, Dims]:
    width, kv_rows = shape.width, shape.kv_heads * shape.head_size
    rows = {"q": shape.heads * shape.head_size, "k": kv_rows, "v": kv_rows}
    dims: dict[str, Dims] = {"attn_norm.weight": (width,), "attn_output.weight": (width, rows["q"])}
    if shape.architecture in _QWEN35:  # each query has a gate
        rows["q"] *= 2
    if shape.architecture == "phi3":
        dims["attn_qkv.weight"] = (sum(rows.values()), width)
    else:
        dims |= {f"attn_{part}.weight": (count, width) for part, count in rows.items()}
    if shape.architecture in ("qwen2", "gpt-oss"):
        dims |= {f"attn_{part}.bias": (count,) for part, count in rows.items()}
    if shape.architecture == "gpt-oss":
        dims |= {"attn_output.bias": (width,), "attn_sinks.weight": (shape.heads,)}
    if shape.architecture in ("qwen3", "gemma3", *_QWEN35):
        dims |= {"attn_q_norm.weight": (shape.head_size,), "attn_k_norm.weight": (shape.head_size,)}
    if shape.architecture == "gemma3":
        dims["post_attention_norm.weight"] = (width,)
    return dims


def _latent_dims(shape: Shape) -> dict[str, Dims]:
    keys = ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")
    q_rank, rank, size, value_size = (shape.count(f"attention.{key}") for key in keys)
    width, heads, rotated = shape.width, shape.heads, shape.count("rope.dimension_count")
    dims: dict[str, Dims] = {"q": (heads * size, width)}
    if q_rank:
        dims = {"q_a": (q_rank, width), "q_a_norm": (q_rank,), "q_b": (heads * size, q_rank)}
    dims |= {"norm": (width,), "kv_a_mqa": (rank + rotated, width), "kv_a_norm": (rank,)}
    dims |= {"k_b": (heads, rank, size - rotated), "v_b": (heads, value_size, rank)}
    return {f"attn_{name}.weight": each for name, each in (dims | {"output": (width, heads * value_size)}).items()}


def _deepseek_moe_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    if layer < shape.count("leading_dense_block_count"):
        return _feed_forward_dims(replace(shape, extra_keys={}))
    inner = shape.count("expert_feed_forward_length")
    shared = _feed_forward_dims(replace(shape, ffn=inner * shape.count("expert_shared_count"), extra_keys={}))
    dims = {name.replace(".weight", "_shexp.weight"): each for name, each in shared.items() if len(each) > 1}
    if shape.count("expert_gating_func") == 2:
        dims["exp_probs_b.bias"] = (shape.count("expert_count"),)
    return _feed_forward_dims(replace(shape, ffn=inner)) | dims


def _gemma4_layer(shape: Shape, layer: int) -> Shape:
    """As a Gemma 3 of that layer's sizes. A layer without a cache has twice the feed-forward, as in E2B."""
    ffn = shape.ffn << (layer >= shape.layers - shape.count("attention.shared_kv_layers"))
    own = replace(shape, architecture="gemma3", ffn=ffn, extra_keys={})
    if (layer + 1) % shape.count("attention.sliding_window_pattern"):
        return replace(own, head_size=shape.head_size // 2, global_kv_heads=0)
    return replace(own, kv_heads=shape.global_kv_heads or shape.kv_heads)


def _gemma4_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    own, width = _gemma4_layer(shape, layer), shape.width
    dims = _attention_dims(own) | _feed_forward_dims(own) | {"layer_output_scale.weight": (1,)}
    for name in ("k", "k_norm", "v") if own.ffn > shape.ffn else ("v",) * bool(own.global_kv_heads):
        del dims[f"attn_{name}.weight"]
    if size := shape.count("embedding_length_per_layer_input"):
        dims |= {"inp_gate.weight": (size, width), "proj.weight": (width, size), "post_norm.weight": (width,)}
    if experts := shape.count("expert_count"):
        inner = shape.count("expert_feed_forward_length")
        dims |= {f"{norm}.weight": (width,) for norm in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")}
        dims |= {"ffn_gate_inp.weight": (experts, width), "ffn_gate_inp.scale": (width,)}
        dims |= {"ffn_gate_up_exps.weight": (experts, 2 * inner, width)}
        dims |= {"ffn_down_exps.weight": (experts, width, inner), "ffn_down_exps.scale": (experts,)}
    return dims


def _gemma4_layer_keys(shape: Shape) -> Keys:
    layers = [_gemma4_layer(shape, layer) for layer in range(shape.layers)]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "feed_forward_length": [own.ffn for own in layers],
        "attention.head_count_kv": [own.kv_heads for own in layers],
        "attention.sliding_window_pattern": [own.head_size < shape.head_size for own in layers],
        **dict.fromkeys(sizes, shape.head_size),
        **{f"{key}_swa": shape.head_size // 2 for key in sizes},
    }


def _inkling_keys(shape: Shape) -> dict[str, int | list[int]]:
    sizes: dict[str, int | list[int]] = dict.fromkeys(("vocab_size", "vocab_size_unpadded"), shape.vocab)
    return sizes | {"attention.sliding_window_pattern": [layer % 6 < 5 for layer in range(shape.layers)]}


def _inkling_dims(shape: Shape, layer: int) -> dict[str, Dims]:
    keys = ("shortconv.l_cache", "attention.relative_length", "expert_count", "expert_feed_forward_length")
    taps, rank, experts, inner = map(shape.count, keys)
    width, heads, size, is_global = shape.width, shape.heads, shape.head_size, layer % 6 == 5
    rows = {"q": heads * size, "gate": heads * size, "rel": heads * rank, "sink_proj": heads}
    rows |= dict.fromkeys("kv", shape.kv_heads * size)
    rows |= {f"{part}_conv_proj": shape.kv_heads * taps for part in "kv" if is_global}
    dims: dict[str, Dims] = {f"attn_{name}": (count, width) for name, count in rows.items()}
    dims |= {"attn_res_query": (3, width) if is_global else (width,)} if layer else {}
    dims |= {f"attn_{part}_conv": (rows[part], taps) for part in "kv"}
    dims |= {f"{part}_post_conv": (width, taps) for part in ("attn", "ffn")}
    dims |= {"attn_q_clip": (heads, size), "attn_rel_clip": (heads, rank), "attn_output": (width, heads * size)}
    dims["attn_rel_bias"] = (
        shape.count("attention.relative_extent" if is_global else "attention.sliding_window"),
        rank,
    )
    norms = [f"attn_{part}_inp_norm" for part in "qkv"] if is_global else ["attn_norm"]
    dims |= dict.fromkeys([*norms, "ffn_norm", "ffn_res_query"], (width,)) | {"ffn_gate_inp": (experts, width)}
    dims |= {"ffn_gate_up_exps": (experts, 2 * inner, width), "ffn_down_exps": (experts, width, inner)}
    if shape.count("loop.start") <= layer < shape.count("loop.end"):
        seen = shape.count("loop.gate_rank")
        gates = {"down": (seen, 2 * width), "gain": (width, seen), "forget": (width, seen)}
        dims |= {f"loop_{part}_ctrl_{gate}": each for part in (*"qkv", "ffn") for gate, each in gates.items()}
        dims["loop_msg_query"] = (4, width)
    return {f"{name}.weight": each for name, each in dims.items()} | {"exp_probs_b.bias": (experts,)}


def _feed_forward_dims(shape: Shape) -> dict[str, Dims]:
    width, ffn = shape.width, shape.ffn
    matrices = {"gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)}
    if shape.architecture == "phi3":
        matrices = {"up": (2 * ffn, width), "down": (width, ffn)}
    norm = "post_attention_norm" if shape.architecture in ("gpt-oss", *_QWEN35) else "ffn_norm"
    dims: dict[str, Dims] = {f"{norm}.weight": (width,)}
    if experts := shape.count("expert_count"):
        dims["ffn_gate_inp.weight"] = (experts, width)
        dims |= {f"ffn_{part}_exps.weight": (experts, *matrix) for part, matrix in matrices.items()}
    else:
        dims |= {f"ffn_{part}.weight": matrix for part, matrix in matrices.items()}
    if shape.architecture == "qwen35moe":
        dims["ffn_gate_inp_shexp.weight"] = (width,)
        dims |= {f"ffn_{part}_shexp.weight": matrix for part, matrix in matrices.items()}
    if shape.architecture == "gpt-oss":  # the router and every expert have a bias
        dims |= {name.replace(".weight", ".bias"): each[:-1] for name, each in dims.items() if len(each) > 1}
    if shape.architecture == "gemma3":
        dims["post_ffw_norm.weight"] = (width,)
    return dims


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
    if mix == "MXFP4" and "_exps" in name:
        return Type.MXFP4
    if mix.startswith("Q") and name == "per_layer_model_proj.weight":
        return Type.BF16
    if mix.startswith("Q4") and (name.endswith("token_embd.weight") if shape.tied else name == "output.weight"):
        return Type.Q6_K
    if mix == "Q4_K_M" and "attn_qkv" in name and shape.architecture == "phi3":
        return Type.Q5_K
    if mix == "Q4_K_M" and any(part in name for part in ("attn_v.", "attn_qkv", "ffn_down")):
        place, count = int(name.split(".")[1]), shape.layers
        if shape.architecture in ("granitehybrid", "gemma4") and "attn_v" in name:  # only layers that have one count
            has_one = ["attn_v.weight" in _block_dims(shape, layer) for layer in range(count)]
            place, count = sum(has_one[:place]), sum(has_one)
        if "ffn_down" in name and shape.count("loop.count"):  # it counts a layer in each pass
            count += (shape.count("loop.count") - 1) * (shape.count("loop.end") - shape.count("loop.start"))
        if place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2:
            return Type.Q8_0 if dims[-1] % _RUN else Type.Q6_K
    return Type.Q5_0 if mix == "Q4_K_M" and dims[-1] % _RUN else MIXES[mix]


def _write_header(path: Path, shape: Shape, mix: str, tensors: list[_Tensor]) -> None:
    writer = GGUFWriter(path, shape.architecture)
    writer.add_file_type(file_type(mix.lower()))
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
    kv_heads = [shape.kv_heads * shape.attends(layer) for layer in range(shape.layers)]
    keys: Keys = {
        "block_count": shape.layers + shape.count("nextn_predict_layers"),
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": kv_heads if shape.architecture == "granitehybrid" else shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": shape.norm_eps,
        "rope.freq_base": shape.rope_base,
        **shape.extra_keys,
        **(_gemma4_layer_keys(shape) if shape.architecture == "gemma4" else {}),
        **(_inkling_keys(shape) if shape.architecture == "inkling2_loop" else {}),
    }
    for key, value in keys.items():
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


def _write_data(path: Path, tensors: list[_Tensor], fill: bool) -> None:
    rng, small_rng = np.random.default_rng(0), np.random.default_rng(1)
    pools = {kind: _run_pool(kind, rng) for kind in sorted({tensor.kind for tensor in tensors})} if fill else {}
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        for tensor in tensors:
            end = file.seek(_aligned(end)) + tensor.nbytes
            if fill and (bounds := _range_of_small(tensor.name, tensor.dims)):
                file.write(small_rng.uniform(*bounds, tensor.dims).astype(np.float32).tobytes())
            elif fill:
                file.write(pools[tensor.kind][rng.integers(0, _POOL_RUNS, prod(tensor.dims) // _RUN)].data)
        file.truncate(_aligned(end))


def random_matrix(dtype: dtypes.DType, dims: Dims, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Its stored bytes, drawn as those of a file are."""
    return _run_pool(TYPE_NUMBERS[dtype], rng)[rng.integers(0, _POOL_RUNS, prod(dims) // _RUN)]


def _aligned(offset: int) -> int:
    return offset + -offset % GGUF_DEFAULT_ALIGNMENT


def _run_pool(kind: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Valid runs of weights with a mean near 0 and a deviation near 0.02, one to a row."""
    dtype = TENSOR_TYPES[kind]
    if dtype.block_values <= 32:
        return encode(rng.normal(0, 0.02, (_POOL_RUNS, _RUN)).astype(np.float32), dtype)
    # The gguf package cannot quantize to the others, so take random bits and set the scales.
    pool = rng.integers(0, 256, (_POOL_RUNS, dtype.nbytes(_RUN)), np.uint8)
    blocks = pool.reshape(-1, dtype.block_bytes)
    if dtype == dtypes.NVFP4:
        blocks[:, :4] = rng.integers(2, 6, (len(blocks), 4))
    elif dtype in (dtypes.Q1_0, dtypes.Q2_0):
        blocks[:, :2] = (rng.choice([-0.02, 0.02], (len(blocks), 1))).astype(np.float16).view(np.uint8)
    elif kind == Type.Q6_K:
        sub_scales = rng.integers(8, 24, (_POOL_RUNS, 16)) * rng.choice([-1, 1], (_POOL_RUNS, 16))
        pool[:, 192:208] = sub_scales.astype(np.uint8)
        pool[:, 208:] = np.array([6.5e-5], np.float16).view(np.uint8)
    else:
        scale_and_minimum = [8e-5, 6e-4] if kind == Type.Q4_K else [4e-5, 6.2e-4]
        pool[:, :4] = np.array(scale_and_minimum, np.float16).view(np.uint8)
    return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("mix", type=str.upper, choices=MIXES)
    parser.add_argument("path")
    parser.add_argument("--fill", action="store_true", help="write random weights")
    arguments = parser.parse_args()
    write_shape(arguments.model, arguments.mix, arguments.path, arguments.fill)


if __name__ == "__main__":
    main()
