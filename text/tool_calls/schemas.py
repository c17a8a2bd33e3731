"""JSON schemas and other JSON from a caller, copied and held to their limits."""

import json
import reprlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ...errors import OptionError, UnsupportedError, how_to_install

MAX_CHARACTERS = 200_000
MAX_DEPTH = 64


def llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise UnsupportedError(
            f"Schemas, grammars and forced tool calls need llguidance. {how_to_install('server')}."
        ) from None
    return llguidance


def plain_json(value: object, name: str) -> Any:
    """A copy made of JSON's own types, so that a caller's later changes cannot reach it."""
    values = 0

    def copy(part: object, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH:
            raise OptionError(f"{name} is nested more than {MAX_DEPTH} deep. Flatten it.")
        if values > MAX_CHARACTERS:
            raise _too_long(name)
        if isinstance(part, Mapping):
            return {key: copy(item, depth + 1) for key, item in part.items()}
        return [copy(item, depth + 1) for item in part] if isinstance(part, list | tuple) else part

    copied = copy(value, 0)
    try:
        text = json.dumps(copied, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} is not JSON: {error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise _too_long(name)
    return copied


def _too_long(name: str) -> OptionError:
    return OptionError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten it.")


def checked_schema(schema: object, name: str) -> dict[str, Any]:
    if not isinstance(schema, Mapping):
        raise OptionError(f'{name} is {reprlib.repr(schema)}; it must be a JSON schema, such as {{"type": "object"}}.')
    return dict(plain_json(schema, name))
