"""nomic-bert: BERT with rotary positions and SwiGLU."""

from typing import Any

from ..graph import Builder, Node
from . import (
    Checkpoint,
    Names,
    Params,
    Settings,
    Step,
    Weights,
    architecture,
    decoder_settings,
    gated_feed_forward,
    layer_norm,
    self_attention,
)
from .bert import embed_with_types

IN_LAYERS = {  # as published, and as transformers holds them
    "attn_qkv": ["attn.Wqkv"],
    **{f"attn_{part}": [f"self_attn.{part}_proj"] for part in "qkv"},
    "attn_output": ["attn.out_proj", "self_attn.o_proj"],
    "attn_output_norm": ["norm1", "post_attention_layernorm"],
    "ffn_up": ["mlp.fc11", "mlp.up_proj"],
    "ffn_gate": ["mlp.fc12", "mlp.gate_proj"],
    "ffn_down": ["mlp.fc2", "mlp.down_proj"],
    "layer_output_norm": ["norm2", "post_mlp_layernorm"],
}
NAMES: Names = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": ["emb_ln", "embeddings.LayerNorm"],
    **{"blk.{layer}." + ours: ["layers.{layer}." + name for name in theirs] for ours, theirs in IN_LAYERS.items()},
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
OLDER_KEYS = {
    "hidden_size": ("n_embd", 768),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "intermediate_size": ("n_inner", 3072),
    "max_position_embeddings": ("max_trained_positions", 2048),
    "rope_theta": ("rotary_emb_base", 1000),
    "layer_norm_eps": ("layer_norm_epsilon", 1e-12),
}


def settings(config: Settings) -> dict[str, Any]:
    config.require("activation_function", "swiglu")
    config.require("rotary_emb_fraction", 1)
    for key in ("causal", "prenorm", "parallel_block", "use_rms_norm", "moe_every_n_layers"):
        config.require(key, False)
    for key in ("rotary_emb_interleaved", "rotary_emb_scale_base"):
        config.require(key, False)
    keys = decoder_settings(config.with_defaults(**{key: config.get(*older) for key, older in OLDER_KEYS.items()}))
    return keys | ({"rope.scaling.dynamic": True} if config.get("rotary_scaling_factor") else {})


CHECKPOINT = Checkpoint(
    ["nomic_bert"],
    NAMES,
    settings,
    prefixes=["bert.encoder.", "nomic_bert.encoder.", "encoder.", "bert.", "nomic_bert."],
    ignored=[r"^cls\.", "rotary_emb.inv_freq"],
)


@architecture("nomic-bert", checkpoint=CHECKPOINT, encoder=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = layer_norm(g, w, "token_embd_norm", embed_with_types(g, p, w, step))
    for block in w.blocks():
        x = layer_norm(g, block, "attn_output_norm", x + self_attention(g, p, block, step, x))
        x = layer_norm(g, block, "layer_output_norm", x + gated_feed_forward(g, block, x))
    return g.take_rows(x, step.output_rows)
