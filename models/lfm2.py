"""LFM2: a short convolution between two gates in most layers, and attention in the rest."""

from collections.abc import Callable
from typing import Any

from ..graph import Builder, Node
from . import (
    DECODER_NAMES,
    Checkpoint,
    Names,
    Params,
    Settings,
    Source,
    Step,
    Weights,
    architecture,
    decoder_settings,
    embed,
    gated_feed_forward,
    linear,
    output_head,
    self_attention,
)

IN_A_LAYER = {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}
NAMES: Names = {
    **DECODER_NAMES,
    **{"blk.{layer}." + ours: "layers.{layer}." + theirs for ours, theirs in IN_A_LAYER.items()},
    "blk.{layer}.shortconv.conv": Source("layers.{layer}.conv.conv", shape=lambda p: (p.width, -1)),
    "token_embd_norm": "embedding_norm",  # despite its name, it comes last
}
DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6}


def family_settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS).without("rms_norm_eps", "hidden_act", "sliding_window")
    keys = decoder_settings(config, partial_rope=False)
    layers = range(keys["block_count"])
    listed = () if "layer_types" in config else config.choices("full_attn_idxs", layers, list(layers))
    usual = ["full_attention" if layer in listed else "conv" for layer in layers]
    kinds = config.choices("layer_types", ("conv", "full_attention", "attention"), usual)
    return keys | {
        "attention.head_count_kv": [keys["attention.head_count_kv"] * (kind != "conv") for kind in kinds],
        "shortconv.l_cache": config.integer("conv_L_cache", 3),
    }


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config()
    config = config.with_defaults(block_ffn_dim_multiplier=1)
    inner = config.integer("block_ff_dim", config.integer("intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if "block_ffn_dim_multiplier" in config:
            inner = int(inner * config.number("block_ffn_dim_multiplier"))
            inner += -inner % config.integer("block_multiple_of", 256)
    return family_settings(config.with_values(intermediate_size=inner))


PREFIXES = ["model.language_model.", "language_model.model.", "language_model.", "model."]
IGNORED = ["vision_tower", "multi_modal_projector"]
CHECKPOINT = Checkpoint(["lfm2", "lfm2_vl"], NAMES, settings, PREFIXES, IGNORED)


@architecture("lfm2", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return decoder(g, p, w, step, gated_feed_forward)


def decoder(
    g: Builder, p: Params, w: Weights, step: Step, feed_forward: Callable[[Builder, Weights, Node], Node]
) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        if p.attends(block.index):
            x = x + self_attention(g, p, block, step, h, head_norms=(block["attn_q_norm"], block["attn_k_norm"]))
        else:
            x = x + short_convolution(g, p, block, step, h)
        x = x + feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps))
    return output_head(g, p, w, step, x, "token_embd_norm")


def short_convolution(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    b, c, x = g.split(linear(g, w, "shortconv.in_proj", x, 3 * p.width), p.width, p.width, p.width)
    x = step.convolve(b * x, w.shaped("shortconv.conv", p.width, p.integer("shortconv.l_cache")))
    bias = w.bias("shortconv.conv")
    return linear(g, w, "shortconv.out_proj", c * (x if bias is None else x + bias), p.width)
