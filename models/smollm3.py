"""SmolLM3: Llama's decoder, in which every fourth layer has no rope."""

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

PERIOD = 4
DEFAULTS = {"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6, "use_sliding_window": False}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS)
    if "layer_types" in config:  # the switch only serves to derive them
        config = config.with_values(use_sliding_window=True)
    keys = decoder_settings(config.without("max_window_layers", "sliding_window_pattern"), partial_rope=False)
    period = config.integer("no_rope_layer_interval", PERIOD)
    if "no_rope_layers" in config:  # despite its name, 1 means that the layer rotates
        rotates = config.flags("no_rope_layers", keys["block_count"])
    else:
        rotates = [(layer + 1) % period > 0 for layer in range(keys["block_count"])]
    if "attention.sliding_window" in keys:
        keys.setdefault("attention.sliding_window_pattern", [not each for each in rotates])
    return keys | {"attention.rope_pattern": rotates}


@architecture("smollm3", checkpoint=Checkpoint(["smollm3"], settings=settings), adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p = p.with_defaults(**{"attention.rope_pattern": [(layer + 1) % PERIOD > 0 for layer in range(p.layers)]})
    x = embed(g, p, w, step)
    for block, rotates in zip(w.blocks(), p.flags("attention.rope_pattern", p.layers), strict=True):
        q, k, v = query_key_value(g, p, block, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        if rotates:
            q, k = rotate(g, p, block, step, q), rotate(g, p, block, step, k)
        attended = cached_attention(g, step, q, k, v, scale=p.head_size**-0.5, window=p.window(block.index))
        x = x + linear(g, block, "attn_output", attended, p.width)
        x = x + gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x)
