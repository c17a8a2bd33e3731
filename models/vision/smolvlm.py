"""SmolVLM and Idefics3: SigLIP on each tile of a picture and on the whole, with squares of patches joined into rows."""

from math import ceil, isqrt
from typing import Any

from ...graph import Builder, Node
from .. import Settings, linear
from .params import MERGE, MOST_TOKENS, TowerParams, tower_settings
from .patches import Patches, View
from .registry import Tower
from .vit import SIGLIP_NAMES, TowerWeights, siglip

LONGEST_SIDE, MOST_TILES_A_SIDE = 4096, 12
AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"
DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


def build(g: Builder, p: TowerParams, w: TowerWeights, patches: Patches) -> Node:
    return linear(g, w, "mm.model.fc", g.concat(patches.squares(siglip(g, p, w, patches))), p.text_width)


def layout(p: TowerParams, height: int, width: int) -> list[str | View]:
    tile = p.integer("image_size")
    longest = p.integer(
        "preproc_image_size", min(4 * tile, LONGEST_SIDE), highest=min(LONGEST_SIDE, MOST_TILES_A_SIDE * tile)
    )
    if MOST_TOKENS in p:  # the whole picture takes as many as a tile
        longest = min(longest, tile * isqrt(max(p.integer(MOST_TOKENS) // p.square_rows() - 1, 1)))
    ratio, wide = width / height, width >= height

    def across(side: int) -> int:
        return int(side / ratio if wide else side * ratio)

    shorter = max(across(longest) + across(longest) % 2, 1)
    sizes = [(shorter, longest) if wide else (longest, shorter)]
    parts: list[str | View] = []
    if p.flag("preproc_splits", True):
        (height, width), stretched = sizes[0], ceil(max(sizes[0]) / tile) * tile
        ratio, wide = width / height, width >= height
        shorter = max(ceil(across(stretched) / tile), 1) * tile
        sizes.append((shorter, stretched) if wide else (stretched, shorter))
        for row in range(sizes[1][0] // tile if stretched > tile else 0):
            for column in range(sizes[1][1] // tile):
                start = "\n" if row and not column else ""
                parts.append(f"{start}{AROUND}<row_{row + 1}_col_{column + 1}>")
                parts.append(View(tuple(sizes), (row * tile, column * tile, tile)))
    return [*parts, "\n\n" * bool(parts) + AROUND + WHOLE, View((*sizes, (tile, tile))), AROUND]


def settings(config: Settings, processor: Settings) -> dict[str, Any]:
    vision = config.section("vision_config").with_defaults(**DEFAULTS)
    vision.require("hidden_act", "gelu_pytorch_tanh")
    processor = processor.with_defaults(image_mean=0.5, image_std=0.5, size={"longest_edge": 1456})
    processor.section("max_image_size").with_defaults(longest_edge=364).require(
        "longest_edge", vision.get("image_size")
    )
    return tower_settings(config, vision, processor) | {
        "image_size": vision.integer("image_size"),
        MERGE: config.integer("scale_factor", 2),
        "preproc_image_size": processor.section("size").integer("longest_edge"),
        "preproc_splits": processor.flag("do_image_splitting", True),
    }


TOWER = Tower(
    "idefics3",
    ["llama"],
    "<image>",
    build,
    layout,
    TowerParams.square_rows,
    defaults={MERGE: 2, "image_resize_algo": "lanczos"},
    model_types=["idefics3", "smolvlm"],
    prefix=r"(model\.)?(vision_model|connector)\.",
    names={**SIGLIP_NAMES, "mm.model.fc": "modality_projection.proj"},
    settings=settings,
)
