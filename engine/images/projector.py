"""A vision tower and its projector, checked against a language model: the graph, and what a picture becomes."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ...backends.interface import WeightData
from ...errors import GraphError, ModelFileError, OptionError, UnsupportedError
from ...formats import ModelFile
from ...formats.mixes import Mix
from ...graph import Builder
from ...graph.dtypes import DTYPES
from ...graph.node import Graph
from ...graph.ops import Weight
from ...models.vision.params import MOST_PATCHES, MOST_TOKENS, TowerParams, by_channel
from ...models.vision.patches import COLUMNS, PATCHES, PIXELS, ROWS, Grid, Patches, View
from ...models.vision.vit import TOWER_KEY, TowerWeights
from ..weights.leftovers import _listed
from ..weights.weight_data import array_weights, converted, with_scales_folded
from .pixels import Pixels
from .reading import read_tower

if TYPE_CHECKING:
    from PIL.Image import Image

    from ..model import Model

Inputs = tuple[dict[str, NDArray[Any]], dict[str, int]]
_KEPT_AS_STORED = re.compile(r"patch_embd|position_embd")
"""They are small, and their error would reach every layer."""
_HARMLESS_TENSORS = re.compile(r"^head\.|position_ids$|inv_freq$")
"""SigLIP's head for classifying, and buffers that the hyper-parameters imply."""
_HARMLESS_KEYS = ("projector_type", "image_size")
_ANOTHER = "Use the projector that was published with the model."


@dataclass(frozen=True)
class Rows:
    """What one run of the graph gives."""

    grid: tuple[int, int]
    """The height and width, in rows."""
    digest: bytes
    """Of all that decides the rows."""
    inputs: Callable[[], Inputs] = field(compare=False, repr=False)
    """The graph's arrays, and its symbols' sizes."""

    @property
    def count(self) -> int:
        return self.grid[0] * self.grid[1]


