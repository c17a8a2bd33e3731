"""Reads a GGUF's `prism.hadamard.*` keys, which say how its matrices were rotated before they were quantized."""

import reprlib
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from ...backends.interface import WeightData
from ...errors import ModelFileError, UnsupportedError
from ...formats import ModelFile
from ...models.common.params import Params
from ...passes.weight_rotations import PREFIX, Rotation

_FAMILY = "prism."
_KNOWN_VALUES: dict[str, tuple[object, ...]] = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}
_OTHER_KEYS = "block_size weight_names inverse_weight_names sign_widths sign_values tied_output gdn_v_grouped"
_REMEDY = "Use a version of the model in a common quant type such as Q4_K_M."


def has_transform(file: ModelFile) -> bool:
    return file.container == "gguf" and any(key.startswith(_FAMILY) and each for key, each in file.metadata.items())


def rotation_of(file: ModelFile, weights: Mapping[str, WeightData], params: Params) -> Rotation | None:
    if not has_transform(file):
        return None
    keys = {key.removeprefix(PREFIX): value for key, value in file.metadata.items() if key.startswith(_FAMILY)}
    unknown = [key for key, value in keys.items() if value and key not in (*_KNOWN_VALUES, *_OTHER_KEYS.split())]
    for key in (*unknown, *(key for key, known in _KNOWN_VALUES.items() if keys.get(key) not in known)):
        whole = key if key in file.metadata else PREFIX + key
        raise UnsupportedError(
            f"In {file.name}, the key {whole[:80]} is {reprlib.repr(keys.get(key, 'absent'))}: its weights need a "
            f"transform that Seamline does not apply. {_REMEDY}"
        )
    block = keys.get("block_size")
    if type(block) is not int or block < 1 or block & block - 1:
        raise _damaged(file, "block_size must be a power of two")
    signs = _signs(file, keys) if keys["sign_mode"] == "explicit" else {}
    names = [*_list(file, keys, "weight_names", str), *_list(file, keys, "inverse_weight_names", str)]
    if not names:
        raise _damaged(file, "weight_names must list the rotated matrices")
    # Seamline holds a merged stack of experts as its two halves.
    matrices = {name.replace("gate_up_exps", half) for name in names for half in ("gate_exps", "up_exps")}
    for name in sorted(matrices):
        if name not in weights or len(weights[name].type.shape) < 2:
            raise _damaged(file, f"weight_names lists {name[:160]}, which is no matrix of the file")
        if not (width := weights[name].type.bounds[-1]) or width % block or (signs and width not in signs):
            raise _damaged(file, f"block_size and sign_widths must suit the {width} columns of {name}")
    grouped = [name for name in matrices if keys.get("gdn_v_grouped") and ".ssm_out." in name]
    return Rotation(block, signs, frozenset(matrices), {name: _runs(file, weights[name], params) for name in grouped})


def _signs(file: ModelFile, keys: Mapping[str, Any]) -> dict[int, list[int]]:
    widths, values = (_list(file, keys, key, int) for key in ("sign_widths", "sign_values"))
    distinct = min(widths, default=0) > 0 and len(set(widths)) == len(widths)
    if not distinct or sum(widths) != len(values) or not set(values) <= {1, -1}:
        raise _damaged(file, "sign_values must have a 1 or -1 for each column of each of the different sign_widths")
    return {width: values[end - width : end] for width, end in zip(widths, accumulate(widths), strict=True)}


def _runs(file: ModelFile, weight: WeightData, params: Params) -> tuple[int, int]:
    """Rotated columns cannot be reordered, so these kept a checkpoint's order of value heads."""
    values, keys = params.integer("ssm.time_step_rank"), params.integer("ssm.group_count")
    if values % keys or weight.type.bounds[-1] % values:
        raise _damaged(file, f"gdn_v_grouped does not suit {values} value heads and {keys} key heads")
    return values // keys, keys


def _list(file: ModelFile, keys: Mapping[str, Any], key: str, kind: type) -> list[Any]:
    items = keys.get(key, [])
    if not isinstance(items, list) or any(type(each) is not kind for each in items):
        raise _damaged(file, f"{key} must be a list of {'names' if kind is str else 'integers'}")
    return items


def _damaged(file: ModelFile, fault: str) -> ModelFileError:
    return ModelFileError(f"In {file.name}, the key {PREFIX}{fault}. Convert or download the model again.")
