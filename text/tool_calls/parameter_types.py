"""The types that a tool's schema gives to values, for forms that write every value as text."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...errors import OptionError
from ...formats import record
from ..grammars.references import References

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_OF_PYTHON = dict(zip((str, int, float, bool, type(None), list, dict), TYPES, strict=True))
_IMPLIED = {"properties": "object", "items": "array"}


def type_of(value: object) -> str:
    return _OF_PYTHON[type(value)]


@record
class Parameter:
    """The schemas that may apply to one value. They come from a caller, and may be invalid."""

    schemas: tuple[Mapping[str, Any], ...]
    references: References

    @classmethod
    def of_tool(cls, function: Mapping[str, Any]) -> "Parameter":
        try:
            references = References(function["parameters"])
        except OptionError:
            references = References({})
        return cls((), references)._of([function["parameters"]])

    @property
    def types(self) -> set[str]:
        """Empty if the schemas do not say."""
        named: list[object] = []
        for schema in self.schemas:
            values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
            implied = [*map(type_of, values), *(name for keyword, name in _IMPLIED.items() if keyword in schema)]
            named += _listed(schema.get("type")) or ([schema["type"]] if "type" in schema else implied)
            named += ["null"] if schema.get("nullable") is True else []
        return {name for name in TYPES if name in named}

    @property
    def keys(self) -> list[str]:
        return [key for schema in self.schemas for key in _properties(schema)]

    def member(self, key: str) -> "Parameter":
        return self._of([_properties(each).get(key, each.get("additionalProperties")) for each in self.schemas])

    def item(self, index: int) -> "Parameter":
        return self._of([(_listed(each.get("prefixItems"))[index:] or [each.get("items")])[0] for each in self.schemas])

    def _of(self, parts: list[Any]) -> "Parameter":
        found: dict[int, Mapping[str, Any]] = {}
        for part in parts:  # the list grows
            if isinstance(part, dict) and id(part) not in found:
                found[id(part)] = part
                parts += [each for keyword in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(keyword))]
                with suppress(OptionError):
                    parts += [self.references.target(part)] if "$ref" in part else []
        return Parameter(tuple(found.values()), self.references)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}
