"""Granite: Llama's decoder, with a scale on the embeddings, the scores, each branch and the logits."""

from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    cached_attention,
    decoder_settings,
    embed,
    gated_feed_forward,
    linear,
    output_head,
    query_key_value,
    rotate,
)


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(rms_norm_eps=1e-6).without("sliding_window", "layer_types")
    return decoder_settings(config, partial_rope=False) | {
        "embedding_scale": config.number("embedding_multiplier", 1),
        "attention.scale": config.number("attention_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


@architecture("granite", checkpoint=Checkpoint(["granite"], settings=settings), adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    rotates = p.flag("rope.scaling.finetuned", True)  # GGUF borrows this key to turn rope off
    branch_scale = p.number("residual_scale", 0) or 1
    x = embed(g, p, w, step) * (p.number("embedding_scale", 0) or 1)
    for block in w.blocks():
        x = x + attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps), rotates) * branch_scale
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps)) * branch_scale
    return output_head(g, p, w, step, x) * (1 / p.number("logit_scale", above=0))


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node, rotates: bool) -> Node:
    q, k, v = query_key_value(g, p, w, x)
    if rotates:
        q, k = rotate(g, p, w, step, q), rotate(g, p, w, step, k)
    scale = p.number("attention.scale", 0) or p.head_size**-0.5
    return linear(g, w, "attn_output", cached_attention(g, step, q, k, v, scale=scale), p.width)
