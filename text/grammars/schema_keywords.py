"""Which keywords of JSON Schema are enforced. Where that depends on the value, llguidance is asked."""

import json
import time
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from ...errors import OptionError
from ..tool_calls.schemas import llguidance

MAX_SECONDS = 5.0

Keyword = tuple[str, Any]

OF_OBJECTS = ("properties", "patternProperties", "additionalProperties")
OF_ARRAYS = ("prefixItems", "items", "additionalItems")
OF_VALUES = (
    *("type", "required", "enum", "const", "minLength", "maxLength", "format", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)
"""They hold no schema."""
CONDITIONAL = ("then", "else", "dependentSchemas", "dependentRequired", "dependencies")
NEVER_ENFORCED = (
    *("not", "if", *CONDITIONAL, "propertyNames", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
)
CONSTRAINING = frozenset((*OF_OBJECTS, *OF_ARRAYS, *OF_VALUES, *NEVER_ENFORCED))
"""With `$ref`, `allOf`, `anyOf` and `oneOf`. Any other keyword is an annotation."""
_VACUOUS: tuple[Keyword, ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    ("unevaluatedProperties", True),
    ("unevaluatedItems", True),
)


def assemble(keywords: Iterable[Keyword]) -> dict[str, Any]:
    """One schema that holds them all, though some may come twice."""
    schema: dict[str, Any] = {}
    repeated = []
    for name, value in keywords:
        if name in schema:
            repeated.append({name: value})
        schema.setdefault(name, value)
    return schema | {"allOf": schema.get("allOf", []) + repeated} if repeated else schema


class Sieve:
    """Sorts out the keywords of one schema that cannot be enforced."""

    def __init__(self) -> None:
        self.dropped: dict[str, str] = {}
        """For each such keyword, its first place in the schema and the reason."""
        self._faults: dict[str, str] = {}
        self._deadline = time.thread_time() + MAX_SECONDS

    def drop(self, name: str, place: str, reason: str = "") -> None:
        self.dropped.setdefault(name, f"at {place[-200:]}{f' ({reason})' if reason else ''}")

    def enforced(self, keywords: list[Keyword], beside: dict[str, Any], place: str) -> list[Keyword]:
        """Those that can be enforced together, and with what they stand `beside`."""
        for name, value in keywords:
            if name in NEVER_ENFORCED and (name, value) not in _VACUOUS:
                self.drop(name, place)
        kept = [each for each in keywords if each[0] == "type"]  # an unknown type is the caller's mistake
        others = [each for each in keywords if each[0] in OF_VALUES[1:]]
        if not others or not self.fault([*beside.items(), *kept, *others]) or self.fault(kept):
            return kept + others
        for keyword in sorted(others, key=lambda each: OF_VALUES.index(each[0])):
            if reason := self.fault([*beside.items(), *kept, keyword]):
                self.drop(keyword[0], place, reason)
            else:
                kept.append(keyword)
        return kept

    def fault(self, keywords: list[Keyword]) -> str:
        """Why llguidance cannot compile them, if so. That nothing satisfies them is no fault: it can enforce that."""
        if any(name in ("const", "enum") and _is_rounded(value) for name, value in keywords):
            return "it has an integer that a 64-bit float cannot hold"
        if (text := json.dumps(assemble(keywords))) not in self._faults:
            if time.thread_time() > self._deadline:
                raise OptionError(f"The schema needs more than {MAX_SECONDS:g} s to compile. Simplify it.")
            matcher = llguidance().LLMatcher
            fault = " ".join(matcher.validate_grammar(f'{{"grammars": [{{"json_schema": {text}}}]}}').split())
            self._faults[text] = "" if fault.startswith("Unsatisfiable") else fault[:200]
        return self._faults[text]


def _is_rounded(value: object) -> bool:
    """llguidance would enforce the nearest float instead."""
    if isinstance(value, list | dict):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, int) or not 2**53 < abs(value) < 2**1023:
        return False
    return value != (float(value) if abs(value) < 2**63 else Decimal(repr(float(value))))
