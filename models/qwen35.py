"""Qwen3.5 to 3.8: the gated delta rule in three layers of four, and attention with an output gate in the fourth."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    cached_attention,
    decoder_settings,
    embed,
    gated_feed_forward,
    linear,
    multi_token_prediction,
    output_head,
    query_key_value,
    rotate,
)

L2_EPS = 1e-6
"""In transformers, no config changes it."""
NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
DELTA = "layers.{layer}.linear_attn"
FAMILY_NAMES: Names = {  # checkpoints hold each norm's difference from 1, except the delta rule's
    **{ours: theirs for ours, theirs in DECODER_NAMES.items() if not ours.endswith("_norm")},
    **{"blk.{layer}." + ours: Source("layers.{layer}." + theirs, add=1) for ours, theirs in NORMS.items()},
    "output_norm": Source("norm", add=1),
    "blk.{layer}.ssm_norm": f"{DELTA}.norm",
    "blk.{layer}.nextn.eh_proj": "layers.{layer}.mtp.fc",
}
DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def tiled(p: Params, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """A checkpoint groups the value heads by their key head. In a GGUF they take the key heads in turn."""
    key_heads = p.integer("ssm.group_count")
    return rows.reshape(key_heads, p.integer("ssm.time_step_rank") // key_heads, -1).swapaxes(0, 1).ravel()


def values_tiled(p: Params, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    first_value = 2 * p.integer("ssm.group_count") * p.integer("ssm.state_size")
    return np.concatenate([rows[:first_value], tiled(p, rows[first_value:])])


def channels_by_taps(p: Params) -> tuple[int, int]:
    return -1, p.integer("ssm.conv_kernel")


NAMES: Names = {
    **FAMILY_NAMES,
    "blk.{layer}.attn_qkv": Source(f"{DELTA}.in_proj_qkv", row_order=values_tiled),
    "blk.{layer}.attn_gate": Source(f"{DELTA}.in_proj_z", row_order=tiled),
    "blk.{layer}.ssm_beta": Source(f"{DELTA}.in_proj_b", row_order=tiled),
    "blk.{layer}.ssm_alpha": Source(f"{DELTA}.in_proj_a", row_order=tiled),
    "blk.{layer}.ssm_conv1d": Source(f"{DELTA}.conv1d", shape=channels_by_taps, row_order=values_tiled),
    "blk.{layer}.ssm_a": Source(f"{DELTA}.A_log", row_order=tiled, function=lambda log: -np.exp(log)),
    "blk.{layer}.ssm_dt": Source(f"{DELTA}.dt", row_order=tiled),
    "blk.{layer}.ssm_out": Source(f"{DELTA}.out_proj", column_order=tiled),
}


def family_settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS)
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    keys = decoder_settings(config.without("sliding_window"))
    heads, period = config.integer("linear_num_value_heads"), config.integer("full_attention_interval", 4)
    kinds = config.choices("layer_types", ["linear_attention", "full_attention"], [])
    periodic = ((layer + 1) % period > 0 for layer in range(keys["block_count"]))
    keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds] or list(periodic)
    return keys | {
        "full_attention_interval": period,
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim", lowest=2),
        "ssm.state_size": config.integer("linear_key_head_dim"),
        "ssm.group_count": config.integer("linear_num_key_heads"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.integer("linear_value_head_dim"),
    }


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config().with_defaults(num_key_value_heads=4)
    return family_settings(config) | rope_sections(config, [11, 11, 10])


def rope_sections(config: Settings, usual: list[int]) -> dict[str, Any]:
    """Images have positions on three axes, each for a section of a head. In text all three are the same."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope = rope.with_defaults(mrope_section=usual)
    sections = [rope.integer("mrope_section", 0, layer=axis, lowest=0) for axis in range(3)]
    return {"rope.dimension_sections": [*sections, 0]}


PREFIXES = ["model.language_model.", "model."]
"""Not MLX's `language_model.model.`: its conversions have had 1 added to their norms."""
MTP_PREFIXES = {"mtp.layers.0.": "", "mtp.": "mtp."}
CHECKPOINT = Checkpoint(["qwen3_5", "qwen3_5_text"], NAMES, settings, PREFIXES, [r"\bvisual\."], MTP_PREFIXES)


