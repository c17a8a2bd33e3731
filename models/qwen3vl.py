"""Qwen3-VL's language model: Qwen3, with positions on three axes, and more of an image added after its first layers."""

from collections.abc import Callable
from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    decoder_settings,
    embed,
    gated_feed_forward,
    output_head,
    self_attention,
)
from .qwen35 import PREFIXES, rope_sections


def deepstack_layers(config: Settings) -> list[int]:
    """The tower's layers whose results are added. Qwen3.5 has none, whatever its config says."""
    vision = config.section("vision_config")
    layers = vision.get("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(layers, list):
        vision.refuse("deepstack_visual_indexes", "a list")
    return layers if config.get("model_type") in ("qwen3_vl", "qwen3_vl_moe") else []


def image_settings(config: Settings) -> dict[str, Any]:
    return rope_sections(config.text_config(), [24, 20, 20]) | {"n_deepstack_layers": len(deepstack_layers(config))}


def text_config(config: Settings) -> Settings:
    text = config.text_config().with_defaults(rope_theta=500000, max_position_embeddings=128000)
    return text.without("sliding_window", "layer_types")


def settings(config: Settings) -> dict[str, Any]:
    keys = decoder_settings(text_config(config).with_defaults(head_dim=128), partial_rope=False)
    return keys | image_settings(config)


CHECKPOINT = Checkpoint(["qwen3_vl", "qwen3_vl_text"], settings=settings, prefixes=PREFIXES, ignored=[r"\bvisual\."])


@architecture("qwen3vl", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return decoder(g, p, w, step, lambda block, x: gated_feed_forward(g, block, x))


def decoder(g: Builder, p: Params, w: Weights, step: Step, feed_forward: Callable[[Weights, Node], Node]) -> Node:
    x, deep = embed(g, p, w, step), p.integer("n_deepstack_layers", 0, lowest=0)
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        x = x + self_attention(g, p, block, step, h, head_norms=(block["attn_q_norm"], block["attn_k_norm"]))
        x = x + feed_forward(block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
        if block.index < deep and (features := step.image_features(block.index + 1)):
            x = x + features
    return output_head(g, p, w, step, x)
