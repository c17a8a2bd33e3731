"""Qwen3-VL's and Qwen3.5's tower: a picture at about its own size, with rope over lines and columns.

With deepstack, some layers' results become further parts of each row, for the language model's first layers.
"""

from collections.abc import Iterator
from functools import partial
from math import ceil, floor, isqrt, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Builder, Node, Rotary
from ...graph.dtypes import F32
from .. import Names, Params, Settings, Source, layer_norm, linear
from ..common.checkpoint import Indices
from ..qwen3vl import deepstack_layers
from .params import MERGE, MOST_TOKENS, TowerParams, tower_settings
from .patches import Grid, Patches, View
from .registry import Tower
from .vit import TowerWeights, flat_filters, layer

USUAL_ROWS = 1024
"""The published processors allow 16,384, for which the plan would set gigabytes aside."""
DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
IN_BLOCK = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}


def build(g: Builder, p: TowerParams, w: TowerWeights, patches: Patches) -> Node:
    def project(first: str, second: str, x: Node) -> Node:
        return linear(g, w, second, g.activation(linear(g, w, first, x), "gelu"), p.text_width)

    first, second = (linear(g, w, name, patches.pixels, p.width) for name in ("patch_embd", "patch_embd_1"))
    x = sum(learned_positions(g, p, w, patches), first + second)  # a picture is a video of two equal frames
    # Half of the pairs turn by line and half by column, both with the frequencies of the first half.
    pairs, base = p.head_size // 4, p.number("rope.freq_base", above=1)
    rotate = partial(
        g.rope,
        positions=patches.each("place", lambda grid: np.stack([grid.y, grid.x], 1), 2),
        rotary=Rotary(p.head_size, base**2, axes=(0,) * pairs + (1,) * pairs),
        divisors=w.constant("rope_freqs", np.repeat(np.array([1, 1 / base], np.float32), pairs)),
    )
    tapped = p.flags("is_deepstack_layers", p.layers) if "is_deepstack_layers" in p else [False] * p.layers
    further: list[Node] = []
    for block in w.blocks():
        x = layer(g, p, block, patches, x, rotate)
        if tapped[block.index]:  # a checkpoint numbers these in turn, and a GGUF by their layer
            name = f"mergers.{len(further)}" if "mergers.0.norm" in w else f"deepstack.{block.index}"
            joined = layer_norm(g, w, f"{name}.norm", g.concat(patches.squares(x)))
            further.append(project(f"{name}.fc1", f"{name}.fc2", joined))
    rows = project("mm.0", "mm.2", g.concat(patches.squares(layer_norm(g, w, "post_ln", x))))
    return g.concat([rows, *further]) if further else rows


def learned_positions(g: Builder, p: TowerParams, w: TowerWeights, patches: Patches) -> Iterator[Node]:
    """The table is stretched over the picture: a patch has a share of each of the four entries around it."""
    table, last = w.shaped("position_embd", p.side**2, p.width), p.side - 1

    def corner(down: int, across: int, grid: Grid) -> tuple[NDArray[Any], NDArray[Any]]:
        y, x = grid.y * last / max(grid.height - 1, 1), grid.x * last / max(grid.width - 1, 1)
        line, column = np.floor(y) + down, np.floor(x) + across
        entries = np.minimum(line, last) * (last + 1) + np.minimum(column, last)
        return entries, ((1 - abs(y - line)) * (1 - abs(x - column)))[:, None]

    def share(number: int) -> Node:
        find = partial(corner, *divmod(number, 2))
        entries = g.take_rows(table, patches.each(f"entry{number}", lambda grid: find(grid)[0]))
        return entries * patches.each(f"share{number}", lambda grid: find(grid)[1], 1, dtype=F32)

    return map(share, range(4))


def most_pixels(p: TowerParams) -> int:
    own = min(p.integer("image_max_pixels", lowest=p.cell**2), USUAL_ROWS * p.cell**2)
    return p.integer(MOST_TOKENS, 0, lowest=0) * p.cell**2 or own


def most_rows(p: TowerParams) -> int:
    return most_pixels(p) // p.cell**2


def layout(p: TowerParams, height: int, width: int) -> list[str | View]:
    most = most_pixels(p)
    least = min(p.integer("image_min_pixels"), most)
    down, across = round(height / p.cell), round(width / p.cell)
    if down * across * p.cell**2 < least:
        down, across = (ceil(side * sqrt(least / (height * width)) / p.cell) for side in (height, width))
    if down * across * p.cell**2 > most:
        sides = (floor(side / sqrt(height * width / most) / p.cell) for side in (height, width))
        down, across = (min(max(side, 1), most_rows(p)) for side in sides)
    return [View(((down * p.cell, across * p.cell),))]


def settings(config: Settings, processor: Settings) -> dict[str, Any]:
    vision = config.section("vision_config").with_defaults(**DEFAULTS)
    vision.require("hidden_act", "gelu_pytorch_tanh")
    vision.require("in_channels", 3)
    vision.require("temporal_patch_size", 2)
    rope, merge = vision.section("rope_parameters"), vision.integer("spatial_merge_size", 2)
    rope.require("rope_type", "axial", "default")
    vision = vision.with_values(
        num_hidden_layers=vision.get("depth", 27), num_attention_heads=vision.get("num_heads", 16)
    )
    keys, size, tapped = tower_settings(config, vision, processor), processor.section("size"), deepstack_layers(config)
    processor.require("merge_size", merge)
    processor.require("patch_size", keys["patch_size"])
    if tapped != [index for index in range(keys["block_count"]) if index in tapped]:
        vision.refuse("deepstack_visual_indexes", "a rising list of the tower's layers")
    return keys | {
        MERGE: merge,
        "image_size": isqrt(vision.integer("num_position_embeddings", 2304)) * keys["patch_size"],
        "rope.freq_base": rope.number("rope_theta", 10000),
        "is_deepstack_layers": [index in tapped for index in range(keys["block_count"])],
        "image_min_pixels": processor.integer("min_pixels", size.get("shortest_edge", 56 * 56)),
        "image_max_pixels": processor.integer("max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
    }


def frame(number: int, p: Params, columns: Indices) -> Indices:
    return columns.reshape(3, 2, -1)[:, number]


MERGER = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
NAMES: Names = {
    "patch_embd": Source("patch_embed.proj", shape=flat_filters, column_order=partial(frame, 0)),
    "patch_embd_1.weight": Source("patch_embed.proj", shape=flat_filters, column_order=partial(frame, 1)),
    "position_embd": "pos_embed",
    **{"blk.{layer}." + ours: "blocks.{layer}." + theirs for ours, theirs in IN_BLOCK.items()},
    **{"mergers.{layer}." + ours: "deepstack_merger_list.{layer}." + theirs for ours, theirs in MERGER.items()},
    "post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
TOWER = Tower(
    "qwen3vl_merger",
    ["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"],
    "<|image_pad|>",
    build,
    layout,
    most_rows,
    defaults={
        MERGE: 2,
        "image_resize_algo": "bicubic",
        "rope.freq_base": 10000,
        "image_min_pixels": 256 * 256,
        "image_max_pixels": 4096 * 4096,
    },
    model_types=["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    prefix=r"(model\.)?visual\.",
    names=NAMES,
    settings=settings,
    gguf_names={"patch_embd_1": Source("patch_embd.weight.1", shape=flat_filters)},
)
