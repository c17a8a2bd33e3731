"""Llama and its relatives, SmolLM, SmolVLM, Mistral and Mixtral: a pre-norm decoder."""

from typing import Any

from ..graph import Builder, Node
from . import (
    DECODER_NAMES,
    Checkpoint,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    decoder_settings,
    embed,
    gated_feed_forward,
    mixture_of_experts,
    output_head,
    self_attention,
    stacked_experts,
)

_MISTRAL = {"num_key_value_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 4096}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"rms_norm_eps": 1e-6},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
}
IGNORED = {"llama": ("sliding_window", "layer_types"), "mixtral": ("layer_types",)}  # as transformers ignores them
WITH_TOWERS = ("idefics3", "smolvlm")
NAMES = {**DECODER_NAMES, **stacked_experts("block_sparse_moe", gate="w1", up="w3", down="w2")}


def settings(config: Settings) -> dict[str, Any]:
    if config.get("model_type") in WITH_TOWERS:
        config = config.text_config().with_defaults(model_type="llama")
        config.require("model_type", *DEFAULTS)
    relative = config.get("model_type")
    config = config.with_defaults(**DEFAULTS.get(relative, {}))
    config = config.without("use_sliding_window", "sliding_window_pattern", *IGNORED.get(relative, ()))
    keys = decoder_settings(config, partial_rope=False)
    if relative == "mixtral":
        keys["expert_count"] = config.integer("num_local_experts", 8)
        keys["expert_used_count"] = config.integer("num_experts_per_tok")
    return keys


CHECKPOINT = Checkpoint(
    [*DEFAULTS, *WITH_TOWERS],
    NAMES,
    settings,
    prefixes=["model.text_model.", "model."],
    ignored=["rotary_emb.inv_freq", r"^model\.(vision_model|connector)\."],
)


@architecture("llama", checkpoint=CHECKPOINT, adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    has_experts = p.integer("expert_count", 0, lowest=0) > 0
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        h = g.rms_norm(x, block["ffn_norm"], p.norm_eps)
        x = x + (mixture_of_experts(g, p, block, h) if has_experts else gated_feed_forward(g, block, h))
    return output_head(g, p, w, step, x)
