"""Inkling-2: experts, short convolutions, and attention whose only sense of position is a learned bias by distance.

A sub-layer does not read the residual stream. It attends over depth: to the sum of each finished block of layers, and
to that of the block under way.
"""

from collections.abc import Callable, Sequence
from math import sqrt
from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Names,
    Params,
    Settings,
    Source,
    Step,
    Weights,
    architecture,
    cached_attention,
    embed,
    linear,
    mixture_of_experts,
    output_logits,
    routing,
)

LAYER = "layers.{layer}"
OLD, NEW = f"{LAYER}.attn", f"{LAYER}.self_attn"
"""As the checkpoints are published, and as transformers holds them."""
LOCAL, GLOBAL, SIGMOID, FIXED_EPS = "hybrid_sliding", "hybrid", 2, 1e-6


def unpadded(*names: str) -> list[Source]:
    return [Source(name, rows=lambda p: slice(p.integer("vocab_size_unpadded"))) for name in names]


def taps(old: str, new: str) -> list[Source]:
    """Those beside dynamic ones are stored by tap, and from the token backwards."""
    by_channel = (old, f"{new}.conv1d")
    by_lag = (f"{old}.static_w", f"{new}.static_weight")
    return [
        *(Source(name, shape=lambda p: (-1, p.integer("shortconv.l_cache"))) for name in by_channel),
        *(Source(name, transpose=True, column_order=lambda _, columns: columns[::-1]) for name in by_lag),
    ]


IN_BLOCK: Names = {
    "attn_res_query": ["attn_res.attn_queries.{previous}", f"{LAYER}.attention_input.query"],
    "attn_norm": [f"{LAYER}.attn_norm", f"{LAYER}.input_layernorm"],
    **{f"attn_{n}_inp_norm": [f"{LAYER}.{n}_input_norm", f"{LAYER}.{n}_input_layernorm"] for n in "qkv"},
    "attn_q": [f"{OLD}.wq_du", f"{NEW}.q_proj.linear"],
    "attn_q_clip": [f"{OLD}.q_l2_clip.scale", f"{NEW}.q_proj.norm.scale"],
    **{f"attn_{n}": [f"{OLD}.w{n}_dv", f"{NEW}.{n}_proj.linear"] for n in "kv"},
    **{f"attn_{n}_conv": taps(f"{OLD}.{n}_sconv", f"{NEW}.{n}_proj.sconv") for n in "kv"},
    **{f"attn_{n}_conv_proj": [f"{OLD}.{n}_sconv.weight_proj", f"{NEW}.{n}_proj.sconv.weight_proj"] for n in "kv"},
    "attn_rel": [f"{OLD}.wr_du", f"{NEW}.relative_position_bias.linear"],
    "attn_rel_clip": [f"{OLD}.rel_l2_clip.scale", f"{NEW}.relative_position_bias.norm.scale"],
    "attn_rel_bias": [
        Source(f"{OLD}.rel_logits_proj.proj", transpose=True),
        Source(f"{NEW}.relative_position_bias.proj", transpose=True),
    ],
    "attn_sink_proj": [f"{OLD}.attn_sink_proj", f"{NEW}.sink_proj"],
    "attn_gate": [f"{OLD}.gate_attn", f"{NEW}.o_proj.gate_proj"],
    "attn_output": [f"{OLD}.wo_ud", f"{NEW}.o_proj.linear"],
    "attn_post_conv": taps(f"{LAYER}.attn_sconv", f"{LAYER}.post_attention_convolution"),
    "ffn_res_query": ["attn_res.mlp_queries.{layer}", f"{LAYER}.mlp_input.query"],
    "ffn_norm": [f"{LAYER}.mlp_norm", f"{LAYER}.post_attention_layernorm"],
    "ffn_gate_inp.weight": f"{LAYER}.mlp.gate",
    "exp_probs_b.bias": [f"{LAYER}.mlp.gate", f"{LAYER}.mlp.gate.e_score_correction"],
    "ffn_gate_up_exps": [
        Source(f"{LAYER}.mlp.experts.w13_weight", row_order=lambda _, rows: rows.reshape(-1, 2).T),
        f"{LAYER}.mlp.experts.gate_up_proj",
    ],
    "ffn_down_exps": [f"{LAYER}.mlp.experts.w2_weight", f"{LAYER}.mlp.experts.down_proj"],
    "ffn_post_conv": taps(f"{LAYER}.mlp_sconv", f"{LAYER}.post_mlp_convolution"),
}
NAMES: Names = {
    "token_embd": unpadded("embed", "embed_tokens"),
    "token_embd_norm": ["embed_norm", "embed_tokens.embed_norm"],
    **{f"blk.{{layer}}.{name}": sources for name, sources in IN_BLOCK.items()},
    "output_res_query": ["attn_res.output_query", "final_input.query"],
    "output_norm": "norm",
    "output": unpadded("unembed", "lm_head"),
}
PREFIXES = ("model.llm.", "model.language_model.", "model.")
IGNORED = (r"(^|\.)(visual|vision_tower|mtp)\.", "markov_head", "nextn_predict")

