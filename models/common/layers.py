"""Layers that many architectures share. They take tensors, never an architecture's name."""

from collections.abc import Callable
from dataclasses import replace

from ...graph.builder import Builder
from ...graph.formulas import ActivationKind
from ...graph.node import Node
from .params import Params
from .step import ScoreMod, Step
from .weights import Weights


def embed(g: Builder, p: Params, w: Weights, step: Step, scale: float = 1.0) -> Node:
    """The rows of images take their tokens' places, and are not scaled."""
    rows = g.take_rows(w.shaped("token_embd", w["token_embd"].type.bounds[0], p.width), step.tokens)
    return step.with_images(rows if scale == 1 else rows * scale)


def linear(g: Builder, w: Weights, name: str, x: Node, rows: int | None = None) -> Node:
    """With its bias, if the file has one. `rows` is what the hyper-parameters say of the result's width."""
    weight = w.shaped(name, rows or w[name].type.bounds[0], x.type.bounds[-1])
    return g.linear(x, weight, w.bias(name))


def layer_norm(g: Builder, w: Weights, name: str, x: Node) -> Node:
    """With its bias, if the file has one."""
    return g.layer_norm(x, w[name], w.bias(name), w.params.norm_eps)


def query_key_value(
    g: Builder, p: Params, w: Weights, x: Node, *, query_size: int | None = None
) -> tuple[Node, Node, Node]:
    """Each as [tokens, heads, head size], from three matrices or a fused one. A query's head may hold more."""
    kv_heads, query_size = p.kv_heads(w.index), query_size or p.head_size
    widths = (p.heads(w.index) * query_size, kv_heads * p.head_size, kv_heads * p.value_size)
    if "attn_qkv" in w or not any(f"attn_{part}" in w for part in "qkv"):
        q, k, v = g.split(linear(g, w, "attn_qkv", x, sum(widths)), *widths)
    else:
        q, k, v = (linear(g, w, f"attn_{part}", x, rows) for part, rows in zip("qkv", widths, strict=True))
    return g.split_heads(q, query_size), g.split_heads(k, p.head_size), g.split_heads(v, p.value_size)


