"""Finds the weight of the model that each of an adapter's changes belongs to, whatever containers the two came in."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Protocol

import numpy as np

from ....backends.interface import WeightData
from ....errors import ModelFileError
from ....formats import ModelFile
from ....formats.diagnosis import quoted
from ....models.common.params import Params
from ....models.common.registry import Architecture
from ..rope_order import in_adjacent_order
from .copies import with_copy_checked
from .gguf_tensors import gguf_changes
from .low_rank import LowRank
from .peft_tensors import peft_changes
from .renaming import order_of, renamed

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_JOINED = (
    ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
    ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
)
"""Matrices that some files hold one above the other, and some apart."""


class Base(Protocol):
    """The model that is adapted."""

    file: ModelFile
    architecture: Architecture
    params: Params
    stored_weights: dict[str, WeightData]


def changes_for(file: ModelFile, model: Base) -> tuple[list[tuple[str, LowRank]], list[str]]:
    """Each with the name of its weight. Also the tensors for parts that are no language model, such as a tower."""
    checkpoint, params, copies, others = model.architecture.checkpoint, model.params, dict[str, str](), []
    if file.container == "gguf":
        given = gguf_changes(file)
        changes, unknown = renamed(given, checkpoint.gguf_names, params)
        changes, unknown = changes | {name: given[name] for name in unknown}, []
    else:
        in_full, copied = peft_changes(file, params.integer("expert_count", 0, lowest=0))
        copies, given = {in_full[module].origin: name for module, name in copied.items()}, {}
        for name, change in in_full.items():
            if any(re.search(pattern, name) for pattern in checkpoint.ignored):
                others.append(change.origin)
            else:
                given[next((name.removeprefix(p) for p in checkpoint.prefixes if name.startswith(p)), name)] = change
        changes, unknown = renamed(given, checkpoint.names, params)
    faults = {given[name].origin: "the model has no such matrix, or none of that size" for name in unknown}
    matched = []
    for stem, change in changes.items():
        for name, part in in_terms_of(model.stored_weights, f"{stem}.weight", change, params):
            weight = weight_for(name, model.stored_weights)
            if weight is None:
                faults[part.origin] = f"the model has no {name}"
            elif part.shape not in (weight.type.shape, (1, *weight.type.shape)):
                faults[part.origin] = f"it is for a matrix of {list(part.shape)}, and {name} is {weight.type}"
            else:
                part = with_copy_checked(part, file, copies[part.origin], weight) if part.origin in copies else part
                matched.append((name, _in_rope_order(name, part, file, model)))
    _refuse_misfits(file, model, faults, bool(matched))
    return matched, others


def weight_for(name: str, weights: Mapping[str, WeightData]) -> WeightData | None:
    """Small models have no output matrix, and use the embedding again."""
    return weights.get(EMBEDDING if name == HEAD and name not in weights else name)


def in_terms_of(
    weights: Mapping[str, WeightData], name: str, change: LowRank, params: Params
) -> Iterator[tuple[str, LowRank]]:
    """For the matrices that hold its rows in `weights`."""
    block, _, stem = name.removesuffix(".weight").rpartition(".")
    rows = change.shape[-2]
    for whole, parts in () if name in weights else _JOINED:
        joined, *apart = (f"{block}.{each}.weight" for each in (whole, *parts))
        if stem == whole and all(each in weights for each in apart):
            ends = np.cumsum([0, *(weights[each].type.bounds[-2:][0] for each in apart)])
            if ends[-1] == rows:
                yield from ((each, change.rows(np.arange(*ends[n : n + 2]))) for n, each in enumerate(apart))
                return
        elif stem in parts and joined in weights:
            height = weights[joined].type.bounds[-2:][0]
            heights = _heights(whole, height, int(block.removeprefix("blk.")), params)
            if heights[place := parts.index(stem)] == rows:
                yield joined, change.between_zeros(sum(heights[:place]), sum(heights[place + 1 :]))
                return
    yield name, change


def _heights(whole: str, height: int, layer: int, params: Params) -> list[int]:
    """Of the parts of a joined matrix."""
    if whole == "attn_qkv":
        later = [params.kv_heads(layer) * size for size in (params.head_size, params.value_size)]
    else:
        later = [params.integer("ssm.inner_size") if whole == "attn_qkv_gate" else height // 2]
    return [height - sum(later), *later]


def _in_rope_order(name: str, change: LowRank, file: ModelFile, model: Base) -> LowRank:
    if not model.architecture.adjacent_rope or file.container == model.file.container:
        return change
    order = order_of(partial(in_adjacent_order, name, params=model.params), change.shape[-2])
    return change.rows(order if model.file.container == "gguf" else np.argsort(order))


def _refuse_misfits(file: ModelFile, model: Base, faults: Mapping[str, str], any_fits: bool) -> None:
    stated = file.metadata.get("general.architecture") if file.container == "gguf" else None
    if faults:
        first = min(faults, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), name))
        why = f"its tensor {first[:200]!r} does not fit, as {faults[first]}"
    elif stated not in (None, model.architecture.name):
        why = f"it is for the architecture {quoted(stated)}, not {model.architecture.name}"
    elif not any_fits:
        why = "it changes none of the language model's weights"
    else:
        return
    raise ModelFileError(f"{file.name} is no adapter for {model.file.name}: {why}. Use the model it was trained on.")