class Projector:
    def __init__(self, file: ModelFile, model: "Model") -> None:
        stored = read_tower(file)
        self.file, self._tower, self._params = file, stored.tower, stored.params
        if asked := model.options.image_max_tokens:
            self._params = self._params.with_values(**{MOST_TOKENS: asked})
        self.marker = self._tower.marker
        self._check_model(model)
        self.most_rows = self._tower.most_rows(self._params)
        if (patches := self.most_rows * self._params.merge**2) > MOST_PATCHES:
            raise (OptionError if asked else UnsupportedError)(
                f"{file.name} would take {patches:,} patches of a picture at once, and the limit is {MOST_PATCHES:,}. "
                "If it takes pictures of any size, "
                f"set image_max_tokens to {MOST_PATCHES // self._params.merge**2} or less."
            )
        self.weights = self._build(stored.weights, model)
        self.row_width = self._graph.outputs["rows"].type.bounds[-1]
        parts = self.row_width // model.params.width - 1
        if parts != (expected := model.params.integer("n_deepstack_layers", 0, lowest=0)):
            raise ModelFileError(
                f"{file.name} has {parts} deepstack layers, but {model.file.name} takes {expected}. {_ANOTHER}"
            )
        p = self._params
        # Reading these now refuses a bad value at load, and not with the first picture.
        reading = p.filter, by_channel(p, "image_mean"), by_channel(p, "image_std"), self._tower.layout(p, 1, 1)
        if unread := [f"clip.vision.{key}" for key, _ in stored.keys.unread() if key not in _HARMLESS_KEYS]:
            raise self._unused(unread)
        files = [(each.size, each.stat.st_mtime_ns, each.name) for each in file.mapped_files()]
        self._identity = repr((files, model.options.quantize, reading, sorted(p.values.items()))).encode()
        most = self._most_tokens(p)
        if asked and asked < most:
            raise OptionError(f"image_max_tokens is {asked}, but a picture takes {most} with {file.name}. Raise it.")
        self.notes = (
            *(() if file is model.file else file.notes),
            f"images go through the {self._tower.kind} tower of {file.name}: a picture takes up to {most} tokens",
        )
        if asked and asked > most == self._most_tokens(stored.params):
            self.notes += (f"image_max_tokens has no effect: this tower makes no more than {most} tokens of a picture",)

    def _most_tokens(self, p: TowerParams) -> int:
        """A square picture has the most views."""
        return sum(isinstance(part, View) for part in self._tower.layout(p, 1, 1)) * self._tower.most_rows(p)

    def graph(self) -> Graph:
        return self._graph

    def layout(self, image: "Image") -> list[str | Rows]:
        """What replaces the marker. Nothing is resized until the rows' inputs are asked for."""
        whole, pixels = hashlib.sha256(self._identity), Pixels(image, self._params)
        whole.update(repr(image.size).encode())
        whole.update(image.tobytes())

        def rows(view: View) -> Rows:
            height, width = (side // self._params.cell for side in view.size)
            digest = hashlib.sha256(whole.digest() + repr(view).encode()).digest()
            return Rows((height, width), digest, partial(self._inputs, pixels, view))

        parts = self._tower.layout(self._params, image.height, image.width)
        return [part if isinstance(part, str) else rows(part) for part in parts]

    def _inputs(self, pixels: Pixels, view: View) -> Inputs:
        grid = Grid(*(side // self._params.patch for side in view.size))
        arrays = {PIXELS: pixels.patches(view), **{name: fill(grid) for name, fill in self._fills.items()}}
        count = grid.height * grid.width
        return arrays, {PATCHES: count, COLUMNS: count, ROWS: count // self._params.merge**2}

    def _check_model(self, model: "Model") -> None:
        name, text, architecture = self.file.name, model.file, model.architecture
        if architecture.built_in and architecture.name not in self._tower.architectures:
            raise ModelFileError(
                f"{name} is a projector for {' or '.join(self._tower.architectures)}, "
                f"but {text.name} is {architecture.name}. {_ANOTHER}"
            )
        if self._params.text_width != model.params.width:
            raise ModelFileError(
                f"{name} is a projector for a model of width {self._params.text_width}, "
                f"but {text.name} has {model.params.width}. {_ANOTHER}"
            )
        if self.file is not text and not model.options.tokenizer:
            tokens = text.metadata.get("tokenizer.ggml.tokens") or text.read_text("tokenizer.json")
            if isinstance(tokens, list | str) and self.marker not in tokens:
                raise ModelFileError(
                    f"{name} is a projector for a model with the token {self.marker}, "
                    f"which {text.name} lacks. {_ANOTHER}"
                )

    def _build(self, stored: Mapping[str, WeightData], model: "Model") -> dict[str, WeightData]:
        g, p, weights = Builder(), self._params, with_scales_folded(stored)
        for name, weight in weights.items():
            if weight.type.dtype.name not in DTYPES and not _HARMLESS_TENSORS.search(name):
                raise UnsupportedError(
                    f"Seamline cannot read {weight.type.dtype} weights, such as {name} of {self.file.name}. "
                    "Use a version of the projector in another type, such as Q8_0 or f16."
                )
            if model.options.quantize and not weight.type.dtype.quantized and not _KEPT_AS_STORED.match(name):
                dtype = Mix(model.options.quantize, p.layers, tied=False).type_of(name, weight.type)
                weights[name] = converted(weight, dtype, model.encoder.convert)
        w, patches = (
            TowerWeights(g, p, {name: each.type for name, each in weights.items()}),
            Patches(g, p, self.most_rows),
        )
        try:
            self._graph = g.finish(rows=self._tower.build(g, p, w, patches))
        except GraphError as error:
            fault = str(error).partition("\n")[0]
            raise ModelFileError(
                f"{self.file.name} does not suit the {self._tower.kind} tower: {fault}. Convert or download it again."
            ) from None
        g._forget_nodes()
        self._fills = patches.fills
        used = {node.op.key.removeprefix(TOWER_KEY) for node in self._graph.nodes if isinstance(node.op, Weight)}
        if unused := [name for name in weights if name not in used and not _HARMLESS_TENSORS.search(name)]:
            raise self._unused(unused)
        return {TOWER_KEY + name: each for name, each in (weights | array_weights(w.constants)).items() if name in used}

    def _unused(self, names: list[str]) -> UnsupportedError:
        return UnsupportedError(
            f"{self.file.name} has what the {self._tower.kind} tower does not use, so its results could be wrong: "
            f"{_listed(names)}. Use another version of the projector."
        )