@architecture("qwen35", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return decoder(g, p, w, step, layer)


def decoder(
    g: Builder, p: Params, w: Weights, step: Step, layer: Callable[[Builder, Params, Weights, Step, Node], Node]
) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = layer(g, p, block, step, x)
    multi_token_prediction(g, p, w, step, x, layer)
    return output_head(g, p, w, step, x)


def layer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    x = x + mixer(g, p, w, step, g.rms_norm(x, w["attn_norm"], p.norm_eps))
    return x + gated_feed_forward(g, w, g.rms_norm(x, w["post_attention_norm"], p.norm_eps))


def mixer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    if not is_recurrent(p, w.index):
        return gated_attention(g, p, w, step, x)
    channels, inner, heads = delta_sizes(p)
    qkv, gate = projections(g, w, x, "attn_qkv_gate", attn_qkv=channels, attn_gate=inner)
    beta, alpha = projections(g, w, x, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    return gated_delta_rule(g, p, w, step, qkv, gate, beta, alpha, tiled=True)


def is_recurrent(p: Params, layer: int) -> bool:
    if layer >= p.layers:  # a block that guesses further tokens
        return False
    if "attention.recurrent_layers" in p:
        return p.flags("attention.recurrent_layers", p.layers)[layer]
    return (layer + 1) % p.integer("full_attention_interval", 4) > 0


def delta_sizes(p: Params) -> tuple[int, int, int]:
    """The width of q, k and v together, that of v, and v's heads."""
    inner = p.integer("ssm.inner_size")
    return (
        2 * p.integer("ssm.group_count") * p.integer("ssm.state_size") + inner,
        inner,
        p.integer("ssm.time_step_rank"),
    )


def projections(g: Builder, w: Weights, x: Node, merged: str, **rows: int) -> tuple[Node, ...]:
    """Newer files hold the matrices as one."""
    if merged in w:
        return g.split(linear(g, w, merged, x, sum(rows.values())), *rows.values())
    return tuple(linear(g, w, name, x, count) for name, count in rows.items())


def gated_delta_rule(
    g: Builder, p: Params, w: Weights, step: Step, qkv: Node, gate: Node, beta: Node, alpha: Node, *, tiled: bool
) -> Node:
    """`beta` and `alpha` may come grouped by key head."""
    (channels, inner, heads), key_size = delta_sizes(p), p.integer("ssm.state_size")
    qkv = g.activation(step.convolve(qkv, w.shaped("ssm_conv1d", channels, p.integer("ssm.conv_kernel"))), "silu")
    q, k, v = g.split(qkv, (channels - inner) // 2, (channels - inner) // 2, inner)
    q, k = (x * g.rsqrt(g.sum(x * x) + L2_EPS) for x in (g.split_heads(q, key_size), g.split_heads(k, key_size)))
    v, gate = (g.split_heads(x, max(inner // heads, 1)) for x in (v, gate))
    a, bias = (g.reshape(w.shaped(name, heads), *alpha.shape[1:]) for name in ("ssm_a", "ssm_dt.bias"))
    log_decay, beta = (g.reshape(x, x.shape[0], heads) for x in (a * g.softplus(alpha + bias), g.sigmoid(beta)))
    y = step.recur(q * key_size**-0.5, k, v, log_decay=log_decay, beta=beta, delta=True, tiled=tiled)
    y = g.rms_norm(y, w["ssm_norm"], p.norm_eps) * g.activation(gate, "silu")
    return linear(g, w, "ssm_out", g.merge_heads(y), p.width)


def gated_attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    q, k, v = query_key_value(g, p, w, x, query_size=2 * p.head_size)
    q, gate = g.split(q, p.head_size, p.head_size)
    q = rotate(g, p, w, step, g.rms_norm(q, w["attn_q_norm"], p.norm_eps))
    k = rotate(g, p, w, step, g.rms_norm(k, w["attn_k_norm"], p.norm_eps))
    attended = g.split_heads(cached_attention(g, step, q, k, v, scale=p.head_size**-0.5), p.head_size)
    return linear(g, w, "attn_output", g.merge_heads(attended * g.sigmoid(gate)), p.width)
