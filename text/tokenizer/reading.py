"""The tokenizer of a model file, whatever its container."""

from ...formats.model_file import ModelFile
from .from_gguf import tokenizer_from_gguf
from .tokenizer import Tokenizer


def read_tokenizer(file: ModelFile) -> Tokenizer:
    if file.container == "gguf":
        return tokenizer_from_gguf(file)
    from .folders.from_json import tokenizer_from_json  # a GGUF's first token should not wait for it

    return tokenizer_from_json(file)
