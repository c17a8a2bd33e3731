"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped gate."""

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
    cached_attention,
    decoder_settings,
    embed,
    linear,
    mixture_of_experts,
    output_head,
    query_key_value,
    rotate,
)

EXPERTS = "layers.{layer}.mlp.experts"
NAMES: Names = {  # the experts' matrices have inputs first, and gate and up take turns
    **DECODER_NAMES,
    "blk.{layer}.attn_sinks": "layers.{layer}.self_attn.sinks",
    "blk.{layer}.ffn_norm": [],
    "blk.{layer}.post_attention_norm": "layers.{layer}.post_attention_layernorm",
    "blk.{layer}.ffn_gate_inp": "layers.{layer}.mlp.router",
    "blk.{layer}.ffn_gate_exps": Source(f"{EXPERTS}.gate_up_proj", transpose=True, rows=slice(0, None, 2)),
    "blk.{layer}.ffn_up_exps": Source(f"{EXPERTS}.gate_up_proj", transpose=True, rows=slice(1, None, 2)),
    "blk.{layer}.ffn_down_exps": Source(f"{EXPERTS}.down_proj", transpose=True),
}
GATE = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
DEFAULTS = {"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150000, "sliding_window": 128}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS, **GATE).with_values(rope_parameters=config.get("rope_parameters", YARN))
    experts = config.integer("num_experts", config.integer("num_local_experts", 128))
    config = config.without("hidden_act", "use_sliding_window", "sliding_window_pattern")
    return {
        "rope.scaling.yarn_truncate": True,
        **decoder_settings(config, partial_rope=False),
        **{key: config.number(key) for key in GATE},
        "expert_count": experts,
        "expert_used_count": config.integer("num_experts_per_tok", 4),
        "expert_feed_forward_length": config.integer("intermediate_size"),
    }


@architecture("gpt-oss", checkpoint=Checkpoint(["gpt_oss"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p = p.with_defaults(**GATE, **{"rope.scaling.yarn_truncate": False})  # the published files lack these
    limit, alpha = p.number("swiglu_limit"), p.number("swiglu_alpha")

    def clamped_gate(gate: Node, up: Node) -> Node:
        gate = g.clamp(gate, None, limit)
        return gate * g.sigmoid(alpha * gate) * (g.clamp(up, -limit, limit) + 1)

    x = embed(g, p, w, step)
    for block in w.blocks():
        x = x + attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        h = g.rms_norm(x, block["post_attention_norm"], p.norm_eps)
        inner = p.integer("expert_feed_forward_length", layer=block.index)
        x = x + mixture_of_experts(g, p, block, h, inner=inner, gate=clamped_gate)
    return output_head(g, p, w, step, x)


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    q, k, v = query_key_value(g, p, w, x)
    q, k = rotate(g, p, w, step, q), rotate(g, p, w, step, k)
    window, sinks = p.window(w.index, period=2), w.shaped("attn_sinks", p.heads(w.index))
    attended = cached_attention(g, step, q, k, v, scale=p.head_size**-0.5, window=window, sinks=sinks)
    return linear(g, w, "attn_output", attended, p.width)
