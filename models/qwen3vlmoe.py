"""Qwen3-VL with Qwen3-MoE's experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..graph import Builder, Node
from . import Names, Params, Settings, Source, Step, Weights, architecture, qwen3moe, qwen3vl

EACH, STACKS = "layers.{layer}.mlp.experts.{expert}", "layers.{layer}.mlp.experts"


def stack(name: str, width_axis: int, half: int | None = None) -> Source:
    """The published ones have the inputs first, and those that transformers saves the outputs."""
    return Source(f"{STACKS}.{name}", transpose=lambda p, shape: p.width not in shape[width_axis:][:1], half=half)


NAMES: Names = {
    **qwen3moe.NAMES,
    "blk.{layer}.ffn_gate_exps": [stack("gate_up_proj", -1, half=0), f"{EACH}.gate_proj"],
    "blk.{layer}.ffn_up_exps": [stack("gate_up_proj", -1, half=1), f"{EACH}.up_proj"],
    "blk.{layer}.ffn_down_exps": [stack("down_proj", -2), f"{EACH}.down_proj"],
}


def settings(config: Settings) -> dict[str, Any]:
    text = qwen3vl.text_config(config).with_defaults(num_experts_per_tok=4).with_values(norm_topk_prob=True)
    return qwen3moe.settings(text) | qwen3vl.image_settings(config)


CHECKPOINT = replace(
    qwen3vl.CHECKPOINT, model_types=["qwen3_vl_moe", "qwen3_vl_moe_text"], names=NAMES, settings=settings
)


@architecture("qwen3vlmoe", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    return qwen3vl.decoder(g, p, w, step, partial(qwen3moe.feed_forward, g, p))
