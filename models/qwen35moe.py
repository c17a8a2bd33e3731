"""Qwen3.5 with experts: a few of many narrow ones, beside a shared one that has a gate."""

from dataclasses import replace
from typing import Any

from ..graph import Builder, Node
from . import (
    Names,
    Params,
    Settings,
    Source,
    Step,
    Weights,
    architecture,
    gated_feed_forward,
    mixture_of_experts,
    qwen35,
    stacked_experts,
)

SHARED = "layers.{layer}.mlp.shared_expert"
EXPERT_NAMES: Names = {
    **stacked_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    **{f"blk.{{layer}}.ffn_{part}_shexp": f"{SHARED}.{part}_proj" for part in ("gate", "up", "down")},
    "blk.{layer}.ffn_gate_inp_shexp": Source(f"{SHARED}_gate", shape=[-1]),
}


def expert_settings(config: Settings) -> dict[str, Any]:
    return {
        "expert_count": config.integer("num_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", 512),
        "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size", 512),
    }


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config().with_defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    keys = expert_settings(config)
    return qwen35.settings(config.with_defaults(intermediate_size=keys["expert_shared_feed_forward_length"])) | keys


CHECKPOINT = replace(
    qwen35.CHECKPOINT,
    model_types=["qwen3_5_moe", "qwen3_5_moe_text"],
    names={**qwen35.NAMES, **EXPERT_NAMES},
    settings=settings,
)


@architecture("qwen35moe", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return qwen35.decoder(g, p, w, step, layer)


def layer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    x = x + qwen35.mixer(g, p, w, step, g.rms_norm(x, w["attn_norm"], p.norm_eps))
    return x + experts(g, p, w, g.rms_norm(x, w["post_attention_norm"], p.norm_eps))


def experts(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    inner = p.integer("expert_feed_forward_length", 0, layer=w.index, lowest=0)
    inner = inner or p.feed_forward_width(w.index) // p.integer("expert_used_count", layer=w.index)
    routed = mixture_of_experts(g, p, w, x, inner=inner, renormalise=p.flag("expert_weights_norm", True))
    shared_inner = p.integer("expert_shared_feed_forward_length", 0, lowest=0)
    shared = gated_feed_forward(g, w, x, suffix="_shexp", inner=shared_inner)
    return routed + shared * g.sigmoid(g.sum(x * w["ffn_gate_inp_shexp"]))
