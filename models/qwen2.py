"""Qwen2, Qwen2.5 and QwQ: Llama's decoder, with biases on queries, keys and values."""

from typing import Any

from ..graph import Builder, Node
from .common.checkpoint import Checkpoint, decoder_settings, local_layers
from .common.layers import embed, gated_feed_forward, output_logits, self_attention
from .common.params import Params
from .common.registry import architecture
from .common.settings import Settings
from .common.step import Step
from .common.weights import Weights


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(sliding_window=4096)
    keys = decoder_settings(config)
    if config.flag("use_sliding_window", False) and "sliding_window" in config:
        keys["attention.sliding_window"] = config.integer("sliding_window")
        keys["attention.sliding_window_pattern"] = local_layers(config) or _late_layers(config)
    return keys


def _late_layers(config: Settings) -> list[bool]:
    layers, first = config.integer("num_hidden_layers"), config.integer("max_window_layers", 28, lowest=0)
    return [layer >= first for layer in range(layers)]


@architecture("qwen2", checkpoint=Checkpoint(["qwen2"], settings=settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_logits(g, w, g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps))
