"""Finds the weight of the model that each of an adapter's changes belongs to, whatever containers the two came in."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np

from ....backends.interface import WeightData
from ....errors import ModelFileError
from ....formats import ModelFile
from ....formats.diagnosis import quoted
from ....models.common.checkpoint import Checkpoint
from ....models.common.params import Params
from ....models.common.registry import Architecture, registered
from ..rope_order import in_adjacent_order
from .copies import with_copy_checked
from .gguf_tensors import gguf_changes
from .low_rank import LowRank
from .peft_tensors import peft_changes
from .renaming import order_of, renamed

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_POOLER = "cls.weight"
"""BERT's. PEFT adapts it with all the other linear layers, though an embedder goes without it."""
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


@dataclass
class Match:
    changes: list[tuple[str, LowRank]] = field(default_factory=list)
    """Each with the name of its weight."""
    left_out: list[str] = field(default_factory=list)
    """Tensors for parts that are no language model, such as a vision tower."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why each of these tensors does not fit."""


def match(file: ModelFile, model: Base) -> Match:
    if file.container == "gguf":
        given = gguf_changes(file)
        changes, unchanged = renamed(given, model.architecture.checkpoint.gguf_names, model.params)
        found = _fitted(changes | {name: given[name] for name in unchanged}, file, model, {})
    else:
        given, copies = peft_changes(file, model.params.integer("expert_count", 0, lowest=0))
        # A GGUF does not say which of its architecture's kinds of checkpoint it came from.
        own, others = model.architecture, registered() if model.file.container == "gguf" else []
        kinds = [own, *(each for each in others if each.name == own.name and each is not own)]
        tries = (_from_checkpoint(given, each.checkpoint, file, model, copies) for each in kinds)
        found = min(tries, key=lambda each: len(each.faults))
    _refuse_misfits(file, model, found)
    return found


def _from_checkpoint(
    given: Mapping[str, LowRank], checkpoint: Checkpoint, file: ModelFile, model: Base, copies: Mapping[str, str]
) -> Match:
    others = [name for name in given if any(re.search(pattern, name) for pattern in checkpoint.ignored)]
    own = {
        next((name.removeprefix(prefix) for prefix in checkpoint.prefixes if name.startswith(prefix)), name): change
        for name, change in given.items()
        if name not in others
    }
    changes, unknown = renamed(own, checkpoint.names, model.params)
    found = _fitted(changes, file, model, copies)
    found.left_out += (given[name].origin for name in others)
    found.faults |= {own[name].origin: "the model has no such matrix, or none of that size" for name in unknown}
    return found


def _fitted(changes: Mapping[str, LowRank], file: ModelFile, model: Base, copies: Mapping[str, str]) -> Match:
    found = Match()
    for stem, change in changes.items():
        for name, part in in_terms_of(model.stored_weights, f"{stem}.weight", change, model.params):
            weight = weight_for(name, model.stored_weights)
            if weight is None and name == _POOLER:
                continue
            if weight is None:
                found.faults[part.origin] = f"the model has no {quoted(name)}"
            elif part.shape != (1, *weight.type.shape)[-max(len(weight.type.shape), 2) :]:
                found.faults[part.origin] = f"it is for a matrix of {list(part.shape)}, and {name} is {weight.type}"
            else:
                part = with_copy_checked(part, file, copies[part.origin], weight) if part.origin in copies else part
                found.changes.append((name, _in_rope_order(name, part, file, model)))
    return found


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
    if not model.architecture.adjacent_rope or file.container == model.file.container or change.shape[-2] == 1:
        return change
    order = order_of(partial(in_adjacent_order, name, params=model.params), change.shape[-2])
    return change.rows(order if model.file.container == "gguf" else np.argsort(order))


def _refuse_misfits(file: ModelFile, model: Base, found: Match) -> None:
    faults = found.faults
    stated = file.metadata.get("general.architecture") if file.container == "gguf" else None
    if faults:
        first = min(faults, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), name))
        why = f"its tensor {first[:200]!r} does not fit, as {faults[first]}"
    elif stated not in (None, model.architecture.name):
        why = f"it is for the architecture {quoted(stated)}, not {model.architecture.name}"
    elif not found.changes:
        why = "it changes none of the language model's weights"
    else:
        return
    raise ModelFileError(f"{file.name} is no adapter for {model.file.name}: {why}. Use the model it was trained on.")
