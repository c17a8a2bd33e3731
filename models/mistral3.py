"""Mistral 3's language model: Llama's decoder, with queries that grow at each multiple of the original context."""

import math
from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    cached_attention,
    decoder_settings,
    embed,
    gated_feed_forward,
    linear,
    output_head,
    query_key_value,
    rotate,
)

DEFAULTS: dict[str, dict[str, Any]] = {  # by the text part's model_type
    "ministral3": {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
    "mistral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 4096},
}
MAGNITUDE, LOG_MULTIPLIER = "rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config()
    config.require("model_type", *DEFAULTS)
    kind = config.get("model_type", "mistral")
    config = config.with_defaults(**DEFAULTS[kind])
    config = config.without("layer_types", "use_sliding_window", "sliding_window_pattern")
    keys = decoder_settings(config, partial_rope=False)
    if kind == "ministral3":
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        keys["attention.temperature_scale"] = rope.number("llama_4_scaling_beta")
        keys["rope.scaling.original_context_length"] = rope.integer("original_max_position_embeddings")
        keys[LOG_MULTIPLIER] = rope.number("mscale_all_dim", 0)
        keys[MAGNITUDE] = keys.get(MAGNITUDE, 1) * damping(keys[LOG_MULTIPLIER], keys.get("rope.scaling.factor", 1))
    return keys


def damping(log_multiplier: float, factor: float) -> float:
    """GGUF's log multiplier divides YaRN's magnitude by this."""
    return 1 + 0.1 * log_multiplier * math.log(max(factor, 1))


CHECKPOINT = Checkpoint(
    ["mistral3", "ministral3"],
    settings=settings,
    prefixes=["language_model.model.", "model.language_model.", "language_model.", "model."],
    ignored=["vision_tower", "multi_modal_projector"],
)


@architecture("mistral3", checkpoint=CHECKPOINT, adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p = p.with_values(
        **{MAGNITUDE: (p.number(MAGNITUDE, 0) or 1) / damping(p.number(LOG_MULTIPLIER, 0), p.rope.factor)}
    )
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x)


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    q, k, v = query_key_value(g, p, w, x)
    if growth := p.number("attention.temperature_scale", 0):  # it commutes with rope, and here it fuses with it
        positions = g.reshape(step.positions, step.positions.shape[0], 1, 1)
        spans = g.floor((positions + 0.5) / p.original_context)  # the half keeps rounding clear of the boundary
        q = q * (1 + growth * g.log(1 + spans))
    q, k = rotate(g, p, w, step, q), rotate(g, p, w, step, k)
    attended = cached_attention(g, step, q, k, v, scale=p.head_size**-0.5, window=p.window(w.index))
    return linear(g, w, "attn_output", attended, p.width)
