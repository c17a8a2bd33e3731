"""Gemma 3's tower: SigLIP on the picture stretched to a square, with squares of patches averaged into rows."""

from math import isqrt
from typing import Any

from ...graph import Builder, Node
from .. import Settings, Source, linear
from ..gemma3 import DEFAULTS as TEXT_DEFAULTS
from .params import MERGE, TowerParams, tower_settings
from .patches import Patches, View
from .registry import Tower
from .vit import SIGLIP_NAMES, TowerWeights, siglip

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


def build(g: Builder, p: TowerParams, w: TowerWeights, patches: Patches) -> Node:
    x = g.rms_norm(patches.pooled(siglip(g, p, w, patches)), w["mm.soft_emb_norm"], p.norm_eps)
    return linear(g, w, "mm.input_projection", x, p.text_width)


def layout(p: TowerParams, height: int, width: int) -> list[str | View]:
    side = p.integer("image_size")
    return ["\n\n<start_of_image>", View(((side, side),)), "<end_of_image>\n\n"]


def settings(config: Settings, processor: Settings) -> dict[str, Any]:
    vision = config.section("vision_config").with_defaults(**DEFAULTS)
    vision.require("hidden_act", "gelu_pytorch_tanh")
    processor.require("do_pan_and_scan", False)
    side = vision.integer("image_size")
    processor.require("size", {"height": side, "width": side})
    config = config.with_values(text_config={**TEXT_DEFAULTS, **config.section("text_config").values})
    keys = tower_settings(config, vision, processor.with_defaults(image_mean=0.5, image_std=0.5))
    merge = side // keys["patch_size"] // isqrt(config.integer("mm_tokens_per_image", 256))
    return keys | {"image_size": side, MERGE: merge}


TOWER = Tower(
    "gemma3",
    ["gemma3"],
    "<start_of_image>",
    build,
    layout,
    TowerParams.square_rows,
    defaults={MERGE: 4, "image_resize_algo": "bilinear"},
    model_types=["gemma3"],
    prefix=r"(model\.)?(vision_tower\.(vision_model\.)?|multi_modal_projector\.)",
    names={
        **SIGLIP_NAMES,
        "mm.soft_emb_norm": Source("mm_soft_emb_norm", add=1),
        "mm.input_projection": Source("mm_input_projection_weight", transpose=True),
    },
    settings=settings,
    gguf_names={"mm.input_projection": Source("mm.input_projection", transpose=True)},
)
