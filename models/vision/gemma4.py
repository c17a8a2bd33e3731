"""Gemma 4's tower: the picture keeps its shape within a budget of patches, and the layers are like the text's."""

from math import floor, sqrt
from typing import Any

import numpy as np

from ...graph import Builder, Node, Rotary
from .. import Names, Params, Settings, Source, Weights, linear
from ..common.checkpoint import Indices
from .params import MERGE, MOST_TOKENS, TowerParams, tower_settings
from .patches import Patches, View
from .registry import Tower
from .vit import TowerWeights

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "patch_size": 16,
}
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
MATRICES = {
    **{f"attn_{ours}": f"self_attn.{ours[0]}_proj" for ours in ("q", "k", "v", "out")},
    **{f"ffn_{ours}": f"mlp.{ours}_proj" for ours in ("gate", "up", "down")},
}
IN_BLOCK = {
    **{ours: f"{theirs}.linear" for ours, theirs in MATRICES.items()},
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


def build(g: Builder, p: TowerParams, w: TowerWeights, patches: Patches) -> Node:
    table = w["position_embd"]  # for columns, and then as many for lines
    size = table.type.bounds[0] // 2
    if most_rows(p) * p.merge > size:
        p.refuse(
            MOST_TOKENS if MOST_TOKENS in p else "image_max_pixels", f"so few that a side has at most {size} patches"
        )
    across, down = patches.each("x", lambda grid: grid.x), patches.each("y", lambda grid: grid.y)
    positions = g.take_rows(table, across) + g.take_rows(table, patches.each("line", lambda grid: size + grid.y))
    x = linear(g, w, "patch_embd", 2 * patches.pixels - 1, p.width) + positions
    for block in w.blocks():
        x = layer(g, p, block, patches, x, (across, down))
    x = patches.pooled(x) * p.width**0.5
    if "std_bias" in w:
        x = (x - w["std_bias"]) * w["std_scale"]
    return linear(g, w, "mm.input_projection", g.rms_norm(x, None, p.norm_eps), p.text_width)


def layer(g: Builder, p: TowerParams, w: Weights, patches: Patches, x: Node, places: tuple[Node, Node]) -> Node:
    def norm(name: str, x: Node) -> Node:
        return g.rms_norm(x, w[name], p.norm_eps)

    def clipped(name: str, x: Node, rows: int) -> Node:
        if f"{name}_input_min" not in w:
            return linear(g, w, name, x, rows)
        limits = [w[f"{name}_{bound}"] for bound in BOUNDS]
        return g.clamp(linear(g, w, name, g.clamp(x, *limits[:2]), rows), *limits[2:])

    def rotated(heads: Node) -> Node:
        rotary = Rotary(half := p.head_size // 2, p.number("rope.freq_base", above=1))
        return g.concat([g.rope(*pair, rotary) for pair in zip(g.split(heads, half, half), places, strict=True)])

    h, counts = norm("ln1", x), {"q": p.heads(w.index), "k": p.kv_heads(w.index), "v": p.kv_heads(w.index)}
    q, k, v = (g.split_heads(clipped(f"attn_{n}", h, count * p.head_size), p.head_size) for n, count in counts.items())
    q, k, v = rotated(norm("attn_q_norm", q)), rotated(norm("attn_k_norm", k)), g.rms_norm(v, None, p.norm_eps)
    x = x + norm("attn_post_norm", clipped("attn_out", g.merge_heads(patches.attend(q, k, v, 1)), p.width))
    h = norm("ln2", x)
    gate, up = (clipped(f"ffn_{part}", h, p.feed_forward_width(w.index)) for part in ("gate", "up"))
    return x + norm("ffn_post_norm", clipped("ffn_down", g.activation(gate, "gelu_tanh") * up, p.width))


def most_rows(p: TowerParams) -> int:
    return p.integer(MOST_TOKENS, p.integer("image_max_pixels", 280 * p.cell**2, lowest=p.cell**2) // p.cell**2)


def layout(p: TowerParams, height: int, width: int) -> list[str | View]:
    scale = sqrt(most_rows(p) * p.cell**2 / (height * width))
    down, across = floor(scale * height / p.cell), floor(scale * width / p.cell)
    if not down or not across:  # a strip
        down, across = (min(max(long // short, 1), most_rows(p)) for long, short in ((height, width), (width, height)))
    return ["<|image>", View(((down * p.cell, across * p.cell),)), "<image|>"]


def settings(config: Settings, processor: Settings) -> dict[str, Any]:
    vision = config.section("vision_config").with_defaults(**DEFAULTS)
    vision.require("hidden_activation", "gelu_pytorch_tanh")
    config.text_config().require("pad_token_id", 0)  # an image's rows have that token's embeddings for each layer
    rope, merge = vision.section("rope_parameters"), vision.integer("pooling_kernel_size", 3)
    rope.require("rope_type", "axial", "default")
    processor.require("pooling_kernel_size", merge)
    keys = tower_settings(config, vision, processor.with_defaults(do_normalize=False, image_mean=0, image_std=1))
    processor.require("patch_size", keys["patch_size"])
    return keys | {
        MERGE: merge,
        "attention.head_count_kv": vision.integer("num_key_value_heads", 12),
        "attention.key_length": vision.integer("head_dim", 64),
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
        "rope.freq_base": rope.number("rope_theta", 100),
        "image_max_pixels": processor.integer("max_soft_tokens", 280) * (merge * keys["patch_size"]) ** 2,
    }


def channels_first(p: Params, columns: Indices) -> Indices:
    return columns.reshape(-1, 3).T


def one_table(p: Params) -> tuple[int, int]:
    return -1, p.width


def bound_names(block: str, matrices: dict[str, str]) -> Names:
    """A bound may be infinite, and a weight may not."""
    return {
        f"blk.{{layer}}.{ours}_{bound}": Source(
            f"{block}.{{layer}}.{theirs}.{bound}", shape=[1], function=np.nan_to_num
        )
        for ours, theirs in matrices.items()
        for bound in BOUNDS
    }


SHARED: Names = {"std_bias": "std_bias", "std_scale": "std_scale"}
TOWER = Tower(
    "gemma4v",
    ["gemma4"],
    "<|image|>",
    build,
    layout,
    most_rows,
    defaults={MERGE: 3, "image_resize_algo": "bicubic", "rope.freq_base": 100},
    model_types=["gemma4"],
    prefix=r"(model\.)?(vision_tower|embed_vision)\.",
    names={
        **SHARED,
        **{"blk.{layer}." + ours: "encoder.layers.{layer}." + theirs for ours, theirs in IN_BLOCK.items()},
        **bound_names("encoder.layers", MATRICES),
        "patch_embd": Source("patch_embedder.input_proj", column_order=channels_first),
        "position_embd": Source("patch_embedder.position_embedding_table", shape=one_table),
        "mm.input_projection": "embedding_projection",
    },
    settings=settings,
    gguf_names={
        **SHARED,
        **bound_names("blk", {name: name for name in MATRICES}),
        "position_embd": Source("position_embd", shape=one_table),
    },
)
