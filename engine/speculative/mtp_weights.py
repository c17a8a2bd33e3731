"""Finds a model's block for multi-token prediction: in its own file, or in one beside it."""

import re
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import PurePath

from ...errors import OptionError
from ...formats import ModelFile, open_model
from ..weights.checkpoint_mapping import Translated

_FILE_NAME = re.compile(r"(^|[-._/\\:])mtp[-._][^/\\]*gguf$", re.IGNORECASE)
_PROJECTION = re.compile(r"(^|\.)(nextn\.eh_proj|mtp\.fc|layers\.[0-9]+\.eh_proj)\.weight$")
_REMEDY = "Use a version of the model that has one, put its mtp-*.gguf beside it, or use --draft lookup."


def has_mtp_block(file: ModelFile) -> bool:
    return any(map(_PROJECTION.search, file.tensors))


def is_only_mtp_block(file: ModelFile) -> bool:
    return file.container == "gguf" and has_mtp_block(file) and not any(n.startswith("blk.0.") for n in file.tensors)


def mtp_file_beside(model: ModelFile) -> str:
    """Of those that suit the model, the one whose name is most like its own."""
    names = [name for name in model.neighbours() if _FILE_NAME.search(name)]
    own = PurePath(model.name).name
    for name in sorted(names, key=lambda name: -SequenceMatcher(None, PurePath(name).name, own).ratio()):
        if suits(open_model(name, download=False), model):
            return name
    raise OptionError(f"draft is mtp, but {model.name} has no block for multi-token prediction. {_REMEDY}")


def suits(block: ModelFile, model: ModelFile) -> bool:
    return is_only_mtp_block(block) and (model.container != "gguf" or _family(block) == _family(model))


def with_mtp_block(model: Translated, block: Translated, name: str) -> Translated:
    """Its file also holds copies of the embedding and the head, which are left there."""
    if block.mtp_blocks.start != model.mtp_blocks.start:
        raise OptionError(f"{name} follows {block.mtp_blocks.start} layers, so it is another model's. {_REMEDY}")
    own = {key: weight for key, weight in model.weights.items() if not model.in_mtp_block(key)}
    weights = own | {key: weight for key, weight in block.weights.items() if block.in_mtp_block(key)}
    spare = max(model.spare_layers, block.spare_layers)
    return replace(model, weights=weights, spare_layers=spare, mtp_blocks=block.mtp_blocks)


def _family(file: ModelFile) -> tuple[object, object]:
    architecture = file.metadata.get("general.architecture")
    return architecture, file.metadata.get(f"{architecture}.embedding_length")
