"""The tensors and GGUF keys that an architecture leaves unread. Those that could change its results are refused."""

import re
import reprlib
from collections.abc import Collection, Iterator
from typing import Any

from ...errors import UnsupportedError
from ...formats import ModelFile
from ...models.common.params import Params
from ...models.common.registry import Architecture, ModelGraph
from .checkpoint_mapping import Translated

_HARMLESS_TENSORS = (
    r"(^|\.)rot(ary)?_emb\w*\.(\w*inv_freq|(cos|sin)_cached)$",  # buffers that the hyper-parameters imply
    r"\.attn\.(masked_bias|causal_mask)$|(^|\.)position_ids$|\.attn_rot_embd\b",
    r"\.([qkv]|kv|prob)_scale$",  # for engines that round the cache to FP8
    r"^(v|a|mm)\.|(^|\.)(visual|(vision|audio)_(tower|model|encoder)|multi_modal_projector|mm_projector)\.",
    r"(^|\.)(mtp|mtp_layers|nextn|medusa_head)\.",  # they guess further tokens
    r"^(score|classifier|cls|v_head|value_head|dense_[23]|multiple_choice_head|qa_outputs)\.",  # heads for other tasks
)
_SCALE_TENSOR = re.compile(r"(.*)\.(scales?|(input|pre_quant|weight_global)_scale|weight_scale\w*|weight_zero_point)")
_BLOCK = re.compile(r"(?:blk|layers)\.(\d{1,9})\.")

_NEUTRAL_VALUES: dict[str, tuple[object, ...] | None] = {
    r"^(vision|audio|mm|classifier|embedding)\.|deepstack": None,
    # These are read wherever they have an effect.
    r"^rope\.(freq_base|dimension_count|scale_linear)$": None,
    r"^rope\.scaling\.(type|factor|attn_factor|original_context_length)$": None,
    r"^rope\.scaling\.(yarn_beta_|yarn_truncate|finetuned|dynamic)": None,
    r"^attention\.(sliding_window_pattern|layer_norm_)": None,
    r"yarn_(ext|attn)_factor": None,  # copied from config keys that llama.cpp ignores too, outside Grok
    r"^rope\.(dimension_sections|section_order)$|mrope_": None,  # in text, each section has the same position
    r"^ssm\.v_head_reordered$": (True,),  # Ollama's word for llama.cpp's order
    r"causal|rope_pattern|^expert_weights_norm$": (True,),
    r"^attention\.scale$|log_multiplier|temperature_scale": (0,),
    r"^expert_gating_func$": (0, 1, 3),  # unset, or a softmax before or after the choice
    r"^hidden_activation$": ("silu", "swish", "swiglu"),
    r"scale$|_factor$|alpha$|^expert_group|^num_loops$|^loop\.count$|pass_count$": (0, 1),
    r"scal|capping|clamp|clip|_limit|alibi|window|chunk|rope\.|_swa$|activation|_norm$|residual|gating": (0,),
    r"shared_kv|kv_source|^adapters\.|guidance|delay_tokens": (0,),
}
"""For keys without the architecture's prefix. The first match counts, and None is any value. Sizes need no row."""
_NOT_MODELS = {
    "adapter": "an adapter. Name its model, and give the adapter with --lora",
    "mmproj": "a projector for images or sound. Name the language model beside it",
    "imatrix": "an importance matrix. Name the model beside it",
}
"""By `general.type`."""


def refuse_other_contents(file: ModelFile) -> None:
    """What no architecture could run, a plugin's included."""
    if file.container != "gguf":
        return
    kind = "adapter" if "adapter.type" in file.metadata else str(file.metadata.get("general.type"))
    if kind in _NOT_MODELS:
        raise UnsupportedError(f"{file.name} is no model but {_NOT_MODELS[kind]}.")


def leftover_warnings(file: ModelFile, stored: Translated, architecture: Architecture, built: ModelGraph) -> list[str]:
    """Raises for what matters. A plugin's author has seen the file, and may have left it out on purpose."""
    name, params = architecture.name, Params(stored.settings, file.name)
    tensors = [each for each in built.unused if not _is_harmless(each, params.layers, stored.spare_layers)]
    if scales := [each for each in tensors if _scales_a_weight(each, stored)]:
        raise UnsupportedError(
            f"{file.name} has scales beside its weights, of a kind that Seamline does not apply: {_listed(scales)}. "
            "Use a version of the model in another type, such as Q4_K_M or bf16."
        )
    read = built.read_keys if built.pools else {*built.read_keys, "attention.scale"}  # no layer attends
    keys = [f"{name}.{key} is {reprlib.repr(value)}" for key, value in _keys_that_matter(file, params, read)]
    if architecture.built_in and (tensors or keys):
        raise UnsupportedError(
            f"{file.name} has what the {name} architecture does not use, so its results could be wrong: "
            f"{_listed([*tensors, *keys])}. Use another version of the model, or define the variant in a short Python "
            "file: see docs/architectures.md."
        )
    unused = {"tensors": [each for each in built.unused if not stored.in_mtp_block(each)], "keys": keys}
    return [f"the {name} architecture does not use these {k} of the file: {_listed(v)}" for k, v in unused.items() if v]


def _scales_a_weight(name: str, stored: Translated) -> bool:
    """Not just any tensor called `scale`: some models give that name to a norm's weight."""
    match = _SCALE_TENSOR.fullmatch(name)
    weight = match and stored.weights.get(f"{match[1]}.weight")
    return bool(match and (match[2] != "scale" or (weight and len(weight.type.shape) > 1)))


def _is_harmless(name: str, layers: int, spare_layers: int) -> bool:
    if (block := _BLOCK.match(name)) and layers <= int(block[1]) < layers + spare_layers:
        return True
    return any(re.search(pattern, name) for pattern in _HARMLESS_TENSORS)


def _keys_that_matter(file: ModelFile, params: Params, read: Collection[str]) -> Iterator[tuple[str, Any]]:
    for key, value in params.values.items() if file.container == "gguf" else ():  # a config is checked as it is read
        if key in read or _is_neutral(key, value, params):
            continue
        if re.search("sliding_window$|_swa$", key) and not any(map(params.window, range(params.layers))):
            continue
        yield key, value


def _is_neutral(key: str, value: Any, params: Params) -> bool:
    if key.startswith("expert_") and not params.get("expert_count"):
        return True
    plain = key.removesuffix("_swa")
    if plain != key and value == (params.rope.base if plain == "rope.freq_base" else params.get(plain)):
        return True
    neutral = next((values for pattern, values in _NEUTRAL_VALUES.items() if re.search(pattern, key)), None)
    return neutral is None or all(each in neutral for each in (value if isinstance(value, list) else [value]))


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(name[:160] for name in list(names)[:4])
    return shown + (f" and {len(names) - 4} more" if len(names) > 4 else "")
