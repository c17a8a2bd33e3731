"""Saved conversations: JSON with messages in OpenAI's shape. Every later release must read version 1."""

import json
import os
import reprlib
from collections.abc import Sequence
from typing import Any

from ...errors import OptionError, UnsupportedError
from ...formats.atomic import replace_when_done
from ...text.chat.messages import Message, plain_messages
from ..text_files import MAX_BYTES, read_text_file

FORMAT, VERSION = "seamline-conversation", 1
_ROLES = ("system", "developer", "user", "assistant", "tool")


def save_conversation(path: str, messages: Sequence[Message], may_replace: bool = True) -> bool:
    """Whether it replaced an earlier one. It replaces nothing else: `/save model.gguf` is an easy slip."""
    with replace_when_done(path) as partial:
        target = os.path.expanduser(path)
        replaces = os.path.exists(target) and os.path.getsize(target) > 0
        if replaces and not _is_ours(path):
            raise OptionError(f"{path} exists, and is not a conversation that this release saves. Give another name.")
        if replaces and not may_replace:
            raise OptionError(f"{path} holds another conversation. Give another name, or /save again to replace it.")
        saved = {"format": FORMAT, "version": VERSION, "messages": messages}
        # Half of a surrogate pair becomes the escape that JSON has for it.
        partial.write_text(json.dumps(saved, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")
        if partial.stat().st_size > MAX_BYTES:
            raise OptionError(
                f"The conversation takes more than {MAX_BYTES >> 20} MiB with its images, so /load could not read it. "
                "Start one with fewer or smaller images."
            )
    return replaces


def load_conversation(path: str) -> list[Message]:
    """A bare list of messages will do too, and so will a request to OpenAI's API."""
    match _json_in(path):
        case {"format": name, "version": version} if name == FORMAT and version != VERSION:
            raise OptionError(
                f"{path} is a conversation of version {reprlib.repr(version)}, and this release reads {VERSION}. "
                "Upgrade Seamline."
            )
        case {"messages": list(messages)} | list(messages):
            try:
                _check(messages)
            except (OptionError, UnsupportedError) as error:
                raise OptionError(f"In {path}: {error}") from None
            return messages
    raise OptionError(f"{path} holds no list of messages. Name a file that /save wrote.")


def _check(messages: list[Any]) -> None:
    if messages:
        plain_messages(messages, [])
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:  # a template might pass over it
            role = reprlib.repr(message["role"])
            raise OptionError(f"The role of messages[{index}] is {role}; it must be one of {', '.join(_ROLES)}.")


def _json_in(path: str) -> object:
    text = read_text_file(path, "/load")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not JSON ({error}). Name a file that /save wrote, or use /read.") from None


def _is_ours(path: str) -> bool:
    try:
        saved = _json_in(path)
    except OptionError:
        return False
    return isinstance(saved, dict) and (saved.get("format"), saved.get("version")) == (FORMAT, VERSION)
