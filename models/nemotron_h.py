"""Nemotron-H: each layer is one branch, which is Mamba-2, attention without rope, or a feed-forward."""

from collections.abc import Callable
from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Names,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    cached_attention,
    decoder_settings,
    embed,
    linear,
    mamba2,
    mamba2_names,
    mamba2_settings,
    output_head,
    query_key_value,
)

MIXER = "layers.{layer}.mixer"
IN_A_MIXER = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}
NAMES: Names = {
    "token_embd": ["embeddings", "embedding"],
    "output_norm": "norm_f",
    "output": "lm_head",
    "blk.{layer}.attn_norm": "layers.{layer}.norm",
    **{"blk.{layer}." + ours: f"{MIXER}.{theirs}" for ours, theirs in IN_A_MIXER.items()},
    **mamba2_names("mixer"),
}
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "intermediate_size": 21504}


def pattern_of(config: Settings) -> str:
    """A letter for each layer."""
    for key in ("layer_types", "layers_block_type"):
        if key in config:
            return "".join(LETTERS[kind] for kind in config.choices(key, list(LETTERS)))
    pattern = config.get("hybrid_override_pattern")
    if not isinstance(pattern, str) or not set(pattern) <= set(LETTERS.values()):
        config.refuse("hybrid_override_pattern", "a letter for each layer: M, *, - or E")
    return pattern


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config().with_defaults(**DEFAULTS, layer_norm_epsilon=1e-5)
    config.require("mlp_hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu", "swish")
    pattern, heads = pattern_of(config), config.integer("mamba_num_heads", 128)
    of_experts = ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group")
    of_no_effect = ("sliding_window", "rms_norm_eps", "norm_eps", "hidden_act", "rescale_prenorm_residual")
    sizes = config.without("layer_types", *of_experts, *of_no_effect).with_values(num_hidden_layers=len(pattern))
    keys = decoder_settings(sizes, partial_rope=False)
    widths = {"-": keys["feed_forward_length"], "E": config.integer("moe_intermediate_size", 7688)}
    keys |= mamba2_settings(
        config.with_values(time_step_limit=config.get("mamba_dt_limit", config.get("time_step_limit"))),
        heads=heads,
        inner=heads * config.integer("mamba_head_dim", 64),
        groups=config.integer("mamba_n_groups", config.integer("n_groups", 8)),
        state_size=config.integer("ssm_state_size", 128),
        taps=config.integer("mamba_d_conv", config.integer("conv_kernel", 4)),
    )
    keys["attention.head_count_kv"] = [keys["attention.head_count_kv"] * (letter == "*") for letter in pattern]
    keys["feed_forward_length"] = [widths.get(letter, 0) for letter in pattern]
    keys["rope.scaling.finetuned"] = False
    return keys


OTHER_TOWERS = r"^(vision_|sound_|mlp1\.|multi_modal_projector|audio_tower|embed_audio)"
CHECKPOINT = Checkpoint(
    ["nemotron_h", "nemotron_h_omni"],
    NAMES,
    settings,
    prefixes=["language_model.backbone.", "language_model.model.", "language_model.", "backbone.", "model."],
    ignored=[r"(^|\.)mtp\.", OTHER_TOWERS],
)


@architecture("nemotron_h", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return head(g, p, w, step, layers(g, p, w, step, feed_forward))


def layers(
    g: Builder, p: Params, w: Weights, step: Step, feed_forward: Callable[[Builder, Weights, Node], Node]
) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        if width_of(block) or "ffn_up" in block:
            x = x + feed_forward(g, block, h)
        else:
            x = x + (attention if p.attends(block.index) else mamba2)(g, p, block, step, h)
    return x


def head(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    return output_head(g, p, w, step, x)


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    attended = cached_attention(g, step, *query_key_value(g, p, w, x), scale=p.head_size**-0.5)
    return linear(g, w, "attn_output", attended, p.width)


def feed_forward(g: Builder, w: Weights, x: Node, suffix: str = "", inner: int | None = None) -> Node:
    up = linear(g, w, f"ffn_up{suffix}", x, inner or width_of(w))
    return linear(g, w, f"ffn_down{suffix}", g.activation(up, "relu") ** 2, x.type.bounds[-1])


def width_of(w: Weights) -> int | None:
    """Of a layer's feed-forward. With transformers 5, llama.cpp's converter gives a dense one none."""
    return w.params.integer("feed_forward_length", layer=w.index, lowest=0) or None
