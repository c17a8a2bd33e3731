"""Gemma 2: norms on both sides of each branch, a window in every other layer, and soft caps on scores and logits."""

from typing import Any

from ..graph import Builder, Node
from . import (
    DECODER_NAMES,
    Checkpoint,
    Params,
    Settings,
    Source,
    Step,
    Weights,
    architecture,
    cached_attention,
    decoder_settings,
    embed,
    gated_feed_forward,
    linear,
    output_logits,
    query_key_value,
    rotate,
)

NORMS = {
    "attn_norm": "input",
    "post_attention_norm": "post_attention",
    "ffn_norm": "pre_feedforward",
    "post_ffw_norm": "post_feedforward",
}
NAMES = {  # checkpoints hold each norm's difference from 1
    **DECODER_NAMES,
    **{f"blk.{{layer}}.{ours}": Source(f"layers.{{layer}}.{name}_layernorm", add=1) for ours, name in NORMS.items()},
    "output_norm": Source("norm", add=1),
}
CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "rms_norm_eps": 1e-6, "sliding_window": 4096, **CAPS}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", False)
    config = config.without("hidden_act", "use_sliding_window", "sliding_window_pattern")
    return {
        "attention.sliding_window": 0,
        **decoder_settings(config, partial_rope=False),
        **{key: config.number(key, 0) for key in CAPS},
        "attention.scale": config.integer("query_pre_attn_scalar", 256) ** -0.5,
    }


@architecture("gemma2", checkpoint=Checkpoint(["gemma2"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    def norm(weights: Weights, name: str, x: Node) -> Node:
        return g.rms_norm(x, weights[name], p.norm_eps)

    p.require("hidden_activation", "gelu", "geglu")
    p = p.with_defaults(**CAPS, **{"attention.sliding_window": 4096})  # the first files lack these
    x = embed(g, p, w, step) * p.width**0.5
    for block in w.blocks():
        x = x + norm(block, "post_attention_norm", attention(g, p, block, step, norm(block, "attn_norm", x)))
        x = x + norm(block, "post_ffw_norm", gated_feed_forward(g, block, norm(block, "ffn_norm", x), "gelu_tanh"))
    logits = output_logits(g, w, norm(w, "output_norm", g.take_rows(x, step.output_rows)))
    return g.soft_cap(logits, p.number("final_logit_softcapping"))


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    q, k, v = query_key_value(g, p, w, x)
    q, k = rotate(g, p, w, step, q), rotate(g, p, w, step, k)
    # The converter drops the scale. Only the 27B model, known by its 46 layers, departs from the usual one.
    scale = p.number("attention.scale", 0) or (p.width / p.heads(w.index) if p.layers == 46 else p.head_size) ** -0.5
    window, cap = p.window(w.index, period=2), p.number("attn_logit_softcapping")
    attended = cached_attention(g, step, q, k, v, scale=scale, window=window, soft_cap=cap)
    return linear(g, w, "attn_output", attended, p.width)
