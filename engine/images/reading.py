"""Shows a projector's file, of either container, as a tower's hyper-parameters and weights."""

import re
from collections.abc import Mapping
from typing import Any

from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats import ModelFile
from ...formats.diagnosis import quoted
from ...formats.folders import parse_json_object
from ...graph.record import record
from ...models.common.checkpoint import Source
from ...models.common.settings import Settings
from ...models.common.unread_keys import Watched
from ...models.vision.params import MERGE, TowerParams
from ...models.vision.registry import Tower, towers
from ...models.vision.vit import flat_filters
from ..weights.checkpoint_mapping import _renamed
from ..weights.quantized_checkpoint import with_scales_applied
from ..weights.weight_data import FileWeight

_VISION_KEY = "clip.vision."
_OTHER_KEYS = {"spatial_merge_size": MERGE, "attention.head_dim": "attention.key_length"}
_FOR_SOUND = re.compile(r"(a|mm\.a)\.")


@record
class StoredTower:
    tower: Tower
    params: TowerParams
    weights: dict[str, WeightData]
    """Tensors that have no GGUF name keep their own."""
    keys: Watched
    """A GGUF's own. A config is checked as it is read."""


def read_tower(file: ModelFile) -> StoredTower:
    return _from_gguf(file) if file.container == "gguf" else _from_checkpoint(file)


def _from_gguf(file: ModelFile) -> StoredTower:
    stored = Settings(file.metadata, file.name)
    if stored.get("general.architecture") != "clip":
        raise ModelFileError(f"{file.name} is no projector. Name the GGUF file that has mmproj in its name.")
    if stored.get("clip.has_vision_encoder") is not True:
        raise UnsupportedError(f"{file.name} is a projector for sound alone. Name one for images.")
    kind = str(stored.get("clip.vision.projector_type", stored.get("clip.projector_type", "mlp")))
    if not (tower := towers().get(kind)):
        raise UnsupportedError(
            f"{file.name} is a projector of the kind {quoted(kind)}, which Seamline cannot run. "
            f"Use a model with one of these: {', '.join(towers())}."
        )
    stored.require("clip.use_gelu", True)
    stored.require("clip.use_silu", False)
    own = {key.removeprefix(_VISION_KEY): value for key, value in file.metadata.items() if key.startswith(_VISION_KEY)}
    keys = Watched({_OTHER_KEYS.get(key, key): value for key, value in own.items()})
    params = TowerParams(keys, file.name).with_defaults(**tower.defaults)
    tensors = {name.removeprefix("v."): FileWeight(t) for name, t in file.tensors.items() if not _FOR_SOUND.match(name)}
    names = {"patch_embd": Source("patch_embd", shape=flat_filters), **tower.gguf_names}
    return StoredTower(tower, params, _renamed(_up_before_down(tensors, params), names, params, params.layers), keys)


def _up_before_down(tensors: Mapping[str, WeightData], params: TowerParams) -> Mapping[str, WeightData]:
    """Early converters gave each of the two matrices the other's name, and their files are still published."""
    up = tensors.get("blk.0.ffn_up.weight")
    if not up or up.type.bounds[-1:] == (params.width,):
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("|".join(other), lambda found: other[found[0]], name): each for name, each in tensors.items()}


def _from_checkpoint(file: ModelFile) -> StoredTower:
    config = Settings(file.metadata, file.name)
    model_type = config.get("model_type")
    tower = next((each for each in towers().values() if model_type in each.model_types), None)
    if not tower and "vision_config" in config:
        known = ", ".join(name for each in towers().values() for name in each.model_types)
        raise UnsupportedError(
            f"{file.name} has a tower of the model_type {quoted(model_type)}, which Seamline cannot run. "
            f"Use a model with one of these: {known}."
        )
    starts = ((name, re.match(tower.prefix, name)) for name in file.tensors) if tower else ()
    tensors = {name[start.end() :]: FileWeight(file.tensors[name]) for name, start in starts if start}
    if not tower or not tensors:
        raise UnsupportedError(
            f"{file.name} has no vision tower. Leave out --vision, or use a model that reads images."
        )
    params = TowerParams({**tower.defaults, **tower.settings(config, _processor(file))}, file.name)
    weights = _renamed(with_scales_applied(tensors, config), tower.names, params, params.layers)
    return StoredTower(tower, params, weights, Watched({}))


def _processor(file: ModelFile) -> Settings:
    """transformers now saves it as a section of another file, which then counts."""

    def read(name: str) -> dict[str, Any] | None:
        text = file.read_text(name)
        return None if text is None else parse_json_object(text, f"{file.name}/{name}")

    whole = Settings(read("processor_config.json") or {}, f"{file.name}/processor_config.json")
    if "image_processor" in whole:
        return whole.section("image_processor")
    if (values := read("preprocessor_config.json")) is None:
        raise ModelFileError(
            f"{file.name} lacks preprocessor_config.json, which says how to resize pictures. Put it beside the weights."
        )
    return Settings(values, f"{file.name}/preprocessor_config.json")
