"""Shows any model file under today's GGUF names and keys, so that an architecture is written once."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from math import prod
from typing import Any

import numpy as np

from ...backends.host_memory import ArrayWeight
from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats import ModelFile
from ...graph.dtypes import F32, I32
from ...graph.types import TensorType
from ...models.common.checkpoint import Checkpoint, Source
from ...models.common.registry import Architecture
from ...models.common.settings import Settings
from .weight_data import FileWeight, joined, shifted, transposed


@dataclass(frozen=True)
class Translated:
    settings: dict[str, Any]
    weights: dict[str, WeightData]
    """Tensors that have no GGUF name keep their own, so that they are reported as unused."""


_OTHER_GGUF_EXPERTS = Checkpoint(
    [],
    {  # early files have a matrix for each expert; some recent ones have gate and up in one stack
        "blk.{layer}.ffn_gate_exps": ["blk.{layer}.ffn_gate.{expert}", Source("blk.{layer}.ffn_gate_up_exps", half=0)],
        "blk.{layer}.ffn_up_exps": ["blk.{layer}.ffn_up.{expert}", Source("blk.{layer}.ffn_gate_up_exps", half=1)],
        "blk.{layer}.ffn_down_exps": "blk.{layer}.ffn_down.{expert}",
    },
    prefixes=(),
    ignored=(),
)


def read_as(file: ModelFile, architecture: Architecture) -> Translated:
    if file.container == "safetensors":
        with architecture.faults_explained(file.name):
            return translate(file, architecture.checkpoint)
    prefix = f"{architecture.name}."
    keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    return Translated(keys, _renamed(file, _OTHER_GGUF_EXPERTS, keys))


@contextmanager
def stored_names_shown(file: ModelFile, checkpoint: Checkpoint) -> Iterator[None]:
    """An error that names a tensor as GGUF does also gives the name that the user can find in a checkpoint."""
    try:
        yield
    except ModelFileError as error:
        named = re.search(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)\b", str(error).replace(file.name, ""))
        if file.container == "gguf" or not named:
            raise
        layer, stem, suffix = named.groups()
        sources = _choices(checkpoint.names.get(stem if layer is None else f"blk.{{layer}}.{stem}", ()))
        if names := " or ".join(source.name.format(layer=layer, expert="N") for source in sources):
            error.args = (f"{error}\n  {named[0]} is the {suffix} of the checkpoint's {names}",)
        raise


def _choices(sources: str | Source | Sequence[str | Source]) -> list[Source]:
    listed = [sources] if isinstance(sources, (str, Source)) else sources
    return [Source(each) if isinstance(each, str) else each for each in listed]


def translate(file: ModelFile, checkpoint: Checkpoint) -> Translated:
    config = Settings(file.metadata, file.name)
    if "quantization_config" in config:
        raise UnsupportedError(
            f"{file.name} is quantized in a format of another engine. Use its GGUF, or the plain model with `quantize`."
        )
    keys = dict(checkpoint.settings(config))
    implied = {name: keys.pop(name) for name, value in list(keys.items()) if isinstance(value, np.ndarray)}
    weights: dict[str, WeightData] = {
        f"{name}.weight": ArrayWeight(TensorType(F32, array.shape), array.astype(np.float32).view(np.uint8))
        for name, array in implied.items()
    }
    weights |= _renamed(file, checkpoint, keys)
    if config.get("tie_word_embeddings") is False and "output" in checkpoint.names and "output.weight" not in weights:
        raise ModelFileError(
            f"{file.name} lacks the tensor output.weight (lm_head in most checkpoints), though tie_word_embeddings is "
            "false. It may be an encoder or a classifier: use a model that generates text."
        )
    return Translated(keys, weights)


def _renamed(file: ModelFile, checkpoint: Checkpoint, keys: Mapping[str, Any]) -> dict[str, WeightData]:
    finder, weights = _Finder(file, checkpoint), {}
    layers = min(Settings(keys, file.name).integer("block_count"), len(file.tensors))
    for pattern, sources in checkpoint.names.items():
        choices = _choices(sources)
        for layer in range(layers if "{layer}" in pattern else 1):
            for suffix in ("weight", "bias"):
                found = (finder.find(source, layer, suffix) for source in choices)
                if weight := next(filter(None, found), None):
                    weights[f"{pattern.format(layer=layer)}.{suffix}"] = weight
    return weights | dict(finder.unclaimed())


class _Finder:
    def __init__(self, file: ModelFile, checkpoint: Checkpoint) -> None:
        self._file = file
        self._tensors: Mapping[str, WeightData] = {
            next((name.removeprefix(p) for p in checkpoint.prefixes if name.startswith(p)), name): FileWeight(tensor)
            for name, tensor in file.tensors.items()
            if not any(re.search(pattern, name) for pattern in checkpoint.ignored)
        }
        self._claimed: set[str] = set()

    def unclaimed(self) -> Iterator[tuple[str, WeightData]]:
        return ((name, weight) for name, weight in self._tensors.items() if name not in self._claimed)

    def find(self, source: Source, layer: int, suffix: str) -> WeightData | None:
        def stored_name(expert: int) -> str:
            stem = source.name.format(layer=layer, expert=expert)
            # A bare parameter, as stacks of experts often are, has no suffix.
            return stem if suffix == "weight" and stem in self._tensors else f"{stem}.{suffix}"

        stacked = "{expert}" in source.name
        names = list(takewhile(self._tensors.__contains__, map(stored_name, count() if stacked else [0])))
        if not names or (suffix == "bias" and source.half is not None):  # such a bias is reported as unused
            return None
        self._claimed.update(names)
        weight = self._stack(names) if stacked else self._tensors[names[0]]
        if suffix == "bias":
            return weight
        if source.transpose:
            self._require(len(weight.type.shape) == 2, names[0], "a matrix")
            weight = transposed(weight)
        if source.half is not None:
            weight = self._half(weight, source.half, names[0])
        if source.add:
            self._require(weight.type.dtype != I32, names[0], "of floating-point numbers")
            weight = shifted(weight, source.add)
        return weight

    def _stack(self, names: list[str]) -> WeightData:
        parts = [self._tensors[name] for name in names]
        first = parts[0].type
        for name, part in zip(names, parts, strict=True):
            self._require(
                part.type == first and len(first.shape) == 2, name, f"a matrix like the first expert's, {first}"
            )
        return joined(TensorType(first.dtype, (len(parts), *first.shape)), [(part, 0) for part in parts])

    def _half(self, weight: WeightData, which: int, name: str) -> WeightData:
        shape = weight.type.bounds
        self._require(len(shape) >= 2 and shape[-2] % 2 == 0 and all(shape), name, "two halves, one above the other")
        height = shape[-2] // 2
        parts = [(weight, (2 * matrix + which) * height) for matrix in range(prod(shape[:-2]))]
        return joined(TensorType(weight.type.dtype, (*shape[:-2], height, shape[-1])), parts)

    def _require(self, condition: bool, name: str, expected: str) -> None:
        if not condition:
            raise ModelFileError(
                f"In {self._file.name}, the tensor {name} is {self._tensors[name].type}, but it must be {expected}. "
                "Download the model again."
            )
