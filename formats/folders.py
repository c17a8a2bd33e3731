"""The files of one model, on disk or on the hub, and the text and JSON among them."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from ..errors import ModelFileError
from ..graph.lazy import lazy
from ..graph.record import record
from . import limits
from .diagnosis import damaged, over_limit, quoted, wrong_content
from .sources import MappedFile, Source

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_BELOW_THE_TOP = (TOOL_TEMPLATE, "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors")
"""The files of a local model that are not at the top of its folder. Modules of sentence-transformers are numbered."""


class Folder(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def files(self) -> Collection[str]:
        """Names relative to the folder, with forward slashes."""

    def open(self, name: str) -> Source:
        """A file of weights. Only its header may be available."""

    def open_whole(self, name: str) -> Source:
        """A small file, all of it."""


@record
class LocalFolder:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    @lazy
    def files(self) -> Collection[str]:
        try:
            entries = [*self.path.iterdir(), *(file for each in _BELOW_THE_TOP for file in self.path.glob(each))]
            return {entry.relative_to(self.path).as_posix() for entry in entries if entry.is_file()}
        except OSError as error:
            raise ModelFileError(f"{self.path} cannot be listed: {error.strerror}. Check its permissions.") from error

    def open(self, name: str) -> Source:
        return MappedFile(self.path / name)

    open_whole = open


def stays_inside(name: str) -> bool:
    """Whether a relative name from a stranger is within its folder, on any operating system."""
    return name.isprintable() and not set(name) & set("\\:") and not set(name.split("/")) & {"", ".", ".."}


def read_text(folder: Folder, name: str) -> str | None:
    """A file's text without a byte-order mark and with plain line feeds, or None if there is no such file."""
    if name not in folder.files:
        return None
    source = folder.open_whole(name)
    if source.size > limits.TEXT_FILE_BYTES:
        raise over_limit(source.name, "bytes of text", source.size, limits.TEXT_FILE_BYTES)
    content = source.read(0, source.size)
    if content.startswith(b"version https://git-lfs"):
        raise wrong_content(source.name, content, "text")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{source.name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n") if "\r" in text else text


def read_json(folder: Folder, name: str) -> dict[str, Any] | None:
    text = read_text(folder, name)
    if text is None:
        return None
    if not text.lstrip().startswith("{"):
        raise wrong_content(f"{folder.name}/{name}", text[:256].encode(), "a JSON object")
    return parse_json_object(text, f"{folder.name}/{name}")


def parse_json_object(text: str | bytes, name: str) -> dict[str, Any]:
    if len(text) > limits.JSON_VALUES:
        count = sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))
        if count > limits.JSON_VALUES:
            raise over_limit(name, "JSON values", count, limits.JSON_VALUES)
    try:
        value = json.loads(text)
    except RecursionError:
        raise damaged(name, "its JSON is nested too deeply") from None
    except ValueError as error:
        raise damaged(name, f"its JSON is not valid ({error})") from None
    if not isinstance(value, dict):
        raise damaged(name, f"it holds {quoted(value)} in place of a JSON object")
    return value
