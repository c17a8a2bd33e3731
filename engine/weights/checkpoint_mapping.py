"""Shows any model file under today's GGUF names and keys, so that an architecture is written once."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any

import numpy as np

from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats import ModelFile
from ...graph.record import record
from ...models.common.checkpoint import Checkpoint, Names, Source
from ...models.common.decoder_config import decoder_settings
from ...models.common.params import Params
from ...models.common.registry import Architecture
from ...models.common.settings import MOST_LAYERS, Settings
from ...models.common.unread_keys import Watched, unread_keys_fault
from ...models.common.weights import tensor_name
from .quantized_checkpoint import with_scales_applied
from .tensor_finder import TensorFinder
from .weight_data import FileWeight, array_weights, scaled


@record
class Translated:
    settings: dict[str, Any]
    weights: dict[str, WeightData]
    """Tensors that have no GGUF name keep their own, so that they are reported as unused."""
    warnings: tuple[str, ...] = ()
    spare_layers: int = 0
    """How many blocks may follow the last that runs."""
    mtp_blocks: range = range(0)
    """Those among them that guess further tokens."""
    joined_experts: Mapping[str, WeightData] = field(default_factory=dict)
    """The stacks that hold gate and up together. `weights` has their halves."""
    updated_keys: Mapping[str, Any] = field(default_factory=dict)
    """Those of `settings` that an older GGUF lacks, or has otherwise."""

    def in_mtp_block(self, name: str) -> bool:
        block = re.match(r"blk\.([0-9]{1,9})\.", name)
        return block is not None and int(block[1]) in self.mtp_blocks


_OTHER_GGUF_EXPERTS: Names = {  # early files have a matrix for each expert; some recent ones have gate and up together
    **{
        f"blk.{{layer}}.ffn_{part}_exps": [
            f"blk.{{layer}}.ffn_{part}.{{expert}}",
            Source("blk.{layer}.ffn_gate_up_exps", half=half),
            Source("blk.{layer}.ffn_gate_up_interleaved", rows=slice(half, None, 2)),
        ]
        for half, part in enumerate(("gate", "up"))
    },
    "blk.{layer}.ffn_down_exps": "blk.{layer}.ffn_down.{expert}",
}
_INPUT_SCALE = ".input_scale"
"""For engines that round activations to FP4 or FP8. It cancels out of the product."""


def read_as(file: ModelFile, architecture: Architecture, *, generates: bool = True) -> Translated:
    with architecture.faults_explained(file.name):
        return _update(file, architecture) if file.container == "gguf" else _translate(file, architecture, generates)


def _update(file: ModelFile, architecture: Architecture) -> Translated:
    prefix, checkpoint = f"{architecture.name}.", architecture.checkpoint
    keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    updated = checkpoint.gguf_settings(Settings(keys, file.name)) if checkpoint.gguf_settings else {}
    keys |= updated
    tensors = {name: FileWeight(tensor) for name, tensor in file.tensors.items()}
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors.pop(name.removesuffix(".weight") + _INPUT_SCALE, None)
    params = Params(dict(keys), file.name)
    if further := params.integer("nextn_predict_layers", 0, lowest=0):  # GGUF counts them among the blocks
        keys["block_count"] = params.layers - further
    keys.pop("nextn_predict_layers", None)
    blocks = params.integer("block_count")
    weights = _renamed(tensors, {**_OTHER_GGUF_EXPERTS, **checkpoint.gguf_names}, params, blocks)
    return Translated(keys, weights, (), further, range(blocks - further, blocks), _joined_experts(tensors), updated)


def _joined_experts(weights: Mapping[str, WeightData]) -> dict[str, WeightData]:
    return {name: weight for name, weight in weights.items() if ".ffn_gate_up_exps." in name}


@contextmanager
def stored_names_shown(file: ModelFile, checkpoint: Checkpoint) -> Iterator[None]:
    """An error that names a tensor as GGUF does also gives the name that the user can find in a checkpoint."""
    try:
        yield
    except ModelFileError as error:
        named = re.search(
            r"(?:blk\.(\d+)\.)?(\w+)(?:\.(weight|bias)|(?<=ssm_[ad]))\b", str(error).replace(file.name, "")
        )
        if file.container == "gguf" or not named:
            raise
        layer, stem, suffix = named.groups()
        key = stem if layer is None else f"blk.{{layer}}.{stem}"
        sources = _choices(checkpoint.names.get(key) or checkpoint.names.get(f"{key}.{suffix}", ()))
        if names := " or ".join(source._name_for(int(layer or 0), "N") for source in sources):
            error.args = (f"{error}\n  {named[0]} is the {suffix or 'weight'} of the checkpoint's {names}",)
        raise


def _choices(sources: str | Source | Sequence[str | Source]) -> list[Source]:
    listed = [sources] if isinstance(sources, (str, Source)) else sources
    return [Source(each) if isinstance(each, str) else each for each in listed]


def _translate(file: ModelFile, architecture: Architecture, generates: bool) -> Translated:
    checkpoint, watched = architecture.checkpoint, Watched(file.metadata)
    config = Settings(watched, file.name)
    tensors = with_scales_applied(_language_model_tensors(file, checkpoint), config)
    keys = dict(checkpoint.settings(config))
    # Built-in architectures follow transformers, which ignores the keys of other architectures.
    fault = None if architecture.built_in else unread_keys_fault(watched)
    if fault and checkpoint.settings is decoder_settings:
        raise UnsupportedError(f"In {file.name}, {fault}.")
    params = Params(keys, file.name)
    params.integer("context_length")  # planning needs it, and by then cannot tell whose fault its absence is
    implied = {name: keys.pop(name) for name, value in list(keys.items()) if isinstance(value, np.ndarray)}
    weights = array_weights({f"{name}.weight": array for name, array in implied.items()})
    layers = params.integer("block_count")
    moved = _mtp_tensors(tensors, checkpoint.mtp_prefixes, layers)
    mtp_blocks, keys = range(layers, layers + bool(moved)), _with_one_more_layer(keys, layers) if moved else keys
    tensors = {moved.get(name, name): tensor for name, tensor in tensors.items()}
    renamed, further = _renamed(tensors, checkpoint.names, params, mtp_blocks.stop), set(moved.values())
    weights |= {name: weight for name, weight in renamed.items() if name not in further}  # only one block drafts
    if joined := _joined_experts(weights):
        weights = _renamed(weights, _OTHER_GGUF_EXPERTS, params, mtp_blocks.stop)
    needs_head = config.get("tie_word_embeddings") is False and "output" in checkpoint.names and generates
    if needs_head and "output.weight" not in weights:
        raise ModelFileError(
            f"{file.name} lacks the tensor output.weight (lm_head in most checkpoints), though tie_word_embeddings is "
            "false. It may be an encoder or a classifier: use a model that generates text, or embed with --pooling."
        )
    # An author who wrote a `settings` function has seen the config, and may have put a key's value into the code.
    warnings = (f"in the config, {fault}",) if fault else ()
    return Translated(keys, weights, warnings, MOST_LAYERS, mtp_blocks, joined)  # a config may leave blocks out


def _mtp_tensors(tensors: Mapping[str, WeightData], prefixes: Mapping[str, str], layers: int) -> dict[str, str]:
    """Their names as those of one more layer. It was trained on the true last one, which a config may leave out."""
    if after_last := [name for name in tensors if name.startswith(f"layers.{layers}.")]:
        return {name: name for name in after_last} if f"layers.{layers}.eh_proj.weight" in tensors else {}
    found = ((name, prefix) for prefix in reversed(list(prefixes)) for name in tensors if name.startswith(prefix))
    return {name: f"layers.{layers}.{prefixes[prefix]}{name.removeprefix(prefix)}" for name, prefix in found}


def _with_one_more_layer(keys: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Each list by layer gets an entry for the MTP block, which attends and is not recurrent."""
    lists = {key: value for key, value in keys.items() if isinstance(value, list) and len(value) == layers}
    by_layer = {key: value for key, value in lists.items() if not key.startswith("rope.")}
    return {**keys, **{key: [*each, False if type(each[0]) is bool else max(each)] for key, each in by_layer.items()}}


