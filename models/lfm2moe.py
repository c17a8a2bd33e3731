"""LFM2-MoE: LFM2 with experts after the first layers. A bias steers their choice, and leaves their weights alone."""

from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Names,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    gated_feed_forward,
    lfm2,
    mixture_of_experts,
    routing,
    stacked_experts,
)

NAMES: Names = {
    **lfm2.NAMES,
    **stacked_experts("feed_forward", gate="w1", up="w3", down="w2"),
    "blk.{layer}.exp_probs_b": "layers.{layer}.feed_forward.expert",  # its bias is expert_bias
}
SIGMOID = 2


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config()
    return lfm2.family_settings(config) | {
        "leading_dense_block_count": config.integer("num_dense_layers", 2, lowest=0),
        "expert_count": config.integer("num_experts", 32),
        "expert_used_count": config.integer("num_experts_per_tok", 4),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", 1792),
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1, above=0),
    }


def has_experts(config: Settings) -> bool:
    return "lfm2_moe" in (config.get("model_type"), config.section("text_config").get("model_type"))


CHECKPOINT = Checkpoint(["lfm2_moe", "lfm2_vl"], NAMES, settings, lfm2.PREFIXES, lfm2.IGNORED, when=has_experts)


@architecture("lfm2moe", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return lfm2.decoder(g, p, w, step, feed_forward)


def feed_forward(g: Builder, w: Weights, x: Node) -> Node:
    p = w.params
    if w.index < p.integer("leading_dense_block_count", 0, lowest=0):
        return gated_feed_forward(g, w, x)
    route = routing(g, w, "sigmoid", renormalise=True)
    return mixture_of_experts(g, p, w, x, inner=p.integer("expert_feed_forward_length", layer=w.index), route=route)
