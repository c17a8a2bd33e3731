"""Qwen3: a pre-norm decoder that normalises each query and key head before rotating it."""

from typing import Any

from ..graph import Builder, Node
from . import qwen2
from .common.checkpoint import Checkpoint
from .common.layers import cached_attention, embed, gated_feed_forward, linear, output_logits, query_key_value, rotate
from .common.params import Params
from .common.registry import architecture
from .common.settings import Settings
from .common.step import Step
from .common.weights import Weights


def settings(config: Settings) -> dict[str, Any]:
    return qwen2.settings(config.with_defaults(head_dim=128))


@architecture("qwen3", checkpoint=Checkpoint(["qwen3"], settings=settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + attention(g, p, block, step, x)
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_logits(g, w, g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps))


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    q, k, v = query_key_value(g, p, w, g.rms_norm(x, w["attn_norm"], p.norm_eps))
    q = rotate(g, p, w, step, g.rms_norm(q, w["attn_q_norm"], p.norm_eps))
    k = rotate(g, p, w, step, g.rms_norm(k, w["attn_k_norm"], p.norm_eps))
    attended = cached_attention(g, step, q, k, v, scale=p.head_size**-0.5, window=p.window(w.index))
    return linear(g, w, "attn_output", attended, p.width)
