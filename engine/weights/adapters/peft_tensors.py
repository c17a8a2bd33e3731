"""The tensors of a PEFT folder, as changes of the weights that transformers names."""

import re
from dataclasses import replace

import numpy as np

from ....errors import ModelFileError, UnsupportedError
from ....formats import ModelFile
from ....formats.diagnosis import quoted
from ....models.common.checkpoint import Values
from .low_rank import Factors, LowRank, pair_in
from .peft_config import MERGE_IT, PeftConfig, read_config

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.{1,200})\.lora_(?:[AB]\.weight|(?P<table>embedding_)[AB])")
_WRAPPED, _COPY = ".base_layer", ".base_layer.weight"


def peft_changes(file: ModelFile, experts: int) -> tuple[dict[str, LowRank], dict[str, str]]:
    """The change of each module or bare parameter, and by a change's origin any tensor that copies its weight."""
    config, changes, copies = read_config(file), dict[str, LowRank](), dict[str, str]()
    for name in file.tensors:
        match = _FACTOR.fullmatch(name)
        if name.endswith(_COPY):  # PEFT saves the embeddings that it adapts, in case they were resized
            copies[name.removeprefix(_PREFIX).removesuffix(_COPY)] = name
        elif match:
            module = match["module"].removeprefix(_PREFIX)
            a, b = (f"{match['module']}.lora_" + (f"embedding_{x}" if match["table"] else f"{x}.weight") for x in "AB")
            parameter = _parameter(config, module)
            change = _checked(file, config, parameter or module, pair_in(file, b, a), experts if parameter else 0)
            change = replace(change.transposed(), looked_up=True) if match["table"] else change
            changes[(parameter or module).removesuffix(".weight")] = change
        else:
            raise UnsupportedError(
                f"{file.name} has the tensor {quoted(name)}, which is no factor of a LoRA. Seamline does not apply "
                f"`modules_to_save` or trained biases. {MERGE_IT}"
            )
    if stray := [name for module, name in copies.items() if module not in changes]:
        raise UnsupportedError(f"{file.name} replaces a weight with {quoted(stray[0])}. {MERGE_IT}")
    return changes, {changes[module].origin: name for module, name in copies.items()}


def _parameter(config: PeftConfig, wrapper: str) -> str | None:
    """PEFT wraps a module once for each parameter, and saves only how deep each wrapper lies. The last is outermost."""
    module, depth = wrapper.replace(_WRAPPED, ""), wrapper.count(_WRAPPED)
    names = {target: f"{module}.{target.rpartition('.')[2]}" for target in config.parameters}
    own = {name for target, name in names.items() if f".{name}".endswith(f".{target}")}
    # A bare name, such as `down_proj`, matches after any module, but only experts have such parameters.
    own = {name for name in own if module.endswith("experts") or name.endswith(".weight")}
    last_first = sorted(own, key=lambda name: ("down" in name.rpartition(".")[2], name), reverse=True)
    return last_first[depth] if depth < len(last_first) else None


def _checked(file: ModelFile, config: PeftConfig, name: str, change: LowRank, experts: int) -> LowRank:
    """With its factor. A stack's factors hold all its experts: A one after another, and B in turn."""
    rank, count = config.rank(name), 0 if name.endswith(".weight") else experts
    if len(change.shape) != 2 or change.rank != rank * (count or 1) or rank % 1:
        raise ModelFileError(
            f"In {file.name}, {quoted(change.origin)} is {file.tensors[change.origin].type}, which is no matrix of the "
            f"rank {rank:g} that its config gives{f' for {count} experts' if count else ''}. "
            "Use the config and the model that it was trained with."
        )

    def by_expert(left: Values, right: Values) -> Factors:
        return np.moveaxis(left.reshape(len(left), -1, count), -1, 0), right.reshape(count, int(rank), -1)

    if count:
        change = replace(change.changed((count, *change.shape), by_expert), rank=int(rank))
    return change.times(config.factor(name))
