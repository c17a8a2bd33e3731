"""Shows Kimi's `tiktoken.model` as the `tokenizer.json` that would say the same."""

import base64
from typing import Any

from ....errors import ModelFileError, UnsupportedError
from ....formats.model_file import ModelFile
from ....formats.safetensors_model import TIKTOKEN_FILE
from .. import words
from ..pre_tokenizers import BY_NAME
from ..vocabulary import spelled_in_bytes
from .side_files import read_json

_PRE_TOKENIZERS = {"tokenization_kimi": "kimi-k2", "tokenization_moonshot": "kimi-k2"}
"""The file has no split pattern. That is in the model's own code, which is known by its name and never run."""
_LONGEST_TOKEN = 1024
"""In bytes. Finding a token's merges takes time by the square of its length."""


def tiktoken_description(file: ModelFile) -> dict[str, Any]:
    """Empty if there is no such file."""
    if (text := file.read_text(TIKTOKEN_FILE)) is None:
        return {}
    code = str(read_json(file, "tokenizer_config.json").get("auto_map"))
    name = next((name for module, name in _PRE_TOKENIZERS.items() if f"{module}." in code), None)
    if name is None:
        raise UnsupportedError(
            f"{file.name} has a {TIKTOKEN_FILE} that is not Kimi's, so its split pattern is unknown. "
            "Pass a tokenizer.json or a GGUF of the model with --tokenizer."
        )
    ranks = _ranks(text, file.name)
    # Any two tokens that spell a third are joined, in the order of the third's rank.
    cuts = (
        (token[:cut], token[cut:]) for token in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(token))
    )
    merges = [f"{left} {right}" for left, right in cuts if left in ranks and right in ranks]
    return {
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words.pattern_steps(BY_NAME[name].patterns, True)},
    }


def _ranks(text: str, model_name: str) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line:
                encoded, rank = line.split()
                token = base64.b64decode(encoded, validate=True)
                if len(token) > _LONGEST_TOKEN:
                    raise ValueError
                ranks[spelled_in_bytes(token)] = int(rank)
        except ValueError:
            raise ModelFileError(
                f"{TIKTOKEN_FILE} of {model_name} is damaged: line {number} is not a token in base64 and its rank. "
                "Download it again, or pass another tokenizer with --tokenizer."
            ) from None
    return ranks
