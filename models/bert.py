"""BERT, RoBERTa and XLM-RoBERTa: encoders with learned positions, and a norm after each branch."""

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
    embed,
    feed_forward,
    layer_norm,
    linear,
    query_key_value,
    token_types,
)

IN_LAYERS = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
NAMES: Names = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": Source(
        "embeddings.position_embeddings", rows=lambda p: slice(p.integer("checkpoint.first_position", lowest=0), None)
    ),
    "token_embd_norm": "embeddings.LayerNorm",
    **{"blk.{layer}." + ours: "encoder.layer.{layer}." + theirs for ours, theirs in IN_LAYERS.items()},
    "cls": ["classifier.dense", "pooler.dense"],
    "cls.output": ["classifier.out_proj", "classifier"],
}


def settings(config: Settings) -> dict[str, Any]:
    config.require("hidden_act", "gelu")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    # RoBERTa counts positions from just after the id of its padding.
    first = 0 if config.get("model_type") == "bert" else config.integer("pad_token_id", 1, lowest=0) + 1
    return {
        "block_count": config.integer("num_hidden_layers"),
        "context_length": config.integer("max_position_embeddings") - first,
        "checkpoint.first_position": first,
        "embedding_length": config.integer("hidden_size"),
        "feed_forward_length": config.integer("intermediate_size"),
        "attention.head_count": config.integer("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
    }


CHECKPOINT = Checkpoint(
    ["bert", "roberta", "xlm-roberta", "camembert"],
    NAMES,
    settings,
    prefixes=["bert.", "roberta."],
    ignored=[r"^(cls|lm_head)\.", r"embeddings\.(position|token_type)_ids$"],
)


@architecture("bert", checkpoint=CHECKPOINT, encoder=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed_with_types(g, p, w, step) + g.take_rows(w["position_embd"], step.positions)
    x = layer_norm(g, w, "token_embd_norm", x)
    for block in w.blocks():
        attended = g.merge_heads(step.attend(*query_key_value(g, p, block, x), scale=p.head_size**-0.5))
        x = layer_norm(g, block, "attn_output_norm", x + linear(g, block, "attn_output", attended, p.width))
        x = layer_norm(g, block, "layer_output_norm", x + feed_forward(g, block, x, "gelu"))
    return g.take_rows(x, step.output_rows)


def embed_with_types(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x, types = embed(g, p, w, step), w.get("token_types")
    if types and len(types.shape) == 1:  # a lone row may have lost its axis
        return x + types
    return x + g.take_rows(types, token_types(g, step)) if types else x
