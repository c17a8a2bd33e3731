"""Phi-3.5-MoE: layer norms, biases, LongRoPE, and two experts that SparseMixer weighs."""

import math
from functools import partial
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
    layer_norm,
    mixture_of_experts,
    output_logits,
    self_attention,
    stacked_experts,
)

NAMES: Names = {
    **DECODER_NAMES,
    **stacked_experts("block_sparse_moe", gate="w1", up="w3", down="w2"),
    "blk.{layer}.ffn_gate_inp": ["layers.{layer}.block_sparse_moe.gate", "layers.{layer}.mlp.router"],
}
DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
JITTER = 0.01
MAGNITUDE, PUBLISHED_MAGNITUDE = "rope.scaling.attn_factor", 1.243163121016122


def settings(config: Settings) -> dict[str, Any]:
    config.require("num_experts_per_tok", 2)
    config = config.with_defaults(**DEFAULTS).without("layer_types", "use_sliding_window", "sliding_window_pattern")
    keys = {"attention.sliding_window": 0, **decoder_settings(config, partial_rope=False)}
    keys.setdefault("rope.scaling.original_context_length", config.integer("original_max_position_embeddings", 4096))
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if "short_mscale" in rope:  # it replaces the usual magnitude
        rope.require("rope_type" if "rope_type" in rope else "type", "longrope", "su")
        keys[MAGNITUDE] = rope.number("short_mscale", above=0)
        rope.require("long_mscale", keys[MAGNITUDE])
    return keys | {
        "expert_count": config.integer("num_local_experts", 16),
        "expert_used_count": 2,
        "expert_jitter": config.number("router_jitter_noise", JITTER),
    }


def converted(keys: Settings) -> dict[str, Any]:
    """llama.cpp's converter writes no jitter, and ignores the model's magnitude for Phi-3's, from 4096 to 131072."""
    is_phi3s = math.isclose(keys.number(MAGNITUDE, 0), math.sqrt(1 + math.log(32, 4096)), rel_tol=1e-6)
    return {MAGNITUDE: PUBLISHED_MAGNITUDE} if is_phi3s and "expert_jitter" not in keys else {}


@architecture("phimoe", checkpoint=Checkpoint(["phimoe"], NAMES, settings, gguf_settings=converted))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    route = partial(sparse_mixer, g, p.number("expert_jitter", JITTER))
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + self_attention(g, p, block, step, layer_norm(g, block, "attn_norm", x))
        x = x + mixture_of_experts(g, p, block, layer_norm(g, block, "ffn_norm", x), route=route)
    return output_logits(g, w, layer_norm(g, w, "output_norm", g.take_rows(x, step.output_rows)))


def sparse_mixer(g: Builder, jitter: float, logits: Node, used: int) -> tuple[Node, Node]:
    """Each expert's weight is its softmax among the later ones that noise in training could have put in its place."""
    chosen, best = g.top_k(logits, used)

    def weight(rank: int) -> Node:
        own = g.slice(best, rank, rank + 1)
        close = own - logits <= 2 * jitter * g.maximum(g.abs(logits), own)
        return 1 / (g.sum(g.where(close, g.exp(g.minimum(logits - own, 0)), 0)) - rank)  # each earlier one adds 1

    return chosen, g.concat([weight(rank) for rank in range(used)])
