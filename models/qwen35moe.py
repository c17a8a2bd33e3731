"""Qwen3.5 with experts: a few of many narrow ones, beside a shared one that has a gate."""

from dataclasses import replace
from typing import Any

from ..graph import Builder, Node
from . import Params, Settings, Step, Weights, architecture, qwen35
from .qwen2moe import EXPERT_NAMES, expert_settings, experts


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
