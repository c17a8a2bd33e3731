"""Qwen2, Qwen2.5 and QwQ: Llama's decoder, with biases on queries, keys and values."""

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

DEFAULTS = {"rms_norm_eps": 1e-6, "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}


def settings(config: Settings) -> dict[str, Any]:
    return decoder_settings(config.with_defaults(**DEFAULTS), partial_rope=False)


@architecture("qwen2", checkpoint=Checkpoint(["qwen2"], settings=settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x)
