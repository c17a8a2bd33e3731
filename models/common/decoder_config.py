"""From the keys that transformers' decoders share in `config.json` to GGUF's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import UnsupportedError
from .settings import LARGEST_HEAD, LARGEST_NUMBER, MOST_LAYERS, SMALLEST_NUMBER, Settings

_RMS, _LAYER_NORM = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_EPSILONS = {
    "rms_norm_eps": _RMS,
    "norm_eps": _RMS,
    "layer_norm_eps": _LAYER_NORM,
    "layer_norm_epsilon": _LAYER_NORM,
    "norm_epsilon": _LAYER_NORM,
}
"""The first that a config has counts."""
_STANDS_STILL = 1e30
"""As a divisor of a frequency."""
_LOCAL = "sliding_attention"
_LAYER_KINDS = (_LOCAL, "full_attention", "attention", "linear_attention", "mamba", "conv")
"""The last three have tensors of their own, which a definition cannot overlook."""


def decoder_settings(config: Settings, *, partial_rope: bool = True) -> dict[str, Any]:
    """The keys that most of transformers' decoders share. An array stands for a tensor that the config implies.

    Without `partial_rope`, whole heads are rotated whatever `partial_rotary_factor` says.
    """
    config.require("hidden_act", "silu", "swish")
    config.require("is_causal", True)
    config.require("per_layer_config", {})
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", width // heads, highest=LARGEST_HEAD)
    return {
        "block_count": config.integer("num_hidden_layers", highest=MOST_LAYERS),
        "context_length": config.integer("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": config.integer("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        **_epsilon_settings(config),
        **_window_settings(config),
        **_rope_settings(config, head_size, partial_rope),
    }


def _epsilon_settings(config: Settings) -> dict[str, float]:
    given = [key for key in _EPSILONS if key in config] or ["rms_norm_eps"]
    return dict.fromkeys((_RMS, _EPSILONS[given[0]]), config.number(given[0], 1e-6))


def _window_settings(config: Settings) -> dict[str, Any]:
    layers, kinds = config.integer("num_hidden_layers"), config.get("layer_types")
    if kinds is not None and not (
        isinstance(kinds, list) and len(kinds) == layers and all(kind in _LAYER_KINDS for kind in kinds)
    ):
        config.refuse("layer_types", f"a list of {layers} entries, each {_LOCAL} or full_attention")
    window, period = config.integer("sliding_window", 0, lowest=0), config.get("sliding_window_pattern")
    if not config.flag("use_sliding_window", True) or not window:
        return {}
    keys: dict[str, Any] = {"attention.sliding_window": window}
    if kinds:
        keys["attention.sliding_window_pattern"] = [kind == _LOCAL for kind in kinds]
    elif "use_sliding_window" in config and "max_window_layers" in config:
        first = config.integer("max_window_layers", lowest=0)
        keys["attention.sliding_window_pattern"] = [layer >= first for layer in range(layers)]
    elif period is not None:
        keys["attention.sliding_window_pattern"] = config.integer("sliding_window_pattern")
    return keys


def _rope_settings(config: Settings, head_size: int, partial_rope: bool) -> dict[str, Any]:
    """Published configs keep some of these keys at the top; freshly saved ones keep all in a section."""
    if config.get("rope_scaling"):  # in transformers it replaces the whole of the other, the base included
        rope = config.without("rope_parameters").section("rope_scaling")
    else:
        rope = config.section("rope_parameters")
    dims = int(head_size * rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)))
    if not 0 < dims <= head_size:
        (rope if "partial_rotary_factor" in rope else config).refuse("partial_rotary_factor", "above 0 and at most 1")
    turning_pairs, dims = dims // 2, dims if partial_rope else head_size
    base = rope.number("rope_theta", config.number("rope_theta", 10000))
    longest, key = config.integer("max_position_embeddings"), "original_max_position_embeddings"
    original = config.integer(key, rope.integer(key, longest))
    keys: dict[str, Any] = {"rope.dimension_count": dims, "rope.freq_base": base}
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "dynamic":  # it changes nothing within the trained length
            keys["rope.scaling.dynamic"] = True
        case "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
        case "yarn":
            keys |= _yarn_settings(rope, rope.number("factor", longest / original), original)
        case "proportional":  # the frequencies of a whole head, of which the slower ones stand still
            turns = np.arange(head_size // 2) < turning_pairs
            divisors = np.where(turns, rope.number("factor", 1, above=0), _STANDS_STILL)
            keys |= {"rope.dimension_count": head_size, "rope_freqs": divisors.astype(np.float32)}
        case "llama3":
            keys["rope_freqs"] = _llama3_divisors(rope, base, dims, original)
        case "longrope" | "su":
            stretch = rope.number("factor", longest / original)
            usual = math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 and original > 1 else 1
            keys["rope.scaling.original_context_length"] = original
            keys["rope.scaling.attn_factor"] = rope.number("attention_factor", usual)
            keys |= {f"rope_factors_{span}": _vector(rope, f"{span}_factor", dims // 2) for span in ("long", "short")}
        case kind:
            raise UnsupportedError(
                f"{config.source} uses {kind!r} rope scaling. Linear, YaRN, LongRoPE and Llama-3's work."
            )
    return keys


def _yarn_settings(rope: Settings, factor: float, original: int) -> dict[str, Any]:
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }
    keys |= {f"rope.scaling.yarn_{key}": rope.number(key) for key in ("beta_fast", "beta_slow") if key in rope}
    if "truncate" in rope:
        keys["rope.scaling.yarn_truncate"] = rope.flag("truncate", True)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    wanted = rope.number("attention_factor", magnitude(above) / magnitude(below) if above and below else magnitude(1))
    if wanted != magnitude(1):  # a config replaces the usual magnitude, and GGUF's key multiplies it
        keys["rope.scaling.attn_factor"] = wanted / magnitude(1)
    return keys


def _llama3_divisors(rope: Settings, base: float, dims: int, original: int) -> NDArray[np.float32]:
    low, high, factor = (
        rope.number("low_freq_factor", 1),
        rope.number("high_freq_factor", 4),
        rope.number("factor") or 1,
    )
    turns = original * max(base, 1) ** (-np.arange(0, dims, 2) / dims) / (2 * math.pi)
    unscaled_share = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(1 / ((1 - unscaled_share) / factor + unscaled_share), np.float32)


def _vector(settings: Settings, key: str, size: int) -> NDArray[np.float32]:
    values = settings.get(key)
    if not isinstance(values, list) or len(values) != size or not all(map(_is_divisor, values)):
        settings.refuse(key, f"a list of {size} numbers above 0")
    return np.array(values, np.float32)


def _is_divisor(value: object) -> bool:
    return isinstance(value, (int, float)) and SMALLEST_NUMBER <= value <= LARGEST_NUMBER
