"""Qwen3-MoE: Qwen3's attention, and a mixture of narrow experts."""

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

NAMES = {**DECODER_NAMES, **stacked_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj")}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(rms_norm_eps=1e-6, use_sliding_window=False, sliding_window=4096)
    # Here a window holds for every layer.
    config = config.without("layer_types", "max_window_layers", "sliding_window_pattern")
    keys = decoder_settings(config, partial_rope=False)
    return keys | {
        "expert_count": config.integer("num_local_experts" if "num_local_experts" in config else "num_experts"),
        "expert_used_count": config.integer("num_experts_per_tok", 8),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


@architecture("qwen3moe", checkpoint=Checkpoint(["qwen3_moe"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        x = x + self_attention(g, p, block, step, h, head_norms=(block["attn_q_norm"], block["attn_k_norm"]))
        x = x + feed_forward(g, p, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x)


def feed_forward(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    if "ffn_gate" in w:  # a config may keep some layers dense
        return gated_feed_forward(g, w, x)
    inner = p.integer("expert_feed_forward_length", 0, layer=w.index, lowest=0)
    inner = inner or p.feed_forward_width(w.index) // p.integer("expert_used_count", layer=w.index)
    return mixture_of_experts(g, p, w, x, inner=inner, renormalise=p.flag("expert_weights_norm", True))
