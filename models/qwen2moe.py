"""Qwen2-MoE: Qwen2's attention, and a few of many narrow experts beside a shared one that has a gate."""

from typing import Any

from ..graph import Builder, Node
from . import (
    DECODER_NAMES,
    Checkpoint,
    Names,
    Params,
    Settings,
    Source,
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

SHARED = "layers.{layer}.mlp.shared_expert"
EXPERT_NAMES: Names = {
    **stacked_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    **{f"blk.{{layer}}.ffn_{part}_shexp": f"{SHARED}.{part}_proj" for part in ("gate", "up", "down")},
    "blk.{layer}.ffn_gate_inp_shexp": Source(f"{SHARED}_gate", shape=[-1]),
}
DEFAULTS = {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def expert_settings(config: Settings) -> dict[str, Any]:
    return {
        "expert_count": config.integer("num_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", 512),
        "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size", 512),
    }


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS)
    keys = decoder_settings(config, partial_rope=False) | expert_settings(config)
    if "attention.sliding_window" in keys and "layer_types" not in config:  # unlike in Qwen2, early layers have it
        last = config.integer("max_window_layers", lowest=0)
        keys["attention.sliding_window_pattern"] = [n % 2 == 0 and n < last for n in range(keys["block_count"])]
    return keys | {"expert_weights_norm": config.flag("norm_topk_prob", False)}


@architecture("qwen2moe", checkpoint=Checkpoint(["qwen2_moe"], {**DECODER_NAMES, **EXPERT_NAMES}, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + experts(g, p, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps), renormalise=False)
    return output_head(g, p, w, step, x)


def experts(g: Builder, p: Params, w: Weights, x: Node, *, renormalise: bool = True) -> Node:
    """`renormalise` holds if the file is silent."""
    if "ffn_gate" in w:  # a config may keep some layers dense
        return gated_feed_forward(g, w, x)
    inner = p.integer("expert_feed_forward_length", 0, layer=w.index, lowest=0)
    inner = inner or p.feed_forward_width(w.index) // p.integer("expert_used_count", layer=w.index)
    routed = mixture_of_experts(g, p, w, x, inner=inner, renormalise=p.flag("expert_weights_norm", renormalise))
    shared_inner = p.integer("expert_shared_feed_forward_length", 0, lowest=0)
    shared = gated_feed_forward(g, w, x, suffix="_shexp", inner=shared_inner)
    return routed + shared * g.sigmoid(g.sum(x * w["ffn_gate_inp_shexp"]))
