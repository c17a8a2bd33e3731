"""GPT-2: learned positions, layer norms, biases throughout, and a feed-forward with no gate."""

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
    feed_forward,
    layer_norm,
    linear,
    output_logits,
    query_key_value,
)

NAMES: Names = {  # the blocks' matrices are Conv1D, which has inputs first
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk.{layer}.attn_norm": "h.{layer}.ln_1",
    "blk.{layer}.attn_qkv": Source("h.{layer}.attn.c_attn", transpose=True),
    "blk.{layer}.attn_output": Source("h.{layer}.attn.c_proj", transpose=True),
    "blk.{layer}.ffn_norm": "h.{layer}.ln_2",
    "blk.{layer}.ffn_up": Source("h.{layer}.mlp.c_fc", transpose=True),
    "blk.{layer}.ffn_down": Source("h.{layer}.mlp.c_proj", transpose=True),
}
ALIASES = {  # in transformers the usual names win
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def settings(config: Settings) -> dict[str, Any]:
    config = config.with_values(**{ours: config.get(other) for other, ours in ALIASES.items() if other in config})
    config.require("is_causal", True)
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    width = config.integer("n_embd", 768)
    return {
        "block_count": config.integer("n_layer", 12),
        "context_length": config.integer("n_positions", 1024),
        "embedding_length": width,
        "feed_forward_length": config.integer("n_inner", 4 * width),
        "attention.head_count": config.integer("n_head", 12),
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }


CHECKPOINT = Checkpoint(["gpt2"], NAMES, settings, prefixes=["transformer."], ignored=[r"\.attn\.(masked_)?bias$"])


@architecture("gpt2", checkpoint=CHECKPOINT)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    p.require("hidden_activation", "gelu")
    places = w.shaped("position_embd", p.integer("context_length"), p.width)
    x = embed(g, p, w, step) + g.take_rows(places, step.positions)
    for block in w.blocks():
        q, k, v = query_key_value(g, p, block, layer_norm(g, block, "attn_norm", x))
        x = x + linear(g, block, "attn_output", cached_attention(g, step, q, k, v, scale=p.head_size**-0.5), p.width)
        x = x + feed_forward(g, block, layer_norm(g, block, "ffn_norm", x), "gelu_tanh")
    return output_logits(g, w, layer_norm(g, w, "output_norm", g.take_rows(x, step.output_rows)))
