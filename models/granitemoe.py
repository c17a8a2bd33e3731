"""Granite-MoE: Granite's decoder with a mixture of experts, and in some models one more that is always on."""

from typing import Any

from ..graph import Builder, Node
from . import granite
from .common.checkpoint import DECODER_NAMES, Checkpoint, Names, Source
from .common.layers import gated_feed_forward, mixture_of_experts
from .common.params import Params
from .common.registry import architecture
from .common.settings import Settings
from .common.step import Step
from .common.weights import Weights

MOE, SHARED = "layers.{layer}.block_sparse_moe", "layers.{layer}.shared_mlp"
GATE_AND_UP = (f"{MOE}.input_linear", f"{MOE}.experts.gate_up_proj")
NAMES: Names = {
    **DECODER_NAMES,
    "blk.{layer}.ffn_gate_inp": [f"{MOE}.router.layer", f"{MOE}.router"],
    "blk.{layer}.ffn_gate_exps": [Source(name, half=0) for name in GATE_AND_UP],
    "blk.{layer}.ffn_up_exps": [Source(name, half=1) for name in GATE_AND_UP],
    "blk.{layer}.ffn_down_exps": [f"{MOE}.output_linear", f"{MOE}.experts.down_proj"],
    "blk.{layer}.ffn_gate_shexp": Source(f"{SHARED}.input_linear", half=0),
    "blk.{layer}.ffn_up_shexp": Source(f"{SHARED}.input_linear", half=1),
    "blk.{layer}.ffn_down_shexp": f"{SHARED}.output_linear",
}


def settings(config: Settings) -> dict[str, Any]:
    keys = granite.settings(config)
    keys["expert_count"] = config.integer("num_local_experts", 8)
    keys["expert_used_count"] = config.integer("num_experts_per_tok", 2)
    if shared := config.integer("shared_intermediate_size", 0, lowest=0):
        keys["expert_shared_feed_forward_length"] = shared
    return keys


CHECKPOINT = Checkpoint(["granitemoe", "granitemoeshared"], NAMES, settings)


@architecture("granitemoe", checkpoint=CHECKPOINT, adjacent_rope=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    def feed_forward(block: Weights, x: Node) -> Node:
        routed = mixture_of_experts(g, p, block, x)
        shared = p.integer("expert_shared_feed_forward_length", 0, lowest=0)
        return routed + gated_feed_forward(g, block, x, suffix="_shexp", inner=shared) if shared else routed

    return granite.decoder(g, p, w, step, feed_forward)
