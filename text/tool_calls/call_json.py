"""Calls from their JSON. Arguments keep the model's own spelling, so that no number is rounded on the way."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from .call_forms import JsonCall

Call = tuple[str, str]
"""A name and its arguments."""

_PUNCTUATION = re.compile(r"[\s,:]*")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def read_call(text: str, body: JsonCall) -> Call | None:
    """From an object with the name and the arguments, in any order. None if it is malformed."""
    try:
        return _call(text, body)
    except (ValueError, RecursionError):
        return None


def _call(text: str, body: JsonCall) -> Call:
    call = _DECODER.decode(text)
    if not isinstance(call, dict) or not isinstance(call.get(body.name_key), str):
        raise ValueError("no name")
    items = list(_items(text))
    spelled: dict[Any, str] = dict(zip(map(json.loads, items[::2]), items[1::2], strict=True))
    key = next((key for key in (body.arguments_key, "arguments", "parameters") if key in call), None)
    if key is None and call.keys() - {body.name_key, "type", "id"}:
        raise ValueError("arguments under another key")
    arguments = "{}" if key is None else spelled[key]
    if arguments.startswith('"'):  # encoded twice
        arguments = json.loads(arguments)
        arguments.encode()
    if not isinstance(_DECODER.decode(arguments), dict):
        raise ValueError("arguments are no object")
    return call[body.name_key], arguments


def _items(text: str) -> Iterator[str]:
    """The keys and values of a valid object, as they are spelled."""
    position = 1
    while (gap := _PUNCTUATION.match(text, position)) and gap.end() < len(text) - 1:
        _, position = _DECODER.raw_decode(text, gap.end())
        yield text[gap.end() : position]
