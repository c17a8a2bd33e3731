"""Keywords whose values JSON Schema does not allow, as tools that were described by hand or by Go often have."""

from typing import Any

from ...errors import OptionError
from .references import References

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def remove_mistakes(part: dict[str, Any], references: References) -> list[str]:
    """From this part's own keywords, in place. The result names those that had one."""
    wrong = [keyword for keyword in part if not _is_valid(part, keyword, references)]
    for keyword in wrong:
        if keyword in ("properties", "patternProperties") and isinstance(table := part[keyword], dict):
            part[keyword] = {name: each for name, each in table.items() if _is_schema(each)}
        else:
            del part[keyword]
    return wrong


def _is_valid(part: dict[str, Any], keyword: str, references: References) -> bool:
    value = part[keyword]
    listed = value if isinstance(value, list) else [value]
    match keyword:
        case "type":
            return all(each in _TYPES for each in listed)
        case "properties" | "patternProperties":
            return isinstance(value, dict) and all(map(_is_schema, value.values()))
        case "allOf" | "anyOf" | "oneOf" | "prefixItems":
            return isinstance(value, list) and all(map(_is_schema, value))
        case "items":
            return all(map(_is_schema, listed))
        case "additionalProperties" | "additionalItems":
            return _is_schema(value)
        case "$ref":
            try:
                references.target(part)
            except OptionError:
                return False
    return True


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)
