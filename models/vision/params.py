"""A tower's hyper-parameters, under the names that an `mmproj` GGUF has after `clip.vision.`."""

from typing import Any

from ...graph.record import record
from ..common.params import Params
from ..common.settings import MOST_LAYERS, Settings

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""By Pillow's numbers, which a processor's config uses."""
MOST_PATCHES, LONGEST_PATCH = 16384, 64
"""For one run of a tower, whatever a file asks for."""
MERGE = "projector.scale_factor"
MOST_TOKENS = "image_max_tokens"
"""The option, which no file has."""


@record
class TowerParams(Params):
    @property
    def patch(self) -> int:
        """The side of a patch, in pixels."""
        return self.integer("patch_size", highest=LONGEST_PATCH)

    @property
    def merge(self) -> int:
        """The side of the square of patches that becomes one row."""
        return self.integer(MERGE, highest=8)

    @property
    def cell(self) -> int:
        """The side of one row's square, in pixels."""
        return self.patch * self.merge

    @property
    def side(self) -> int:
        """Of the table of positions, in patches."""
        return self.integer("image_size", lowest=self.patch) // self.patch

    @property
    def text_width(self) -> int:
        return self.integer("projection_dim")

    @property
    def filter(self) -> int:
        if (name := self.get("image_resize_algo")) not in FILTERS:
            self.refuse("image_resize_algo", f"one of {', '.join(FILTERS)}")
        return FILTERS.index(name)

    def square_rows(self) -> int:
        """Of a tower that takes pictures of one size."""
        if self.integer("image_size") % self.cell:
            self.refuse("image_size", f"a multiple of {self.cell}")
        return (self.side // self.merge) ** 2


def by_channel(settings: Settings, key: str) -> list[float]:
    value = settings.get(key)
    values = value if isinstance(value, list) else [value] * 3
    lowest = 1e-6 if key.endswith("std") else -1e6
    if len(values) != 3 or not all(type(each) in (int, float) and lowest <= each <= 1e6 for each in values):
        settings.refuse(key, f"three numbers from {lowest:g} to 1e6")
    return [float(each) for each in values]


def tower_settings(config: Settings, vision: Settings, processor: Settings) -> dict[str, Any]:
    """The keys that transformers' towers and image processors share."""
    vision.require("num_channels", 3)
    processor.require("do_resize", True)
    if not processor.flag("do_normalize", True):
        processor = processor.with_values(image_mean=0, image_std=1)
    brightest = 255 * (
        processor.number("rescale_factor", 1 / 255, above=0) if processor.flag("do_rescale", True) else 1
    )
    keys: dict[str, Any] = {
        "block_count": vision.integer("num_hidden_layers", highest=MOST_LAYERS),
        "embedding_length": vision.integer("hidden_size"),
        "feed_forward_length": vision.integer("intermediate_size"),
        "attention.head_count": vision.integer("num_attention_heads"),
        "attention.layer_norm_epsilon": vision.number("layer_norm_eps", 1e-6),
        "patch_size": vision.integer("patch_size"),
        "projection_dim": config.text_config().integer("hidden_size"),
        **{key: [each / brightest for each in by_channel(processor, key)] for key in ("image_mean", "image_std")},
    }
    if "resample" in processor:
        keys["image_resize_algo"] = FILTERS[processor.integer("resample", lowest=0, highest=len(FILTERS) - 1)]
    return keys
