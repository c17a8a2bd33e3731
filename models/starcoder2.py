"""StarCoder2: GPT-2's layer norms, biases and feed-forward, with rope, GQA and a sliding window."""

from typing import Any

from ..graph import Builder, Node
from . import (
    DECODER_NAMES,
    Checkpoint,
    Names,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    decoder_settings,
    embed,
    feed_forward,
    layer_norm,
    output_logits,
    self_attention,
)

NAMES: Names = {
    **DECODER_NAMES,
    "blk.{layer}.ffn_up": "layers.{layer}.mlp.c_fc",
    "blk.{layer}.ffn_down": "layers.{layer}.mlp.c_proj",
}
PUBLISHED_WINDOW = 4096
"""Of every size. The converter drops it."""


def settings(config: Settings) -> dict[str, Any]:
    config.require("hidden_act", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
    config = config.without("hidden_act", "rms_norm_eps", "layer_types", "use_sliding_window", "sliding_window_pattern")
    config = config.with_defaults(num_key_value_heads=2, norm_epsilon=1e-5)
    return {"attention.sliding_window": 0, **decoder_settings(config, partial_rope=False)}


@architecture("starcoder2", checkpoint=Checkpoint(["starcoder2"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p.require("hidden_activation", "gelu")
    p = p.with_defaults(**{"attention.sliding_window": PUBLISHED_WINDOW})
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, layer_norm(g, block, "attn_norm", x))
        x = x + feed_forward(g, block, layer_norm(g, block, "ffn_norm", x), "gelu_tanh")
    return output_logits(g, w, layer_norm(g, w, "output_norm", g.take_rows(x, step.output_rows)))
