"""The JSON files that lie beside safetensors weights."""

from typing import Any

from ...formats.folders import parse_json_object
from ...formats.model_file import ModelFile


def read_json(file: ModelFile, name: str) -> dict[str, Any]:
    """The object in the file called `name`; empty if there is no such file."""
    text = file.read_text(name)
    return {} if text is None else parse_json_object(text, f"{name} of {file.name}")
