"""Granite-MoE: Granite's decoder with a mixture of experts, and in some models one more that is always on."""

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
)

MOE, SHARED = "layers.{layer}.block_sparse_moe", "layers.{layer}.shared_mlp"
GATE_AND_UP = (f"{MOE}.input_linear", f"{MOE}.experts.gate_up_proj")
NAMES: Names = {
    **DECODER_NAMES,
    "blk.{layer}.ffn_gate_inp": [f"{MOE}.router.layer", f"{MOE}.router"],
    "blk.{layer}.ffn_gate_exps": [Source(name, half=0) for name in GATE_AND_UP],
    "blk.{layer}.ffn_up_exps": [Source(name, half=1) for name in GATE_AND_UP],
    "blk.{layer}.ffn_down_exps": [f"{MOE}.output_linear", f"{MOE}.experts.down_proj"],
    "blk.{layer}.ffn_gate_shexp": Source(f"{SHARED}.input_linear", half=0),
    "blk.{layer}.ffn_up_shexp": Source(f"{SHARED}.input_linear", half=1),
    "blk.{layer}.ffn_down_shexp": f"{SHARED}.output_linear",
}
SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(rms_norm_eps=1e-6).without("sliding_window", "layer_types")
    keys = decoder_settings(config, partial_rope=False)
    keys |= {ours: config.number(theirs, 1) for ours, theirs in SCALES.items()}
    keys["expert_count"] = config.integer("num_local_experts", 8)
    keys["expert_used_count"] = config.integer("num_experts_per_tok", 2)
    if shared := config.integer("shared_intermediate_size", 0, lowest=0):
        keys["expert_shared_feed_forward_length"] = shared
    return keys


CHECKPOINT = Checkpoint(["granitemoe", "granitemoeshared"], NAMES, settings)


@architecture("granitemoe", checkpoint=CHECKPOINT, adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    embedding_scale, branch_scale = (p.number(key, 0) or 1 for key in ("embedding_scale", "residual_scale"))
    x = embed(g, p, w, step) * embedding_scale
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        x = x + self_attention(g, p, block, step, h, p.number("attention.scale", 0)) * branch_scale
        x = x + feed_forward(g, p, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps)) * branch_scale
    return output_head(g, p, w, step, x) * (1 / p.number("logit_scale", above=0))


def feed_forward(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    routed = mixture_of_experts(g, p, w, x)
    shared = p.integer("expert_shared_feed_forward_length", 0, lowest=0)
    return routed + gated_feed_forward(g, w, x, suffix="_shexp", inner=shared) if shared else routed
