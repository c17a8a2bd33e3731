"""The JSON files that lie beside safetensors weights."""

import warnings
from collections.abc import Mapping
from typing import Any

from ....errors import ModelFileError, SeamlineWarning
from ....formats.folders import TOOL_TEMPLATE, parse_json_object
from ....formats.model_file import ModelFile


def read_json(file: ModelFile, name: str) -> dict[str, Any]:
    """The object in the file called `name`; empty if there is no such file."""
    text = file.read_text(name)
    return {} if text is None else parse_json_object(text, f"{name} of {file.name}")


def chat_templates(file: ModelFile, config: Mapping[str, Any]) -> dict[str, str]:
    """Templates by variant name. Trouble with them must not keep the model from completing text."""
    templates: dict[str, str] = {}
    try:
        source = file.read_text("chat_template.jinja")
        if not source or not source.strip():
            source = read_json(file, "chat_template.json").get("chat_template") or config.get("chat_template")
        templates |= {"default": source} if source and isinstance(source, str) else _named_templates(source or [])
        if (tool_use := file.read_text(TOOL_TEMPLATE)) and tool_use.strip():
            templates["tool_use"] = tool_use
    except ModelFileError as error:
        lacking = "chat template for tools" if templates else "chat template"
        warnings.warn(f"{error} Until then, the model has no {lacking}.", SeamlineWarning, stacklevel=2)
    return templates


def _named_templates(entries: Any) -> dict[str, str]:
    if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
        entries = {str(entry.get("name")): entry.get("template") for entry in entries}
    if not isinstance(entries, dict) or not all(isinstance(source, str) for source in entries.values()):
        raise ModelFileError("The stored chat_template is neither text nor a list of named templates. Correct it.")
    return entries
