"""A model's hyper-parameters, under GGUF's names whichever container they came from."""

import math
from dataclasses import dataclass
from typing import Self

from ...errors import UnsupportedError
from ...graph.lazy import lazy
from ...graph.rotary import Rotary, Yarn
from .settings import MOST_LAYERS, Settings

_OTHER_IN_WINDOWS = ("attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base")


@dataclass(frozen=True)
class Params(Settings):
    """Keys lack the architecture's prefix: `p.number("attention.scale", 0)`."""

    adjacent_rope: bool = False

    @property
    def layers(self) -> int:
        return self.integer("block_count", highest=MOST_LAYERS)

    @property
    def width(self) -> int:
        return self.integer("embedding_length")

    @lazy
    def head_size(self) -> int:
        if "attention.key_length" in self:
            return self.integer("attention.key_length")
        return self.integer("attention.key_length", self.width // self.integer("attention.head_count"))

    @lazy
    def value_size(self) -> int:
        return self.integer("attention.value_length", self.head_size)

    def heads(self, layer: int) -> int:
        return self.integer("attention.head_count", layer=layer)

    def kv_heads(self, layer: int) -> int:
        return self.integer("attention.head_count_kv", self.heads(layer), layer=layer)

    def attends(self, layer: int) -> bool:
        """In a hybrid, the layers that do not have no key heads."""
        return self.integer("attention.head_count_kv", layer=layer, lowest=0) > 0

    def feed_forward_width(self, layer: int) -> int:
        return self.integer("feed_forward_length", layer=layer)

    @lazy
    def norm_eps(self) -> float:
        rms, layer_norm = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
        return self.number(layer_norm if layer_norm in self and rms not in self else rms)

    def window(self, layer: int, period: int = 0) -> int | None:
        """How many tokens a layer sees, if not all. Unless the file says otherwise, every `period`th sees all."""
        key = "attention.sliding_window_pattern"
        if isinstance(flags := self.get(key), list):
            if len(flags) != self.layers:
                self.refuse(key, f"a period, or a flag for each of {self.layers} layers")
            local = bool(flags[layer])
        else:
            period = self.integer(key, period, lowest=0)
            local = not period or (layer + 1) % period > 0
        return (self.integer("attention.sliding_window", 0, layer=layer, lowest=0) or None) if local else None

    def of_layer(self, layer: int, period: int = 0) -> Self:
        """With a layer's own head sizes and rope. A window has those of the `_swa` keys, and no rope scaling."""
        if not self.window(layer, period):
            return self
        own = {key: self.get(f"{key}_swa") for key in _OTHER_IN_WINDOWS if f"{key}_swa" in self}
        if "attention.key_length" in own:  # the other sizes follow it, unless the file gives them
            own = dict.fromkeys(("attention.value_length", "rope.dimension_count")) | own
        return self.with_values(**own, **{"rope.scaling.type": "none", "rope.scaling.attn_factor": None})

    @property
    def original_context(self) -> int:
        """The length before any rope scaling."""
        return self.integer("rope.scaling.original_context_length", 0, lowest=0) or self.integer("context_length")

    @property
    def trained_context(self) -> int:
        stretched = int(self.original_context * self.rope.factor) if self.rope.yarn else 0
        return max(self.integer("context_length"), stretched)

    @lazy
    def rope(self) -> Rotary:
        kind = self.get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise UnsupportedError(f"{self.source} uses {kind!r} rope scaling. Choose another with --rope-scaling.")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1)) or 1
        factor = factor if kind in ("linear", "yarn") else 1
        magnitude, yarn = self.number("rope.scaling.attn_factor", 1) or 1, None
        if kind == "yarn" and factor > 1:
            magnitude *= 1 + 0.1 * math.log(factor)
            fast, slow = (
                self.number("rope.scaling.yarn_beta_fast", 0) or 32,
                self.number("rope.scaling.yarn_beta_slow", 0) or 1,
            )
            yarn = Yarn(self.original_context, fast, slow, truncate=self.flag("rope.scaling.yarn_truncate", True))
        base = self.number("rope.freq_base", 10000, above=1)
        dims = self.integer("rope.dimension_count", self.head_size, lowest=0)  # 0 in a model without rope
        return Rotary(dims, base, self.adjacent_rope, factor, yarn, magnitude)

    def _remedy_for_absent(self) -> str:
        return (
            "Correct its name, or give it a default. It is a GGUF key, without the architecture's prefix: "
            "a checkpoint has those that its Checkpoint's `settings` function returns."
        )
