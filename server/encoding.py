"""JSON in small parts. One call of the encoder holds the interpreter, and so every request, until it returns."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class LongList:
    runs: Iterable[bytes]
    """Each is the `inside` of a list."""


@dataclass(frozen=True)
class LongText:
    runs: Iterable[str]


def json_bytes(value: Any) -> bytes:
    """ASCII, since some clients of a stream end a line at U+2028."""
    return _ENCODER.encode(value).encode()


def inside(value: list[Any] | str) -> bytes:
    """Its JSON without the brackets or quotes."""
    return json_bytes(value)[1:-1]


def json_blocks(value: Any) -> Iterator[bytes]:
    """The JSON of a value that may hold long lists and texts, whose runs are read only as they are needed."""
    block = bytearray()
    for part in _parts(value):
        block += part
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def _parts(value: Any) -> Iterator[bytes]:
    match value:
        case LongText(runs):
            yield from _enclosed(b'"', [map(inside, runs)], b'"')
        case LongList(runs):
            yield from _enclosed(b"[", ([run] for run in runs if run), b"]")
        case list():
            yield from _enclosed(b"[", map(_parts, value), b"]")
        case dict():
            members = (_enclosed(json_bytes(key) + b":", [_parts(item)], b"") for key, item in value.items())
            yield from _enclosed(b"{", members, b"}")
        case _:
            yield json_bytes(value)


def _enclosed(opener: bytes, members: Iterable[Iterable[bytes]], closer: bytes) -> Iterator[bytes]:
    yield opener
    for index, member in enumerate(members):
        yield b"," if index else b""
        yield from member
    yield closer
