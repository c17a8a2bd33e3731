"""Qwen3-Next: the mathematics of Qwen3.5 with experts. Its projections are laid out key head by key head."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph import Builder, Node
from . import Checkpoint, Names, Params, Settings, Source, Step, Weights, architecture, linear
from .qwen2moe import EXPERT_NAMES, expert_settings, experts
from .qwen35 import (
    DELTA,
    FAMILY_NAMES,
    MTP_PREFIXES,
    channels_by_taps,
    decoder,
    delta_sizes,
    family_settings,
    gated_attention,
    gated_delta_rule,
    is_recurrent,
)


def group_sizes(p: Params) -> tuple[int, int, int, int]:
    """What one key head has of q, k, v and the gate."""
    key, values = p.integer("ssm.state_size"), p.integer("ssm.inner_size") // p.integer("ssm.group_count")
    return key, key, values, values


def ungrouped(p: Params, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    groups = rows.reshape(p.integer("ssm.group_count"), sum(group_sizes(p)))
    return [part.ravel() for part in np.split(groups, np.cumsum(group_sizes(p))[:-1], axis=1)]


NAMES: Names = {
    **FAMILY_NAMES,
    **EXPERT_NAMES,
    "blk.{layer}.attn_qkv": Source(f"{DELTA}.in_proj_qkvz", row_order=lambda p, r: np.hstack(ungrouped(p, r)[:3])),
    "blk.{layer}.attn_gate": Source(f"{DELTA}.in_proj_qkvz", row_order=lambda p, r: ungrouped(p, r)[3]),
    "blk.{layer}.ssm_ba": f"{DELTA}.in_proj_ba",
    "blk.{layer}.ssm_conv1d": Source(f"{DELTA}.conv1d", shape=channels_by_taps),
    "blk.{layer}.ssm_a": Source(f"{DELTA}.A_log", function=lambda log: -np.exp(log)),
    "blk.{layer}.ssm_dt": f"{DELTA}.dt",
    "blk.{layer}.ssm_out": f"{DELTA}.out_proj",
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(
        intermediate_size=5632, num_key_value_heads=2, num_experts=512, num_experts_per_tok=10
    )
    return (
        family_settings(config) | expert_settings(config) | {"expert_weights_norm": config.flag("norm_topk_prob", True)}
    )


@architecture("qwen3next", checkpoint=Checkpoint(["qwen3_next"], NAMES, settings, mtp_prefixes=MTP_PREFIXES))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return decoder(g, p, w, step, layer)


def layer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    mixer = delta_mixer if is_recurrent(p, w.index) else gated_attention
    x = x + mixer(g, p, w, step, g.rms_norm(x, w["attn_norm"], p.norm_eps))
    return x + experts(g, p, w, g.rms_norm(x, w["post_attention_norm"], p.norm_eps))


def delta_mixer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    (channels, inner, heads), key_heads = delta_sizes(p), p.integer("ssm.group_count")

    def grouped(name: str, *sizes: int) -> tuple[Node, ...]:
        return g.split(g.split_heads(linear(g, w, name, x, key_heads * sum(sizes)), sum(sizes)), *sizes)

    if "ssm_in" in w:  # the first files kept the checkpoint's one matrix
        *parts, gate = map(g.merge_heads, grouped("ssm_in", *group_sizes(p)))
        qkv = g.concat(parts)
    else:
        qkv, gate = linear(g, w, "attn_qkv", x, channels), linear(g, w, "attn_gate", x, inner)
    beta, alpha = grouped("ssm_ba", *[max(heads // key_heads, 1)] * 2)
    return gated_delta_rule(g, p, w, step, qkv, gate, beta, alpha, tiled=False)
