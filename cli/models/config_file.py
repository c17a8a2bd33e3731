"""The file of `serve --config`: a table `[models.ID]` for each model, whose keys are the flags' names."""

import difflib
import json
import os
import re
import reprlib
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ...engine.batching.generation import check_sampling
from ...engine.local_models.hub_changes import names_no_path
from ...engine.text_files import read_text_file
from ...errors import OptionError, SeamlineError
from ...options import DRAFT_WORDS, PATH_OPTIONS, Options
from ...server.settings import MOST_IDLE_SECONDS, Entry
from ..flags import SAMPLING_FLAGS, THINKING_FLAGS, projector_of, sampling_keywords, scaled_adapters, thinking_keywords

_OPTIONS = [option.name for option in fields(Options)]
_TYPES = {name: kind for name, (kind, _) in (SAMPLING_FLAGS | THINKING_FLAGS).items()}
_TYPES |= {"model": str, "idle_seconds": float, "lora_scaled": list[str], "vision": bool}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a text", list[str]: "a list of texts"}
_PATHS = ("model", "json_schema_file", "grammar_file", *PATH_OPTIONS)
_MAY_BE_NAMES = ("model", "tokenizer", "draft", "lora", "mmproj")
_JSON_KEYS = ("json_schema", "chat_template_kwargs")


@dataclass(frozen=True)
class ModelTable:
    where: str
    values: Mapping[str, Any]

    @property
    def source(self) -> str | None:
        return self.values.get("model")

    def over(self, entry: Entry) -> Entry:
        """Its values over the flags'. The thinking keys bear on each other, so any of them replaces all."""
        values = self.values
        try:
            options = replace(entry.options, **{key: values[key] for key in _OPTIONS if key in values})
            sampling = {**entry.sampling, **sampling_keywords({key: values.get(key) for key in SAMPLING_FLAGS})}
            check_sampling(sampling)
            thinking = entry.thinking
            if values.keys() & THINKING_FLAGS:
                thinking = thinking_keywords(**{key: values.get(key) for key in THINKING_FLAGS})
        except SeamlineError as error:
            message = str(error)
            for key in _TYPES:
                message = re.sub(rf"--{key.replace('_', '-')}(?![\w-])", key, message)
            raise OptionError(f"{self.where}: {message}") from None
        idle = values.get("idle_seconds", entry.idle_seconds)
        return Entry(entry.name, entry.source, options, sampling, thinking, None if idle == -1 else idle)


def read_config(path: str) -> dict[str, ModelTable]:
    try:
        document = tomllib.loads(read_text_file(path, "--config"))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}. Mend it there.") from None
    models = document.pop("models", None)
    if document or not isinstance(models, dict) or not models:
        found = f"has the key {next(iter(document))!r} at its top" if document else "has no table of a model"
        raise OptionError(f"{path} {found}. Every key belongs under a line such as [models.NAME].")
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(path)))
    return {name: _table(f"{path}, model {name}", table, folder) for name, table in models.items()}


def _table(where: str, table: Any, folder: str) -> ModelTable:
    if not isinstance(table, dict):
        raise OptionError(f"{where}: it is {reprlib.repr(table)}; it must be a table, under [models.NAME].")
    values = {}
    for key, value in table.items():
        if key not in _TYPES and key not in _OPTIONS:
            raise OptionError(f"{where}: there is no key {key!r}. {_hint(key, value, [*_OPTIONS, *_TYPES])}")
        try:
            value = _typed(key, value) if key in _TYPES else value
        except ValueError as allowed:
            raise OptionError(f"{where}: {key} is {reprlib.repr(value)}; it must be {allowed}.") from None
        values[key] = value
    try:
        _fold_flags(values)
    except OptionError as error:
        raise OptionError(f"{where}: {error}") from None
    located = {key: _located(key, value, folder) for key, value in values.items() if key in _PATHS}
    return ModelTable(where, values | located)


def _fold_flags(values: dict[str, Any]) -> None:
    """Into the options that they stand for."""
    if "lora_scaled" in values:
        values["lora"] = [*Options(lora=values.get("lora", ())).lora, *scaled_adapters(values.pop("lora_scaled"))]
    if "vision" in values:
        values["mmproj"] = projector_of(values.get("mmproj"), values.pop("vision"))


def _hint(key: str, value: Any, known: Collection[str]) -> str:
    if isinstance(value, dict):
        return 'An id with a dot needs quotes, as in [models."qwen2.5"].'
    close = difflib.get_close_matches(key.replace("-", "_"), known, 1)
    return f"Did you mean {close[0]}?" if close else "The keys are the flags of a model, with _ for -."


def _typed(key: str, value: Any) -> Any:
    """As its flag would give it. Raises ValueError with what is allowed."""
    kind = _TYPES[key]
    if key in _JSON_KEYS and isinstance(value, dict):
        try:
            return json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("JSON, which has no dates, nan or inf") from None
    if key == "reasoning" and isinstance(value, bool):
        return "on" if value else "off"
    if kind == list[str]:
        value = [value] if isinstance(value, str) else value
        is_right = isinstance(value, list) and all(isinstance(item, str) for item in value)
    else:
        is_right = type(value) is kind or (kind is float and type(value) is int)
    if not is_right or (key == "model" and not value):
        raise ValueError(_WORDS[kind])
    if key == "idle_seconds" and not (value == -1 or 0 <= value <= MOST_IDLE_SECONDS):
        raise ValueError(f"from 0 to {MOST_IDLE_SECONDS}, or -1 for never")
    return None if (key, value) == ("reasoning", "auto") else value


def _located(key: str, value: Any, folder: str) -> Any:
    """A relative path starts at the file's folder."""
    if isinstance(value, list | tuple):
        return [_located(key, item, folder) for item in value]
    if not isinstance(value, str) or not value or (key == "draft" and (value in DRAFT_WORDS or value.isdecimal())):
        return value
    if "\0" in value:
        return value.replace("\0", "\\0")  # no path has one, and the system's calls would raise
    path = os.path.join(folder, os.path.expanduser(value))
    return value if key in _MAY_BE_NAMES and names_no_path(value) and not os.path.exists(path) else path