def _language_model_tensors(file: ModelFile, checkpoint: Checkpoint) -> dict[str, FileWeight]:
    return {
        next((name.removeprefix(p) for p in checkpoint.prefixes if name.startswith(p)), name): FileWeight(tensor)
        for name, tensor in file.tensors.items()
        if not any(re.search(pattern, name) for pattern in checkpoint.ignored)
    }


def _renamed(tensors: Mapping[str, WeightData], names: Names, params: Params, blocks: int) -> dict[str, WeightData]:
    finder, weights = TensorFinder(tensors, params), dict[str, WeightData]()
    layers = min(blocks, len(tensors))
    for pattern, sources in names.items():
        choices, (stem, _, ending) = _choices(sources), pattern.rpartition(".")
        pattern, wanted = (stem, [ending]) if ending in ("weight", "bias") else (pattern, ["weight", "bias"])
        for layer in range(layers if "{layer}" in pattern else 1):
            for suffix, weight in finder.first_of(choices, layer, wanted).items():
                name = tensor_name(pattern.format(layer=layer), suffix)
                clash = name in weights and name.endswith(".scale")
                weights[name] = _both_scales(name, weights[name], weight, params) if clash else weight
    return weights | {name: weight for name, weight in finder.unclaimed() if name not in weights}


def _both_scales(name: str, first: WeightData, second: WeightData, params: Params) -> WeightData:
    """A model's own scale for each expert has the same name as that of an FP8 or NVFP4 checkpoint."""
    if first.type.shape != second.type.shape or len(first.type.shape) != 1:
        raise ModelFileError(
            f"{params.source} has both {first.type} and {second.type} for {name}. Use the plain model with `quantize`."
        )
    return scaled(first, second)
