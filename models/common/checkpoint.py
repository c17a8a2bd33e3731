"""How an architecture's safetensors checkpoints map onto GGUF's names and keys."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError, UnsupportedError
from .settings import LARGEST_HEAD, LARGEST_NUMBER, MOST_LAYERS, SMALLEST_NUMBER, Settings


@dataclass(frozen=True)
class Source:
    """Where a tensor comes from. In `name`, `{layer}` is the block; with `{expert}`, one matrix each is stacked."""

    name: str
    transpose: bool = False
    add: float = 0.0
    half: int | None = None
    """0 or 1: only that half of each matrix's rows."""


Names = Mapping[str, str | Source | Sequence[str | Source]]
"""From GGUF's names, without `.weight` or `.bias`, to the checkpoint's. Of several, the first that exists counts."""

DECODER_NAMES: Names = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk.{layer}.attn_norm": "layers.{layer}.input_layernorm",
    "blk.{layer}.attn_q": "layers.{layer}.self_attn.q_proj",
    "blk.{layer}.attn_k": "layers.{layer}.self_attn.k_proj",
    "blk.{layer}.attn_v": "layers.{layer}.self_attn.v_proj",
    "blk.{layer}.attn_q_norm": "layers.{layer}.self_attn.q_norm",
    "blk.{layer}.attn_k_norm": "layers.{layer}.self_attn.k_norm",
    "blk.{layer}.attn_output": "layers.{layer}.self_attn.o_proj",
    "blk.{layer}.ffn_norm": "layers.{layer}.post_attention_layernorm",
    "blk.{layer}.ffn_gate": "layers.{layer}.mlp.gate_proj",
    "blk.{layer}.ffn_up": "layers.{layer}.mlp.up_proj",
    "blk.{layer}.ffn_down": "layers.{layer}.mlp.down_proj",
}
"""As most of transformers' decoders have them."""


def stacked_experts(module: str, gate: str, up: str, down: str) -> Names:
    """From a matrix for each expert, or from the two stacks that transformers holds in memory and may save."""
    each, stack = f"layers.{{layer}}.{module}.experts.{{expert}}", "layers.{layer}.mlp.experts"
    return {
        "blk.{layer}.ffn_gate_inp": [f"layers.{{layer}}.{module}.gate", "layers.{layer}.mlp.gate"],
        "blk.{layer}.ffn_gate_exps": [f"{each}.{gate}", Source(f"{stack}.gate_up_proj", half=0)],
        "blk.{layer}.ffn_up_exps": [f"{each}.{up}", Source(f"{stack}.gate_up_proj", half=1)],
        "blk.{layer}.ffn_down_exps": [f"{each}.{down}", f"{stack}.down_proj"],
    }


def require_setting(config: Settings, key: str, *supported: object) -> None:
    """Refuse a variant whose mathematics differs. An absent key passes."""
    if key in config and config.get(key) not in supported:
        raise UnsupportedError(
            f"In {config.source}, {key} is {reprlib.repr(config.get(key))}, but its architecture is defined for "
            f"{supported[0]!r}. You can define the variant in a short Python file: see docs/architectures.md."
        )


def decoder_settings(config: Settings) -> dict[str, Any]:
    """The keys that most of transformers' decoders share. An array stands for a tensor that the config implies."""
    require_setting(config, "hidden_act", "silu", "swish")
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
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        **rope_settings(
            config, config.section("rope_parameters" if "rope_parameters" in config else "rope_scaling"), head_size
        ),
    }


def local_layers(config: Settings) -> list[bool] | None:
    """Which layers have a sliding window, if the config lists their kinds."""
    kinds, layers = config.get("layer_types"), config.integer("num_hidden_layers")
    if kinds is None:
        return None
    known = ("sliding_attention", "full_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        config.refuse("layer_types", f"a list of {layers} entries, each {' or '.join(known)}")
    return [kind == "sliding_attention" for kind in kinds]


def rope_settings(config: Settings, rope: Settings, head_size: int) -> dict[str, Any]:
    """Published configs keep some of these keys at the top; freshly saved ones keep all in `rope`."""
    both = Settings({**config.values, **{k: v for k, v in rope.values.items() if v is not None}}, config.source)
    dims = int(head_size * both.number("partial_rotary_factor", 1))
    if not 0 < dims <= head_size:
        both.refuse("partial_rotary_factor", "above 0 and at most 1")
    base, longest = both.number("rope_theta", 10000), config.integer("max_position_embeddings")
    original = both.integer("original_max_position_embeddings", longest)
    keys: dict[str, Any] = {"rope.dimension_count": dims, "rope.freq_base": base}
    match rope.get("rope_type", rope.get("type", "default")):
        case "default" | "dynamic":  # dynamic scaling changes nothing within the trained length
            pass
        case "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
        case "yarn":
            keys |= _yarn_settings(rope, rope.number("factor", longest / original), original)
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
    require_setting(rope, "truncate", True)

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


@dataclass(frozen=True)
class Checkpoint:
    model_types: Sequence[str]
    """Values of `model_type` in `config.json`."""
    names: Names = field(default_factory=lambda: DECODER_NAMES)
    settings: Callable[[Settings], Mapping[str, Any]] = decoder_settings
    prefixes: Sequence[str] = ("model.",)
    """Taken off the checkpoint's names."""
    ignored: Sequence[str] = ("rotary_emb.inv_freq",)
    """Patterns for tensors that are no weights of the language model."""

    def __post_init__(self) -> None:
        for name in ("model_types", "prefixes", "ignored"):
            if isinstance(text := getattr(self, name), str):  # it would be read letter by letter
                raise OptionError(f"A Checkpoint's {name} must be a list, as in [{text!r}].")
