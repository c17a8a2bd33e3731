"""Qwen3: a pre-norm decoder that normalises each query and key head before rotating it."""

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


def settings(config: Settings) -> dict[str, Any]:
    windows = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
    return decoder_settings(config.with_defaults(head_dim=128, rms_norm_eps=1e-6, **windows), partial_rope=False)


@architecture("qwen3", checkpoint=Checkpoint(["qwen3"], settings=settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        x = x + self_attention(g, p, block, step, h, head_norms=(block["attn_q_norm"], block["attn_k_norm"]))
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x)
