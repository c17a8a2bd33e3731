"""Tells adapters from models."""

import os

from ....errors import ModelFileError, UnsupportedError
from ....formats import ModelFile, open_model
from ....formats.safetensors_model import ADAPTER_CONFIG
from .peft_config import read_config


def is_adapter(file: ModelFile) -> bool:
    if file.container == "gguf":
        return "adapter.type" in file.metadata or file.metadata.get("general.type") == "adapter"
    return isinstance(file.metadata.get(ADAPTER_CONFIG), dict)


def open_adapter(path: str | os.PathLike[str], *, download: bool) -> ModelFile:
    """Under any name that opens a model."""
    file = open_model(path, download=download, before_download=_require_adapter)
    _require_adapter(file)
    return file


def base_of(file: ModelFile) -> str | None:
    """The name of the model that an adapter is for. None if `file` is no adapter."""
    if not is_adapter(file):
        return None
    base = None if file.container == "gguf" else read_config(file).base
    if not base:
        raise UnsupportedError(
            f"{file.name} is no model but an adapter, and does not say which file it is for. "
            "Name its model, and give the adapter with --lora."
        )
    return base


def _require_adapter(file: ModelFile) -> None:
    if not is_adapter(file):
        raise ModelFileError(
            f"{file.name} is no adapter. Name a PEFT folder with {ADAPTER_CONFIG}, "
            "or a GGUF file from llama.cpp's convert_lora_to_gguf.py."
        )
