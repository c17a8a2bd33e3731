"""DeepSeek-V2 and V3, GLM-4.7-Flash and Kimi: latent attention, and a mixture of experts.

Every head's keys and values are linear in one latent. The keys' matrix moves to the queries, and the values' to the
result, so that all heads attend to the latent itself, and nothing else is cached but one rotated key.
"""

import math
from dataclasses import replace
from typing import Any

from ..graph import Builder, Node
from . import (
    DECODER_NAMES,
    DEEPSEEK_MOE_NAMES,
    DEEPSEEK_MTP_NAMES,
    Checkpoint,
    Names,
    Params,
    Settings,
    Source,
    Step,
    Weights,
    architecture,
    decoder_settings,
    deepseek_moe,
    deepseek_moe_settings,
    embed,
    linear,
    multi_token_prediction,
    output_head,
    rotate,
)

RANK, HEAD, VALUE = "attention.kv_lora_rank", "attention.key_length_mla", "attention.value_length_mla"
MAGNITUDE, LOG_MULTIPLIER = "rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"
LATENT_EPS = 1e-6
"""Of the two norms within attention, whatever the model's own."""


def split_by_head(name: str) -> Names:
    """From one matrix that gives each head's key and then its value."""

    def shape(p: Params) -> tuple[int, int, int]:
        return p.heads(0), -1, p.integer(RANK)

    def unrotated(p: Params) -> int:
        return p.integer(HEAD) - p.integer("rope.dimension_count")

    keys = Source(name, shape=shape, transpose=True, column_order=lambda p, columns: columns[: unrotated(p)])
    values = Source(name, shape=shape, rows=lambda p: slice(unrotated(p), unrotated(p) + p.integer(VALUE)))
    return {"blk.{layer}.attn_k_b": keys, "blk.{layer}.attn_v_b": values}


ATTENTION = {"q_a": "q_a_proj", "q_b": "q_b_proj", "kv_a_mqa": "kv_a_proj_with_mqa"}
ATTENTION |= {"q_a_norm": "q_a_layernorm", "kv_a_norm": "kv_a_layernorm"}
NAMES: Names = {
    **DECODER_NAMES,
    **DEEPSEEK_MOE_NAMES,
    **DEEPSEEK_MTP_NAMES,
    **{f"blk.{{layer}}.attn_{ours}": f"layers.{{layer}}.self_attn.{theirs}" for ours, theirs in ATTENTION.items()},
    **split_by_head("layers.{layer}.self_attn.kv_b_proj"),
}
V2 = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V3 = V2 | {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True, "num_experts_per_tok": 8}
DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": V2 | {"n_shared_experts": 2},
    **dict.fromkeys(["deepseek_v3", "kimi_k2"], V3 | {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}),
    "glm4_moe_lite": V3
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "routed_scaling_factor": 1.8}
    | {"first_k_dense_replace": 1, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5},
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config()
    config.require("model_type", *DEFAULTS)
    config.require("rope_interleave", True)
    kind = config.get("model_type", "deepseek_v3")
    config, first = config.with_defaults(**DEFAULTS[kind]), kind == "deepseek_v2"
    config.require("scoring_func", "softmax" if first else "sigmoid")
    if first:
        config.require("topk_method", "greedy", "group_limited_greedy")
        config.require("norm_topk_prob", False)
        config = config.without("n_group", "topk_group") if config.get("topk_method", "greedy") == "greedy" else config
    rank, rotated = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim")
    keys = decoder_settings(config.with_values(head_dim=rotated).without("sliding_window"), partial_rope=False)
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if "rope.scaling.factor" in keys and (weight := rope.number("mscale_all_dim", 0)):
        keys[LOG_MULTIPLIER] = 0.1 * weight
        if keys["rope.scaling.type"] == "yarn":
            keys[MAGNITUDE] = keys.get(MAGNITUDE, 1) * magnitude(0.1, keys["rope.scaling.factor"])
    return {
        **keys,
        **deepseek_moe_settings(config, "softmax" if first else "sigmoid"),
        **sizes(rank, rotated, config.integer("qk_nope_head_dim") + rotated, config.integer("v_head_dim")),
        "attention.q_lora_rank": config.integer("q_lora_rank", 0, lowest=0),
    }


def older_gguf(keys: Settings) -> dict[str, Any]:
    """Files with `attn_kv_b` give a head's sizes where newer ones give the cache's."""
    if keys.get(HEAD):
        return {}
    return sizes(*map(keys.integer, (RANK, "rope.dimension_count", "attention.key_length", "attention.value_length")))


def sizes(rank: int, rotated: int, head: int, value: int) -> dict[str, int]:
    cache = {"attention.head_count_kv": 1, "attention.key_length": rank + rotated, "attention.value_length": rank}
    return {**cache, RANK: rank, HEAD: head, VALUE: value}


def magnitude(log_multiplier: float, factor: float) -> float:
    return 1 + log_multiplier * math.log(max(factor, 1))


CHECKPOINT = Checkpoint(
    [*DEFAULTS, "kimi_k25"],
    NAMES,
    settings,
    prefixes=["language_model.model.", "model.language_model.", "language_model.", "model."],
    ignored=["rotary_emb.inv_freq", "vision_tower", "mm_projector"],
    gguf_names=split_by_head("blk.{layer}.attn_kv_b"),
    gguf_settings=older_gguf,
)


@architecture("deepseek2", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    if p.rope.yarn and p.number(LOG_MULTIPLIER, 0):  # YaRN's magnitude then enters the scale, and leaves the rope
        p = p.with_values(**{MAGNITUDE: (p.number(MAGNITUDE, 0) or 1) / magnitude(0.1, p.rope.factor)})
    p = replace(p, adjacent_rope=True)  # in checkpoints too
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = layer(g, p, block, step, x)
    multi_token_prediction(g, p, w, step, x, layer)
    return output_head(g, p, w, step, x)


def layer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    x = x + attention(g, p, w, step, g.rms_norm(x, w["attn_norm"], p.norm_eps))
    normed, steered = g.rms_norm(x, w["ffn_norm"], p.norm_eps), "exp_probs_b.bias" in w
    # Some files name no gating. V3 brought both the sigmoid and the bias.
    return x + deepseek_moe(g, p, w, normed, "sigmoid" if steered else "softmax")


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    heads, rank, size, rotated = p.heads(w.index), p.integer(RANK), p.integer(HEAD), p.rope.dims
    if "attn_q_a" in w:
        q = g.rms_norm(linear(g, w, "attn_q_a", x), w["attn_q_a_norm"], LATENT_EPS)
        q = linear(g, w, "attn_q_b", q, heads * size)
    else:
        q = linear(g, w, "attn_q", x, heads * size)
    q, q_rope = g.split(g.split_heads(q, size), size - rotated, rotated)
    k = linear(g, w, "attn_kv_a_mqa", x, rank + rotated)
    latent, k_rope = g.split(g.split_heads(k, rank + rotated), rank, rotated)
    q = g.concat([g.linear(q, w.shaped("attn_k_b", heads, rank, size - rotated)), rotate(g, p, w, step, q_rope)])
    k = g.concat([g.rms_norm(latent, w["attn_kv_a_norm"], LATENT_EPS), rotate(g, p, w, step, k_rope)])
    scale = magnitude(p.number(LOG_MULTIPLIER, 0), p.rope.factor) ** 2 * size**-0.5
    values = g.linear(step.attend(q, k, rank, scale=scale), w.shaped("attn_v_b", heads, p.integer(VALUE), rank))
    return linear(g, w, "attn_output", g.merge_heads(values), p.width)
