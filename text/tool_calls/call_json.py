"""Calls from their JSON. Arguments keep the model's own spelling, so that no number is rounded on the way."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

Call = tuple[str, str]
"""A name and its arguments."""

_PUNCTUATION = re.compile(r"[\s,:]*")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)


def read_calls(text: str) -> list[Call]:
    """One call as an object, or a list of them. Empty if any is malformed."""
    try:
        is_list = isinstance(_DECODER.decode(text), list)
        return [_call(item) for item in (_items(text) if is_list else [text])]
    except (ValueError, RecursionError):
        return []


def read_named_call(name: str, arguments: str) -> list[Call]:
    return read_calls(f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}')


def _call(text: str) -> Call:
    call = _DECODER.decode(text)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("no name")
    items = list(_items(text))
    spelled: dict[Any, str] = dict(zip(map(json.loads, items[::2]), items[1::2], strict=True))
    key = next((key for key in ("arguments", "parameters") if key in call), None)
    if key is None and call.keys() - {"name", "type", "id"}:
        raise ValueError("arguments under another key")
    arguments = "{}" if key is None else spelled[key]
    if arguments.startswith('"'):  # encoded twice
        arguments = json.loads(arguments)
        arguments.encode()
    if not isinstance(_DECODER.decode(arguments), dict):
        raise ValueError("arguments are no object")
    return call["name"], arguments


def _items(text: str) -> Iterator[str]:
    """The items of a valid list, or the keys and values of a valid object, as they are spelled."""
    position = 1
    while (gap := _PUNCTUATION.match(text, position)) and gap.end() < len(text) - 1:
        _, position = _DECODER.raw_decode(text, gap.end())
        yield text[gap.end() : position]