SIZES = {  # GGUF's key: the config's, an alias that overrides it, and the default
    "context_length": ("max_position_embeddings", "model_max_length", 1 << 20),
    "embedding_length": ("hidden_size", "", None),
    "vocab_size_unpadded": ("unpadded_vocab_size", "", 200058),
    "attention.key_length": ("head_dim", "", 128),
    "attention.key_length_swa": ("swa_head_dim", "", 128),
    "attention.sliding_window": ("sliding_window_size", "sliding_window", 1024),
    "attention.relative_length": ("d_rel", "", 16),
    "attention.relative_extent": ("rel_extent", "", 1024),
    "attention.log_scale_floor": ("log_scaling_n_floor", "", None),
    "attn_res.block_size": ("n_layers_per_attn_res_block", "", 6),
    "shortconv.l_cache": ("conv_kernel_size", "sconv_kernel_size", 4),
    "expert_count": ("n_routed_experts", "num_local_experts", None),
    "expert_used_count": ("num_experts_per_tok", "", 8),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size", None),
}
NUMBERS = {
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "", 1e-6),
    "attention.qk_clip": ("qk_l2_clip_threshold", "", 512**0.5),
    "attention.relative_clip": ("rel_l2_clip_threshold", "", 8),
    "activation.situ_beta": ("mlp_gate_softcap", "", 4),
    "activation.situ_linear_beta": ("mlp_up_softcap", "", 25),
    "expert_weights_scale": ("route_scale", "routed_scaling_factor", 8),
    "final_logit_softcapping": ("final_logit_softcapping", "", 30),
}
FIXED = {
    "scoring_func": "sigmoid",
    "n_shared_experts": 0,
    "use_value_norm_no_gamma": True,
    "attn_res_normalize_values": True,
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.text_config().with_defaults(swa_num_attention_heads=48, log_scaling_n_floor=128000)
    for key, value in FIXED.items():
        config.require(key, value)
    keys: dict[str, Any] = {key: config.integer(b if b in config else a, n) for key, (a, b, n) in SIZES.items()}
    keys |= {key: config.number(b if b in config else a, n, above=0) for key, (a, b, n) in NUMBERS.items()}
    local = windowed_layers(config)
    return keys | {
        "block_count": len(local),
        "vocab_size": keys["vocab_size_unpadded"],  # `names` leaves the padding out
        "attention.sliding_window_pattern": local,
        "attention.head_count": [config.integer("swa_" * each + "num_attention_heads") for each in local],
        "attention.head_count_kv": [config.integer("swa_" * each + "num_key_value_heads", 8) for each in local],
        "attention.value_length": keys["attention.key_length"],
        "attention.value_length_swa": keys["attention.key_length_swa"],
        "attention.log_scale_alpha": config.number("log_scaling_alpha", 0.1),
        "expert_gating_func": SIGMOID,
        "rope.dimension_count": 0,
    }


def windowed_layers(config: Settings) -> list[bool]:
    layers = range(Params({"block_count": config.integer("num_hidden_layers")}, config.source).layers)
    listed = config.choices("local_layer_ids", layers, [layer for layer in layers if (layer + 1) % 6])
    kinds = config.choices("layer_types", (LOCAL, GLOBAL), [LOCAL if layer in listed else GLOBAL for layer in layers])
    if len(kinds) != len(layers):
        config.refuse("layer_types", f"a list of {len(layers)} entries")
    return [kind == LOCAL for kind in kinds]


Steer = Callable[[str, Node], Node]
"""Changes the input of q, k, v or ffn."""


@architecture("inkling2", checkpoint=Checkpoint(["inkling2", "inkling2_text"], NAMES, settings, PREFIXES, IGNORED))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x, finished = first_input(g, p, w, step), list[Node]()
    for block in w.blocks():
        x, finished = layer(g, p, block, step, x, finished)
    return head(g, p, w, step, x, finished)


def first_input(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return g.rms_norm(embed(g, p, w, step), w["token_embd_norm"], p.norm_eps)


def layer(
    g: Builder, p: Params, w: Weights, step: Step, x: Node, finished: list[Node], steer: Steer = lambda _, x: x
) -> tuple[Node, list[Node]]:
    """`x` is the sum of the block under way. `finished` holds the normed sums of those before it."""
    local, states = p.window(w.index) is not None, [*finished, normed(g, x)]
    inputs = over_depth(g, w, "attn_res_query", states, 1 if local else 3) if w.index else [x]
    steered = [steer(part, inputs[number % len(inputs)]) for number, part in enumerate("qkv")]
    norms = [w["attn_norm" if local else f"attn_{part}_inp_norm"] for part in "qkv"]
    pairs = list(zip(steered, norms, strict=True))
    ready = {pair: g.rms_norm(*pair, p.norm_eps) for pair in dict.fromkeys(pairs)}  # in most layers, one for all three
    attended = convolved(g, w, step, "attn_post_conv", attention(g, p, w, step, *(ready[pair] for pair in pairs)))
    x, finished = (x + attended, finished) if w.index % p.integer("attn_res.block_size") else (attended, states)
    (h,) = over_depth(g, w, "ffn_res_query", [*finished, normed(g, x)])
    h = experts(g, p, w, g.rms_norm(steer("ffn", h), w["ffn_norm"], p.norm_eps))
    return x + convolved(g, w, step, "ffn_post_conv", h), finished


def head(g: Builder, p: Params, w: Weights, step: Step, x: Node, finished: list[Node]) -> Node:
    (x,) = over_depth(g, w, "output_res_query", [*finished, normed(g, x)])
    logits = output_logits(g, w, g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps))
    size = p.integer("vocab_size_unpadded", highest=logits.type.bounds[-1])
    logits = logits if size == logits.shape[-1] else g.slice(logits, 0, size)
    return g.soft_cap(logits, p.number("final_logit_softcapping", 0))


def normed(g: Builder, x: Node) -> Node:
    return g.rms_norm(x, None, FIXED_EPS)


def over_depth(g: Builder, w: Weights, name: str, states: Sequence[Node], count: int = 1) -> Sequence[Node]:
    """For each of `count` learned queries, the states by a softmax of their products with it."""
    width = w.params.width
    states = [g.split_heads(x, width) for x in states] if count > 1 else states
    mixed = g.softmax_mix(w.shaped(name, count, width), states, scale=width**-0.5)
    return g.split(g.merge_heads(mixed), *[width] * count) if count > 1 else [mixed]


def convolved(g: Builder, w: Weights, step: Step, name: str, x: Node, dynamic: Node | None = None) -> Node:
    count = w.params.integer("shortconv.l_cache", lowest=2)
    mixed = step.convolve(x, w.shaped(name, x.type.bounds[-1], count), dynamic=dynamic)
    return (x + mixed) * (1 / sqrt(count * (1 if dynamic is None else 2) + 1))


def attention(g: Builder, p: Params, w: Weights, step: Step, x: Node, for_keys: Node, for_values: Node) -> Node:
    window, heads, kv_heads = p.window(w.index), p.heads(w.index), p.kv_heads(w.index)
    own = p.of_layer(w.index)
    own.require("attention.value_length", size := own.head_size)
    rank, extent = p.integer("attention.relative_length"), window or p.integer("attention.relative_extent")

    def project(name: str, source: Node, count: int, each: int) -> Node:
        return g.split_heads(linear(g, w, name, source, count * each), each)

    def clipped(vectors: Node, key: str) -> Node:
        return vectors * g.minimum(p.number(key, above=0) / (g.sqrt(g.sum(vectors * vectors)) + FIXED_EPS), 1)

    def asking(name: str, each: int, key: str) -> Node:
        vectors = clipped(project(name, x, heads, each) * w.shaped(f"{name}_clip", heads, each), key)
        return vectors if window else vectors * sharpening(g, p, step)

    def cached(name: str, source: Node) -> Node:
        dynamic = None if window else project(f"{name}_conv_proj", source, kv_heads, p.integer("shortconv.l_cache"))
        rows = linear(g, w, name, source, kv_heads * size)
        return g.split_heads(convolved(g, w, step, f"{name}_conv", rows, dynamic), size)

    def biased(scores: Node, distance: Node) -> Node:
        bias = g.take_along(by_distance, distance)
        return scores + (bias if window else g.where(distance < extent, bias, 0))

    q, relative = asking("attn_q", size, "attention.qk_clip"), asking("attn_rel", rank, "attention.relative_clip")
    gate, sinks = project("attn_gate", x, heads, size), linear(g, w, "attn_sink_proj", x, heads)
    k = clipped(cached("attn_k", for_keys), "attention.qk_clip")
    v = g.rms_norm(cached("attn_v", for_values), None, p.norm_eps)
    by_distance = linear(g, w, "attn_rel_bias", relative, extent)
    attended = cached_attention(g, step, q, k, v, scale=size**-0.5, window=window, sinks=sinks, score_mod=biased)
    return linear(g, w, "attn_output", attended * g.sigmoid(g.merge_heads(gate)), p.width)


def sharpening(g: Builder, p: Params, step: Step) -> Node:
    """Beyond a floor, scores grow with the logarithm of the position."""
    spans = (g.reshape(step.positions, *step.positions.shape, 1, 1) + 1) / p.integer("attention.log_scale_floor")
    return 1 + p.number("attention.log_scale_alpha") * g.log(g.maximum(spans, 1))


def experts(g: Builder, p: Params, w: Weights, x: Node) -> Node:
    gate_cap, up_cap = (p.number(f"activation.situ_{key}", above=0) for key in ("beta", "linear_beta"))

    def capped(gate: Node, up: Node) -> Node:
        return g.soft_cap(gate, gate_cap) * g.sigmoid(gate) * g.soft_cap(up, up_cap)

    inner, route = p.integer("expert_feed_forward_length", layer=w.index), routing(g, w, "sigmoid", renormalise=True)
    return mixture_of_experts(g, p, w, x, inner=inner, route=route, gate=capped)
