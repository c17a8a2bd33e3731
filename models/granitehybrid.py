"""Granite 4: Mamba-2 in most layers and attention in the rest, with Granite's scales and often with experts."""

from dataclasses import replace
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
    decoder_settings,
    embed,
    gated_feed_forward,
    granite,
    granitemoe,
    mamba2,
    mamba2_names,
    mamba2_settings,
    output_head,
)

MAMBA, ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")
NAMES: Names = {**granitemoe.NAMES, **mamba2_names("mamba")}
DENSE_NAMES: Names = {  # without experts, GGUF calls the shared one the feed-forward
    **{ours: theirs for ours, theirs in NAMES.items() if not ours.endswith("_shexp")},
    **{ours.removesuffix("_shexp"): theirs for ours, theirs in NAMES.items() if ours.endswith("_shexp")},
}


def expert_count(config: Settings) -> int:
    return config.integer("num_local_experts", 8, lowest=0)


def settings(config: Settings) -> dict[str, Any]:
    keys = decoder_settings(config.without("sliding_window"), partial_rope=False)
    kinds = config.choices("layer_types", (*MAMBA, *ATTENTION), ["mamba"] * keys["block_count"])
    experts, shared = expert_count(config), config.integer("shared_intermediate_size", 1024)
    keys |= mamba2_settings(
        config,
        heads=config.integer("mamba_n_heads", 128),
        inner=config.integer("mamba_expand", 2) * keys["embedding_length"],
        groups=config.integer("mamba_n_groups", 1),
        state_size=config.integer("mamba_d_state", 256),
        taps=config.integer("mamba_d_conv", 4),
    )
    return keys | {
        "attention.head_count_kv": [keys["attention.head_count_kv"] * (kind in ATTENTION) for kind in kinds],
        "rope.scaling.finetuned": config.get("position_embedding_type") == "rope",
        "feed_forward_length": keys["feed_forward_length"] if experts else shared,
        "expert_shared_feed_forward_length": shared,
        "expert_count": experts,
        "expert_used_count": config.integer("num_experts_per_tok", 2) if experts else 0,
        **{ours: config.number(theirs, 1) for ours, theirs in granitemoe.SCALES.items()},
    }


DENSE = Checkpoint(["granitemoehybrid"], DENSE_NAMES, settings)
SPARSE = Checkpoint(["granitemoehybrid"], NAMES, settings, when=lambda config: expert_count(config) > 0)


@architecture("granitehybrid", checkpoint=SPARSE, adjacent_rope=True)
@architecture("granitehybrid", checkpoint=DENSE, adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    embedding_scale, branch_scale = (p.number(key, 0) or 1 for key in ("embedding_scale", "residual_scale"))
    rotates = p.flag("rope.scaling.finetuned", True)  # GGUF borrows this key to turn rope off
    x = embed(g, p, w, step) * embedding_scale
    for block in w.blocks():
        h = g.rms_norm(x, block["attn_norm"], p.norm_eps)
        if p.attends(block.index):
            x = x + granite.attention(g, p, block, step, h, rotates) * branch_scale
        else:
            x = x + mamba2(g, p, block, step, h) * branch_scale
        h = g.rms_norm(x, block["ffn_norm"], p.norm_eps)
        h = granitemoe.feed_forward(g, p, block, h) if p.get("expert_count") else gated_feed_forward(g, block, h)
        x = x + h * branch_scale
    return output_head(g, p, w, step, x) * (1 / (p.number("logit_scale", 0) or 1))


def only_attends(config: Settings) -> bool:
    return set(config.choices("layer_types", (*MAMBA, *ATTENTION), ["mamba"])) <= set(ATTENTION)


def plain_settings(config: Settings) -> dict[str, Any]:
    unused = ("ssm.",) if expert_count(config) else ("ssm.", "expert_")
    return {key: value for key, value in settings(config).items() if not key.startswith(unused)}


def only_attends_with_experts(config: Settings) -> bool:
    return only_attends(config) and expert_count(config) > 0


# Without Mamba-2 it is a plain Granite, and llama.cpp runs it only under that name.
PLAIN = replace(DENSE, settings=plain_settings, when=only_attends)
PLAIN_SPARSE = replace(SPARSE, settings=plain_settings, when=only_attends_with_experts)
architecture("granite", checkpoint=PLAIN, adjacent_rope=True)(granite.build)
architecture("granitemoe", checkpoint=PLAIN_SPARSE, adjacent_rope=True)(granitemoe.build)
