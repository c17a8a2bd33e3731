"""GLM-4.5 to 4.7: rope on half of each head, and DeepSeek's mixture of experts."""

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
    Step,
    Weights,
    architecture,
    decoder_settings,
    deepseek_moe,
    deepseek_moe_settings,
    embed,
    multi_token_prediction,
    output_head,
    self_attention,
)

NAMES: Names = {
    **{name.replace("ffn_norm", "post_attention_norm"): source for name, source in DECODER_NAMES.items()},
    **DEEPSEEK_MOE_NAMES,
    **DEEPSEEK_MTP_NAMES,
}
DEFAULTS = {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_defaults(**DEFAULTS).without("sliding_window", "layer_types")
    config = config.without("use_qk_norm")  # the tensors show it
    return decoder_settings(config) | deepseek_moe_settings(config, "sigmoid")


@architecture("glm4moe", checkpoint=Checkpoint(["glm4_moe"], NAMES, settings))
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step)
    for block in w.blocks():
        x = layer(g, p, block, step, x)
    multi_token_prediction(g, p, w, step, x, layer)
    return output_head(g, p, w, step, x)


def layer(g: Builder, p: Params, w: Weights, step: Step, x: Node) -> Node:
    head_norms = (w["attn_q_norm"], w["attn_k_norm"]) if "attn_q_norm" in w else None
    x = x + self_attention(g, p, w, step, g.rms_norm(x, w["attn_norm"], p.norm_eps), head_norms=head_norms)
    return x + deepseek_moe(g, p, w, g.rms_norm(x, w["post_attention_norm"], p.norm_eps), "sigmoid")
