"""Gemma 4's language model: wider heads in the global layers, and last layers that read earlier layers' caches.

The small models give each layer an embedding of its own, and one has experts beside each dense block.
"""

from functools import partial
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
    gated_feed_forward,
    linear,
    mixture_of_experts,
    output_head,
    query_key_value,
    rotate,
    shared_attention,
)

PERIOD, LOCAL, GLOBAL = 6, "sliding_attention", "full_attention"
IN_BLOCK = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar",
}
EACH, STACKS = "layers.{layer}.experts.{expert}", "layers.{layer}.experts"
NAMES: Names = {
    **DECODER_NAMES,
    **{"blk.{layer}." + ours: "layers.{layer}." + theirs for ours, theirs in IN_BLOCK.items()},
    "blk.{layer}.ffn_gate_exps": [Source(f"{STACKS}.gate_up_proj", half=0), f"{EACH}.gate_proj"],
    "blk.{layer}.ffn_up_exps": [Source(f"{STACKS}.gate_up_proj", half=1), f"{EACH}.up_proj"],
    "blk.{layer}.ffn_down_exps": [f"{STACKS}.down_proj", f"{EACH}.down_proj"],
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "rope_parameters": {
        LOCAL: {"rope_theta": 1e4},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
SMALL = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024}
BOTH_WAYS = "attention.whole_images"
"""Whether an image's rows all see each other, in the layers with a window."""
BY_LAYER = ("head_dim", "num_key_value_heads")
FOR_EACH_KIND = ("attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base")


def settings(config: Settings) -> dict[str, Any]:
    unified = "unified" in config.get("model_type")
    config = config.text_config().with_defaults(**DEFAULTS, **(UNIFIED if unified else SMALL))
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", "vision", False)  # text is causal either way
    layers, shared = len(config.by_layer(*BY_LAYER)), config.integer("num_kv_shared_layers", 0, lowest=0)
    usual = [LOCAL if (layer + 1) % PERIOD else GLOBAL for layer in range(layers)]
    kinds = [*config.choices("layer_types", (LOCAL, GLOBAL), usual)[:-1], GLOBAL]  # transformers forces the last
    ropes, published = config.section("rope_parameters"), {"head_dim": config.get("global_head_dim")}
    ropes.section(LOCAL).require("rope_type", "default")
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        published["num_key_value_heads"] = config.get("num_global_key_value_heads")
    config = config.with_defaults(per_layer_config={n: published for n, kind in enumerate(kinds) if kind == GLOBAL})
    config = config.without("hidden_act", "use_sliding_window", "rope_scaling").with_values(layer_types=kinds)

    by_kind: dict[str, dict[str, Any]] = {}
    kv_heads = []
    for kind, layer in zip(kinds, config.by_layer(*BY_LAYER), strict=False):
        own = decoder_settings(layer.with_values(rope_parameters=ropes.section(kind).values), partial_rope=False)
        kv_heads.append(own["attention.head_count_kv"])
        if by_kind.setdefault(kind, own)["attention.key_length"] != own["attention.key_length"]:
            config.refuse("per_layer_config", f"one head_dim for all layers of {kind}")
    keys = by_kind[GLOBAL] | {f"{key}_swa": by_kind.get(LOCAL, own)[key] for key in FOR_EACH_KIND}
    keys["attention.head_count_kv"] = kv_heads if len(set(kv_heads)) > 1 else kv_heads[0]
    keys["attention.shared_kv_layers"] = shared
    keys["embedding_length_per_layer_input"] = config.integer("hidden_size_per_layer_input", 0, lowest=0)
    if (both_ways := config.get("use_bidirectional_attention") == "vision") == bool(
        keys["embedding_length_per_layer_input"]
    ):
        keys[BOTH_WAYS] = both_ways
    if config.flag("use_double_wide_mlp", False):
        keys["feed_forward_length"] = [keys["feed_forward_length"] << (n >= layers - shared) for n in range(layers)]
    if config.flag("enable_moe_block", False):
        keys["expert_count"], keys["expert_used_count"] = config.integer("num_experts"), config.integer("top_k_experts")
        keys["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    if "final_logit_softcapping" in config:
        keys["final_logit_softcapping"] = config.number("final_logit_softcapping")
    return keys


CHECKPOINT = Checkpoint(
    ["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    NAMES,
    settings,
    prefixes=["model.language_model.", "language_model.model.", "language_model.", "model."],
    ignored=[r"(vision|audio)_tower\.", r"embed_(vision|audio)\.", r"vision_embedder\."],
)


@architecture("gemma4", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p = p.with_defaults(**{"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4})
    x = embedded = embed(g, p, w, step, p.width**0.5)
    size = p.integer("embedding_length_per_layer_input", 0, lowest=0)
    if size:
        table = w.shaped("per_layer_token_embd", w["token_embd"].type.bounds[0], p.layers * size)
        looked_up = g.take_rows(table, step.tokens)
    for block in w.blocks():
        norm = partial(normed, g, block)
        x = x + norm("post_attention_norm", attention(g, p, block, step, norm("attn_norm", x)))
        routed = experts(g, p, block, x) if "ffn_gate_inp" in block else None  # first, as they need most memory
        h = gated_feed_forward(g, block, norm("ffn_norm", x), "gelu_tanh")
        if routed:
            h = norm("post_ffw_norm_1", h) + norm("post_ffw_norm_2", routed)
        x = x + norm("post_ffw_norm", h)
        if size:
            if not block.index:  # within a layer, so that its product runs where the layers do
                embeddings = layer_embeddings(g, p, w, embedded, looked_up, size)
            gate = g.activation(linear(g, block, "inp_gate", x, size), "gelu_tanh")
            x = x + norm("post_norm", linear(g, block, "proj", gate * embeddings[block.index], p.width))
        if "layer_output_scale" in block:
            x = x * block.shaped("layer_output_scale", 1)
    return g.soft_cap(output_head(g, p, w, step, x), p.number("final_logit_softcapping", 0))


def normed(g: Builder, w: Weights, name: str, x: Node) -> Node:
    return g.rms_norm(x, w[name], w.params.norm_eps)


def layer_embeddings(g: Builder, p: Params, w: Weights, x: Node, looked_up: Node, size: int) -> tuple[Node, ...]:
    """For each layer, a part of the token's row in a table and of a projection of its embedding."""
    projected = g.split_heads(linear(g, w, "per_layer_model_proj", x, p.layers * size) * p.width**-0.5, size)
    both = normed(g, w, "per_layer_proj_norm", projected) + g.split_heads(looked_up, size) * size**0.5
    return g.split(g.merge_heads(both * 0.5**0.5), *[size] * p.layers)


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    # The converter drops the key. Of the published models, those with embeddings for each layer are causal.
    both_ways = p.flag(BOTH_WAYS, not p.get("embedding_length_per_layer_input"))
    source, window, p = cache_owner(p, w.index), p.window(w.index, PERIOD), p.of_layer(w.index, PERIOD)

    def project(name: str, heads: int) -> Node:
        return g.split_heads(linear(g, w, name, x, heads * p.head_size), p.head_size)

    def rotated(norm: str, heads: Node) -> Node:
        heads = normed(g, w, norm, heads)
        return g.rope(heads, step.positions, p.rope) if window else rotate(g, p, w, step, heads)

    if "attn_qkv" in w or "attn_v" in w:
        q, k, v = query_key_value(g, p, w, x)
    else:
        q = project("attn_q", p.heads(w.index))
        k = v = project("attn_k", p.kv_heads(w.index)) if source == w.index else q
    q = rotated("attn_q_norm", q)
    if source == w.index:
        k, v = rotated("attn_k_norm", k), g.rms_norm(v, None, p.norm_eps)
        attended = cached_attention(g, step, q, k, v, scale=1, window=window, whole_images=both_ways and bool(window))
    else:
        for name in ("attn_k", "attn_v", "attn_k_norm"):  # the first checkpoints hold them, untrained
            w.ignore(name)
        attended = shared_attention(g, step, q, source, scale=1)
    return linear(g, w, "attn_output", attended, p.width)


def cache_owner(p: Params, layer: int) -> int:
    """The latest layer of the same kind that has a cache."""
    key = "attention.shared_kv_layers"
    owners = range(min(layer + 1, p.layers - p.integer(key, 0, lowest=0)))
    owner = next((each for each in reversed(owners) if p.window(each, PERIOD) == p.window(layer, PERIOD)), None)
    if owner is None:
        p.refuse(key, "so few that a layer of each kind keeps a cache")
    return owner


def experts(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    """`ffn_down_exps.scale` weighs each expert, and is applied as any scale beside a matrix is."""
    return mixture_of_experts(
        g,
        p,
        w,
        normed(g, w, "pre_ffw_norm_2", x),
        inner=p.integer("expert_feed_forward_length", layer=w.index),
        route_by=normed(g, w, "ffn_gate_inp.scale", x) * p.width**-0.5,
        gate=lambda gate, up: g.activation(gate, "gelu_tanh") * up,
    )
