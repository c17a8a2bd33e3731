"""DeepSeek's mixture of experts, which many families took over: steered routing, and experts that are always on."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from ...graph.builder import Builder
from ...graph.node import Node
from .checkpoint import Names, stacked_experts
from .layers import gated_feed_forward, mixture_of_experts
from .params import Params
from .settings import Settings
from .weights import Weights

Gating = Literal["softmax", "sigmoid"]
_GATING_NUMBERS: dict[Gating, int] = {"softmax": 1, "sigmoid": 2}
"""The values of `expert_gating_func`. 0 leaves it open."""

DEEPSEEK_MOE_NAMES: Names = {
    **stacked_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
    "blk.{layer}.exp_probs_b": "layers.{layer}.mlp.gate.e_score_correction",
    **{f"blk.{{layer}}.ffn_{n}_shexp": f"layers.{{layer}}.mlp.shared_experts.{n}_proj" for n in ("gate", "up", "down")},
}


def deepseek_moe_settings(config: Settings, gating: Gating) -> dict[str, Any]:
    """The families' defaults differ, so give them with `config.with_defaults`."""
    return {
        "leading_dense_block_count": config.integer("first_k_dense_replace", 0, lowest=0),
        "expert_count": config.integer("num_local_experts" if "num_local_experts" in config else "n_routed_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_shared_count": config.integer("n_shared_experts", 0, lowest=0),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_group_count": config.integer("n_group", 1),
        "expert_group_used_count": config.integer("topk_group", 1),
        "expert_gating_func": _GATING_NUMBERS[gating],
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        "expert_weights_scale": config.number("routed_scaling_factor", 1, above=0),
    }


def routing(
    g: Builder, w: Weights, gating: Gating, *, renormalise: bool = False
) -> Callable[[Node, int], tuple[Node, Node]]:
    """A `route` for `mixture_of_experts`, as the file's keys describe it. The arguments hold where it has none."""
    p, kinds = w.params, {0: gating} | {number: name for name, number in _GATING_NUMBERS.items()}
    p.require("expert_gating_func", _GATING_NUMBERS[gating], *kinds)
    groups = p.integer("expert_group_count", 1, lowest=0)
    return partial(
        g.route,
        gating=kinds[p.integer("expert_gating_func", 0, lowest=0)],
        bias=w.bias("exp_probs_b"),
        groups=(groups, p.integer("expert_group_used_count")) if groups > 1 else None,
        renormalise=p.flag("expert_weights_norm", renormalise),
        scale=p.number("expert_weights_scale", 0) or 1,
    )


def deepseek_moe(g: Builder, p: Params, w: Weights, x: Node, gating: Gating) -> Node:
    """A block without a router is dense. `gating` holds if the file names none."""
    route = routing(g, w, gating)
    if "ffn_gate_inp" not in w:
        return gated_feed_forward(g, w, x)
    inner, shared = p.integer("expert_feed_forward_length", layer=w.index), p.integer("expert_shared_count", lowest=0)
    routed = mixture_of_experts(g, p, w, x, inner=inner, route=route)
    return routed + gated_feed_forward(g, w, x, suffix="_shexp", inner=shared * inner) if shared else routed
