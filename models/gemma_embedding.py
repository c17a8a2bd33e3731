"""EmbeddingGemma: Gemma-3's layers as an encoder."""

from dataclasses import replace

from ..graph import Builder, Node
from . import Params, Step, Weights, architecture, embed, gated_feed_forward, gemma3

CHECKPOINT = replace(
    gemma3.CHECKPOINT,
    model_types=["gemma3_text"],
    settings=lambda config: gemma3.settings(config.without("use_bidirectional_attention", "is_causal")),
    when=lambda config: config.flag("use_bidirectional_attention", False),
)


@architecture("gemma-embedding", checkpoint=CHECKPOINT, encoder=True)
def build(g: Builder, p: Params, w: Weights, step: Step) -> Node:
    x = embed(g, p, w, step) * p.width**0.5
    for block in w.blocks():
        h = gemma3.attention(g, p, block, step, g.rms_norm(x, block["attn_norm"], p.norm_eps))
        x = x + g.rms_norm(h, block["post_attention_norm"], p.norm_eps)
        h = gated_feed_forward(g, block, g.rms_norm(x, block["ffn_norm"], p.norm_eps), "gelu_tanh")
        x = x + g.rms_norm(h, block["post_ffw_norm"], p.norm_eps)
    return g.rms_norm(g.take_rows(x, step.output_rows), w["output_norm"], p.norm_eps)
