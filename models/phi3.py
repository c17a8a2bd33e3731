"""Phi-3 and Phi-4: Llama's decoder with fused matrices, a sliding window, and often LongRoPE."""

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
    linear,
    output_head,
    self_attention,
)

NAMES = {
    **DECODER_NAMES,
    "blk.{layer}.attn_qkv": "layers.{layer}.self_attn.qkv_proj",
    "blk.{layer}.ffn_up": "layers.{layer}.mlp.gate_up_proj",
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    for name in ("rope_scaling", "rope_parameters"):
        rope = config.section(name)
        if rope.get("rope_type", rope.get("type")) == "yarn":  # an early name of LongRoPE
            config = config.with_values(**{name: rope.with_values(rope_type="longrope").values})
    return {
        "rope.scaling.original_context_length": config.integer("original_max_position_embeddings", 4096),
        "attention.sliding_window": 0,
        **decoder_settings(config.without("layer_types", "use_sliding_window", "sliding_window_pattern")),
    }


@architecture("phi3", checkpoint=Checkpoint(["phi3"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + feed_forward(g, p, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x)


def feed_forward(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    inner = p.feed_forward_width(w.index)
    gate, up = g.split(linear(g, w, "ffn_up", x, 2 * inner), inner, inner)
    return linear(g, w, "ffn_down", g.activation(gate, "silu") * up, p.width)