def rotate(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    """Rope, with the file's own divisors if it has any: Llama-3.1's, or one of LongRoPE's two sets."""
    divisors = w.model.get("rope_freqs")
    if "rope_factors_long" in w.model:
        used, unused = ("long", "short") if step.context > p.original_context else ("short", "long")
        step.note(
            f"LongRoPE uses its {used} factors: the context is {step.context}, and the original {p.original_context}"
        )
        divisors = w.model[f"rope_factors_{used}"]
        w.model.ignore(f"rope_factors_{unused}")
    if "rope.dimension_sections" in p and (positions := step.axis_positions()):
        return g.rope(x, positions, replace(p.rope, axes=_interleaved_axes(p)), divisors)
    return g.rope(x, step.positions, p.rope, divisors)


def _interleaved_axes(p: Params) -> tuple[int, ...]:
    """Time, height and width take the pairs in turn. Time gets those that the others' sections leave."""
    sections = [p.integer("rope.dimension_sections", layer=axis, lowest=0) for axis in range(3)]
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(p.rope.dims // 2))


def cached_attention(
    g: Builder,
    step: Step,
    q: Node,
    k: Node,
    v: Node | int,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Node | None = None,
    score_mod: ScoreMod | None = None,
    whole_images: bool = False,
) -> Node:
    """Causal attention over this layer's cache, as [tokens, heads × head size]."""
    attended = step.attend(
        q,
        k,
        v,
        scale=scale,
        window=window,
        soft_cap=soft_cap,
        sinks=sinks,
        score_mod=score_mod,
        whole_images=whole_images,
    )
    return g.merge_heads(attended)


def shared_attention(
    g: Builder,
    step: Step,
    q: Node,
    layer: int,
    *,
    scale: float,
    soft_cap: float | None = None,
    sinks: Node | None = None,
    score_mod: ScoreMod | None = None,
) -> Node:
    """As `cached_attention`, but over an earlier layer's cache and within its window. It adds nothing to any cache."""
    return g.merge_heads(step.attention_of(layer)(q, scale=scale, soft_cap=soft_cap, sinks=sinks, score_mod=score_mod))


def self_attention(
    g: Builder,
    p: Params,
    w: Weights,
    step: Step,
    x: Node,
    scale: float | None = None,
    *,
    head_norms: tuple[Node, Node] | None = None,
) -> Node:
    """The plain kind: project, rotate, attend, project back. `head_norms` weigh RMS norms of each query and key."""
    q, k, v = query_key_value(g, p, w, x)
    q, k = (
        rotate(g, p, w, step, g.rms_norm(heads, head_norms[index], p.norm_eps) if head_norms else heads)
        for index, heads in enumerate((q, k))
    )
    attended = cached_attention(g, step, q, k, v, scale=scale or p.head_size**-0.5, window=p.window(w.index))
    return linear(g, w, "attn_output", attended, p.width)


def feed_forward(g: Builder, w: Weights, x: Node, activation: ActivationKind) -> Node:
    """Up and down, with no gate."""
    inner = linear(g, w, "ffn_up", x, w.params.feed_forward_width(w.index))
    return linear(g, w, "ffn_down", g.activation(inner, activation), x.type.bounds[-1])


def gated_feed_forward(
    g: Builder, w: Weights, x: Node, activation: ActivationKind = "silu", *, suffix: str = "", inner: int | None = None
) -> Node:
    """`suffix` ends the three matrices' names. `inner` is the width between them, if not `feed_forward_length`."""
    inner = inner or w.params.feed_forward_width(w.index)
    gate, up = (linear(g, w, f"ffn_{part}{suffix}", x, inner) for part in ("gate", "up"))
    product = g.activation(gate, activation) * up
    return linear(g, w, f"ffn_down{suffix}", product, x.type.bounds[-1])


def mixture_of_experts(
    g: Builder,
    p: Params,
    w: Weights,
    x: Node,
    *,
    inner: int | None = None,
    renormalise: bool = True,
    route: Callable[[Node, int], tuple[Node, Node]] | None = None,
    route_by: Node | None = None,
    gate: Callable[[Node, Node], Node] | None = None,
) -> Node:
    """With the biases that the file has. `inner` is each expert's width, if not `feed_forward_length`.

    `route` goes from the router's logits and the number of experts used to the chosen ones and their weights, in place
    of a softmax. The router reads `route_by` or `x`. `gate` joins the gate and up projections, in place of SwiGLU.
    """
    experts, used = p.integer("expert_count"), p.integer("expert_used_count", layer=w.index)
    inner, width = inner or p.feed_forward_width(w.index), x.type.bounds[-1]
    logits = linear(g, w, "ffn_gate_inp", route_by or x, experts)
    chosen, weights = route(logits, used) if route else g.route(logits, used, renormalise=renormalise)

    def project(part: str, value: Node, rows: int) -> Node:
        name = f"ffn_{part}_exps"
        return g.expert_linear(value, w.shaped(name, experts, rows, value.type.bounds[-1]), chosen, w.bias(name))

    gates, ups = project("gate", x, inner), project("up", x, inner)
    product = gate(gates, ups) if gate else g.activation(gates, "silu") * ups
    return g.combine_experts(project("down", product, width), weights)


def output_logits(g: Builder, w: Weights, x: Node) -> Node:
    """Small models have no output matrix, and use the embedding again."""
    return linear(g, w, "output" if "output" in w else "token_embd", x)


def output_head(g: Builder, p: Params, w: Weights, step: Step, x: Node, norm: str = "output_norm") -> Node:
    """From the last layer's result to the logits of the rows that are wanted, through an RMS norm."""
    return output_logits(g, w, g.rms_norm(g.take_rows(x, step.output_rows), w[norm], p.norm_eps))
