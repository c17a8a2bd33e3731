"""The tensors of an adapter that llama.cpp's converter wrote."""

import re
from dataclasses import replace

from ....errors import ModelFileError, UnsupportedError
from ....formats import ModelFile
from ....formats.diagnosis import quoted
from .low_rank import LowRank, pair_in
from .peft_config import LARGEST_NUMBER, MERGE_IT

_ALPHA = "adapter.lora.alpha"
_WITHOUT_EFFECT = ("adapter.type", "adapter.lora.task_name", "adapter.lora.prompt_prefix")


def gguf_changes(file: ModelFile) -> dict[str, LowRank]:
    """By GGUF's names, without `.weight`."""
    refused = [key for key in file.metadata if key.startswith("adapter.") and key not in (_ALPHA, *_WITHOUT_EFFECT)]
    if refused := ["adapter.type"] if file.metadata.get("adapter.type") != "lora" else refused:
        raise UnsupportedError(
            f"{file.name} sets {quoted(refused[0])} to {quoted(file.metadata.get(refused[0]))}, but Seamline applies "
            "only plain LoRA. Use another adapter."
        )
    alpha, changes = file.metadata.get(_ALPHA, 0), {}
    if not isinstance(alpha, int | float) or not abs(alpha) <= LARGEST_NUMBER:
        raise ModelFileError(f"In {file.name}, {_ALPHA} is {quoted(alpha)}, but must be a number. Convert it again.")
    for name in file.tensors:
        match = re.fullmatch(r"(.+)\.weight\.lora_[ab]", name)
        if not match:
            raise UnsupportedError(
                f"{file.name} has the tensor {quoted(name)}, which is no factor of a LoRA. {MERGE_IT}"
            )
        table = match[1].endswith("token_embd")
        change = pair_in(file, f"{match[1]}.weight.lora_b", f"{match[1]}.weight.lora_a", right_flipped=table)
        change = replace(change.transposed(), looked_up=True) if table else change
        changes[match[1]] = change.times(alpha / change.rank if alpha else 1)
    return changes
