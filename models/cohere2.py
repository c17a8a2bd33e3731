"""Command R7B and Command A: attention beside the feed-forward. Every fourth layer sees all, and has no rope."""

from dataclasses import replace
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
    layer_norm,
    linear,
    output_logits,
    query_key_value,
    rotate,
)

PERIOD = 4


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(layer_norm_eps=1e-5, sliding_window=4096)
    keys = decoder_settings(config.without("rms_norm_eps", "head_dim", "use_sliding_window"), partial_rope=False)
    return {"rope.scaling.type": "none", **keys, "logit_scale": config.number("logit_scale", 0.0625, above=0)}


@architecture("cohere2", checkpoint=Checkpoint(["cohere2"], settings=settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p = replace(p, adjacent_rope=True)  # in checkpoints too
    x = embed(g, p, w, step)
    for block in w.blocks():
        h = layer_norm(g, block, "attn_norm", x)
        x = x + attention(g, p, block, step, h) + gated_feed_forward(g, block, h)
    x = layer_norm(g, w, "output_norm", g.take_rows(x, step.output_rows))
    return output_logits(g, w, x) * (p.number("logit_scale") or 1)


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    q, k, v = query_key_value(g, p, w, x)
    if window := p.window(w.index, PERIOD):
        q, k = rotate(g, p, w, step, q), rotate(g, p, w, step, k)
    attended = cached_attention(g, step, q, k, v, scale=p.head_size**-0.5, window=window)
    return linear(g, w, "attn_output", attended, p.width)
