"""Phi-3 and Phi-4: Llama's decoder with fused matrices, a sliding window, and often LongRoPE."""

from typing import Any

from ..graph import Builder, Node
from .common.checkpoint import DECODER_NAMES, Checkpoint, decoder_settings
from .common.layers import embed, linear, output_logits, self_attention
from .common.params import Params
from .common.registry import architecture
from .common.settings import Settings
from .common.step import Step
from .common.weights import Weights

NAMES = {
    **DECODER_NAMES,
    "blk.{layer}.attn_qkv": "layers.{layer}.self_attn.qkv_proj",
    "blk.{layer}.ffn_up": "layers.{layer}.mlp.gate_up_proj",
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    scaling = config.section("rope_scaling")
    if scaling.get("type") == "yarn":  # an early name of LongRoPE
        config = Settings({**config.values, "rope_scaling": {**scaling.values, "type": "longrope"}}, config.source)
    return {
        "rope.scaling.original_context_length": config.integer("original_max_position_embeddings", 4096),
        "attention.sliding_window": config.integer("sliding_window", 0, lowest=0),
        **decoder_settings(config),
    }


@architecture("phi3", checkpoint=Checkpoint(["phi3"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + feed_forward(g, p, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_logits(g, w, g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps))


def feed_forward(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    inner = p.feed_forward_width(w.index)
    gate, up = g.split(linear(g, w, "ffn_up", x, 2 * inner), inner, inner)
    return linear(g, w, "ffn_down", g.activation(gate, "silu") * up, p.width)
