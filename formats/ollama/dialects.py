"""Shows a GGUF from Ollama's own converter as llama.cpp's would have written it.

Ollama has other names for some keys and tensors, and leaves out values that its code supplies.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from typing import Any

from ...graph.record import record
from ..model_file import ModelFile
from . import templates

Keys = dict[str, Any]
"""Those of the architecture lack its prefix. None removes a key."""
Shapes = Mapping[str, tuple[int, ...]]
_TEMPLATE, _PRE_TOKENIZER = "tokenizer.chat_template", "tokenizer.ggml.pre"
_EPSILON = "attention.layer_norm_rms_epsilon"
_BY_TOKEN = [f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")]
_ONLY_OLLAMAS = re.compile(
    r"^(v|a|mm)\.|\.(vision\.block_count|mm\.tokens_per_image|add_(padding|unknown)_token|eos_token_ids)$"
)
"""Keys and tensors. llama.cpp keeps a vision tower in a file of its own."""
_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


@record
class _Dialect:
    architecture: str
    """llama.cpp's name."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """From a pattern to its replacement, outside the towers."""
    defaults: Keys = field(default_factory=dict)
    corrections: Callable[[Keys, Shapes], Keys] = lambda keys, shapes: {}


def _size(shapes: Shapes, tensor: str, axis: int) -> int | None:
    """In the first block that has this matrix."""
    found = (shape for name, shape in shapes.items() if name.startswith("blk.") and name.endswith(f".{tensor}.weight"))
    return next((shape[axis] for shape in found if len(shape) > 1), None)


def _gemma3(keys: Keys, shapes: Shapes) -> Keys:
    """The published sizes are known by their layers, as in Ollama. The 1B has no cap, and the others scale rope."""
    if keys.get("block_count") == 26:
        return {"final_logit_softcapping": None}
    scaled = keys.get("block_count") in (34, 48, 62) and "rope.scaling.factor" not in keys
    return {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} if scaled else {}


def _gemma4(keys: Keys, shapes: Shapes) -> Keys:
    small = "per_layer_token_embd.weight" in shapes
    merged = {"tokenizer.ggml.model": "gemma4"} if keys.get(_PRE_TOKENIZER) == "gemma4" else {}
    return merged | {_TEMPLATE: keys.get(_TEMPLATE) or templates.gemma4(always_opens_thought=not small)}


def _glm4moelite(keys: Keys, shapes: Shapes) -> Keys:
    """Where llama.cpp has the sizes of the cache, it has those of a head, and the other way round."""
    rank, width = _size(shapes, "attn_v_b", -1), _size(shapes, "attn_kv_a_mqa", 0)
    if rank is None:  # with attn_kv_b, as llama.cpp's old files are
        return {}
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": width,
        "attention.value_length": rank,
        "attention.key_length_mla": keys.get("attention.key_length"),
        "attention.value_length_mla": _size(shapes, "attn_v_b", -2),
    }


_QWEN_HYBRID = {r"\.ssm_dt$": ".ssm_dt.bias"}
_LFM2 = {r"^output_norm\.": "token_embd_norm."}
_NEMOTRON = _Dialect(
    "nemotron_h_moe",
    {r"\.ffn_latent_in\.": ".ffn_latent_down.", r"\.ffn_latent_out\.": ".ffn_latent_up."},
    corrections=lambda keys, shapes: {"moe_latent_size": _size(shapes, "ffn_latent_down", 0)},
)
_DIALECTS = {
    "gemma3": _Dialect("gemma3", {}, {_EPSILON: 1e-6, "rope.freq_base": 1e6, _TEMPLATE: templates.GEMMA3}, _gemma3),
    "gemma4": _Dialect("gemma4", {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"}, {}, _gemma4),
    "gptoss": _Dialect(
        "gpt-oss",
        {
            r"\.attn_out\.": ".attn_output.",
            r"\.attn_sinks$": ".attn_sinks.weight",
            r"\.ffn_norm\.": ".post_attention_norm.",
            r"\.ffn_gate_up_exps\.": ".ffn_gate_up_interleaved.",
        },
        {"rope.scaling.type": "yarn", _PRE_TOKENIZER: "gpt-4o", _TEMPLATE: templates.GPT_OSS},
        lambda keys, shapes: {"expert_feed_forward_length": _size(shapes, "ffn_down_exps", -1)},
    ),
    "mistral3": _Dialect("mistral3", {}, {_PRE_TOKENIZER: "tekken", _TEMPLATE: templates.MISTRAL3}),
    "glm4moelite": _Dialect("deepseek2", {}, {_PRE_TOKENIZER: "glm4"}, _glm4moelite),
    "lfm2": _Dialect(
        "lfm2", _LFM2, {_PRE_TOKENIZER: "lfm2"}, lambda _, shapes: {"feed_forward_length": _size(shapes, "ffn_gate", 0)}
    ),
    "lfm2moe": _Dialect("lfm2moe", _LFM2, {_PRE_TOKENIZER: "lfm2"}),
    "nemotron_h_moe": _NEMOTRON,
    "nemotron_h_omni": _NEMOTRON,
    **{name: _Dialect(name, _QWEN_HYBRID) for name in ("qwen35", "qwen35moe", "qwen3next")},
}
"""By Ollama's `general.architecture`. Its files of other architectures read as they are."""


def in_llama_cpps_terms(file: ModelFile) -> ModelFile:
    name = str(file.metadata.get("general.architecture"))
    if not (dialect := _DIALECTS.get(name)):
        return file
    tensors = {_tensor_name(each, dialect): tensor for each, tensor in file.tensors.items()}
    own = {key.removeprefix(f"{name}.") for key in file.metadata if key.startswith(f"{name}.")}
    renamed = name != dialect.architecture or tensors.keys() != file.tensors.keys() or own & _KEY_NAMES.keys()
    if not renamed and not any(map(_ONLY_OLLAMAS.search, (*file.metadata, *tensors))):
        return file
    shapes = {each: tensor.type.bounds for each, tensor in tensors.items()}
    keys = _translated({key.removeprefix(f"{name}."): value for key, value in file.metadata.items()}, dialect, shapes)
    others = file.metadata.keys() | {key for key in keys if key.startswith("tokenizer.")}
    metadata = {key if key in others else f"{dialect.architecture}.{key}": value for key, value in keys.items()}
    note = f"{file.name} is from Ollama's converter, and is read under llama.cpp's names"
    if _TEMPLATE in metadata and not file.metadata.get(_TEMPLATE):
        note += "; it has no chat template, and gets a plain one without tools"
    return replace(file.with_metadata(metadata), tensors=tensors, notes=(*file.notes, note))


def _tensor_name(name: str, dialect: _Dialect) -> str:
    for pattern, replacement in () if _ONLY_OLLAMAS.match(name) else dialect.tensors.items():
        name = re.sub(pattern, replacement, name)
    return name


def _translated(stored: Keys, dialect: _Dialect, shapes: Shapes) -> Keys:
    keys = {_KEY_NAMES.get(key, key): value for key, value in stored.items() if value not in ("", "default")}
    keys = dialect.defaults | keys | {"general.architecture": dialect.architecture}
    keys |= dialect.corrections(keys, shapes)
    if embedding := shapes.get("token_embd.weight"):  # it lists markers for images that have no row
        keys |= {key: keys[key][: embedding[0]] for key in _BY_TOKEN if isinstance(keys.get(key), list)}
    return {key: value for key, value in keys.items() if value is not None}
