"""Gemma-3's language model: norms on both sides of each branch, and five local layers to each global one."""

from typing import Any

from ..graph import Builder, Node, Rotary
from . import (
    DECODER_NAMES,
    Checkpoint,
    Params,
    Settings,
    Source,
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

PERIOD = 6
NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
NAMES = {  # checkpoints hold each norm's difference from 1
    **DECODER_NAMES,
    "output_norm": Source("norm", add=1),
    **{"blk.{layer}." + ours: Source("layers.{layer}." + theirs, add=1) for ours, theirs in NORMS.items()},
}
DEFAULTS = {  # multimodal checkpoints leave these out
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": PERIOD,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config().with_defaults(**DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", False)
    ropes = config.section("rope_parameters")
    local_rope = ropes.section("sliding_attention")
    local_rope.require("rope_type", "default")
    global_rope = {**ropes.section("full_attention").values, **config.section("rope_scaling").values}
    config = config.without("hidden_act", "use_sliding_window", "rope_parameters", "original_max_position_embeddings")
    keys = decoder_settings(config.with_values(rope_scaling=global_rope), partial_rope=False)
    keys["rope.freq_base_swa"] = local_rope.number("rope_theta", config.number("rope_local_base_freq", 10000))
    keys["attention.scale"] = config.integer("query_pre_attn_scalar") ** -0.5
    keys.setdefault("attention.sliding_window", 0)
    if "final_logit_softcapping" in config:
        keys["final_logit_softcapping"] = config.number("final_logit_softcapping")
    return keys


CHECKPOINT = Checkpoint(
    ["gemma3", "gemma3_text"],
    NAMES,
    settings,
    prefixes=["language_model.model.", "model.language_model.", "language_model.", "model."],
    ignored=["vision_tower", "multi_modal_projector"],
)


@architecture("gemma3", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p.require("hidden_activation", "gelu", "geglu")
    x = embed(g, p, w, step, p.width**0.5)
    for block in w.blocks():
        h = attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + g.rms_norm(h, block["post_attention_norm"], p.norm_eps)
        h = gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps), "gelu_tanh")
        x = x + g.rms_norm(h, block["post_ffw_norm"], p.norm_eps)
    return g.soft_cap(output_head(g, p, w, step, x), p.number("final_logit_softcapping", 0))


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    window = p.window(w.index, PERIOD)
    q, k, v = query_key_value(g, p, w, x)
    q, k = g.rms_norm(q, w["attn_q_norm"], p.norm_eps), g.rms_norm(k, w["attn_k_norm"], p.norm_eps)
    if window:  # local layers have their own base, and no scaling
        local = Rotary(p.rope.dims, p.number("rope.freq_base_swa", 10000, above=1))
        q, k = g.rope(q, step.positions, local), g.rope(k, step.positions, local)
    else:
        q, k = rotate(g, p, w, step, q), rotate(g, p, w, step, k)
    # The converter drops the scale. Only the 27B model, known by its 62 layers, departs from the usual one.
    scale = p.number("attention.scale", 0) or (p.width / p.heads(w.index) if p.layers == 62 else p.head_size) ** -0.5
    attended = cached_attention(g, step, q, k, v, scale=scale, window=window, whole_images=True)
    return linear(g, w, "attn_output", attended, p.width)
