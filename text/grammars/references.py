"""What a schema's `$ref`s point to."""

import reprlib
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from ...errors import OptionError

_BASE = "https://schema.invalid/"  # only a name: nothing is ever fetched
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class References:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._named: dict[str, Any] = {_BASE: schema}
        self._bases: dict[int, str] = {}
        self._index(schema, _BASE)

    def _index(self, part: object, base: str) -> None:
        if isinstance(part, list):
            for item in part:
                self._index(item, base)
        elif isinstance(part, dict):
            if isinstance(name := part.get("$id", part.get("id")), str):
                address, anchor = _joined(base, name)
                if "$id" in part or anchor or base == _BASE:
                    base = address
                self._named.setdefault(f"{address}#{anchor}" if anchor else address, part)
            if isinstance(anchor := part.get("$anchor", ""), str) and anchor:
                self._named[f"{base}#{anchor}"] = part
            self._bases[id(part)] = base
            for keyword, value in part.items():
                if keyword not in _DATA_KEYWORDS:
                    is_naming = keyword in _NAMING_KEYWORDS and isinstance(value, dict)
                    self._index(list(value.values()) if is_naming else value, base)

    def target(self, part: dict[str, Any]) -> Any:
        """Of the `$ref` in this part of the schema. None if it lies in another document."""
        reference = part["$ref"]
        missing = OptionError(f"The schema's $ref {reprlib.repr(reference)} points to nothing. Correct it.")
        if not isinstance(reference, str):
            raise missing
        address, fragment = _joined(self._bases.get(id(part), _BASE), reference)
        if address not in self._named:
            return None
        anchor, *steps = unquote(fragment).split("/")
        found = self._named.get(f"{address}#{anchor}" if anchor else address)
        for step in steps:
            children = {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else found
            found = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        if found is None:
            raise missing
        return found


def _joined(base: str, reference: str) -> tuple[str, str]:
    try:
        address, fragment = urldefrag(reference)
        return urljoin(base, address), fragment
    except ValueError as error:
        raise OptionError(f"The schema holds {reprlib.repr(reference)}, which is no URI ({error}).") from None
