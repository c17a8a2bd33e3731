"""Nemotron 3: Nemotron-H with layers of experts, which have no gate."""

from dataclasses import replace
from typing import Any

from ..graph import Builder, Node
from . import Names, Params, Settings, Step, Weights, architecture, linear, multi_token_prediction, nemotron_h, routing

MIXER = nemotron_h.MIXER
IN_A_MIXER = {
    "ffn_gate_inp": "gate",
    "exp_probs_b": "gate.e_score_correction",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
    "ffn_up_shexp": "shared_experts.up_proj",
    "ffn_down_shexp": "shared_experts.down_proj",
}
NAMES: Names = {
    **nemotron_h.NAMES,
    **{"blk.{layer}." + ours: f"{MIXER}.{theirs}" for ours, theirs in IN_A_MIXER.items()},
    "blk.{layer}.ffn_up_exps": [MIXER + ".experts.{expert}.up_proj", MIXER + ".experts.up_proj"],
    "blk.{layer}.ffn_down_exps": [MIXER + ".experts.{expert}.down_proj", MIXER + ".experts.down_proj"],
    **{"blk.{layer}.nextn." + name: "layers.{layer}." + name for name in ("enorm", "hnorm", "eh_proj")},
    "blk.{layer}.post_attention_norm": "layers.{layer}.second_norm",
    "blk.{layer}.nextn.shared_head_norm": "layers.{layer}.final_layernorm",
}
MTP_PREFIXES = {"mtp.layers.1.norm.": "second_norm.", "mtp.layers.0.": "", "mtp.layers.1.": "", "mtp.": "mtp."}
"""A checkpoint has the block as two layers: attention, then experts."""
SIGMOID = 2


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config()
    return nemotron_h.settings(config) | {
        "expert_count": config.integer("n_routed_experts", config.integer("num_local_experts", 8)),
        "expert_used_count": config.integer("num_experts_per_tok", 2),
        "expert_group_count": config.integer("n_group", 1),
        "expert_group_used_count": config.integer("topk_group", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1, above=0),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", 7688),
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": config.integer("moe_shared_expert_intermediate_size", 7688),
        "moe_latent_size": config.integer("moe_latent_size", 0, lowest=0),
    }


def has_experts(config: Settings) -> bool:
    return "E" in nemotron_h.pattern_of(config.text_config())


CHECKPOINT = replace(
    nemotron_h.CHECKPOINT,
    names=NAMES,
    settings=settings,
    ignored=[nemotron_h.OTHER_TOWERS],
    mtp_prefixes=MTP_PREFIXES,
    when=has_experts,
)


@architecture("nemotron_h_moe", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = nemotron_h.layers(g, p, w, step, experts)
    multi_token_prediction(g, p, w, step, x, mtp_layer)
    return nemotron_h.head(g, p, w, step, x)


def mtp_layer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    x = x + nemotron_h.attention(g, p, w, step, g.rms_norm(x, w["attn_norm"], p.norm_eps))
    return x + experts(g, w, g.rms_norm(x, w["post_attention_norm"], p.norm_eps))


def experts(g: Builder, w: Weights, x: Node) -> Node:
    """The routed ones may work in a narrower, latent space. One more is always on."""
    if "ffn_gate_inp" not in w:
        return nemotron_h.feed_forward(g, w, x)
    p = w.params
    count, route = p.integer("expert_count"), routing(g, w, "sigmoid")
    chosen, weights = route(linear(g, w, "ffn_gate_inp", x, count), p.integer("expert_used_count", layer=w.index))
    inner, latent = p.integer("expert_feed_forward_length", layer=w.index), p.integer("moe_latent_size", 0, lowest=0)
    h = linear(g, w, "ffn_latent_down", x, latent) if latent else x
    h = g.expert_linear(h, w.shaped("ffn_up_exps", count, inner, latent or p.width), chosen)
    h = g.expert_linear(
        g.activation(h, "relu") ** 2, w.shaped("ffn_down_exps", count, latent or p.width, inner), chosen
    )
    h = g.combine_experts(h, weights)
    routed = linear(g, w, "ffn_latent_up", h, p.width) if latent else h
    return routed + nemotron_h.feed_forward(g, w, x, "_shexp", p.integer("expert_shared_feed_forward_length"))
