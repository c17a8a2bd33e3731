"""Rewrites a JSON schema into the one that is enforced: its objects closed, and without what cannot be enforced.

An object can be closed only when all its properties are known. So the schemas that apply to one value, through `$ref`,
`allOf` and a branch of each `anyOf`, are first merged into one.
"""

import copy
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import OptionError
from ...formats import record
from .mistakes import remove_mistakes
from .references import References
from .schema_keywords import CONDITIONAL, CONSTRAINING, OF_ARRAYS, OF_OBJECTS, Keyword, Sieve, assemble

MAX_PARTS = 100_000
_LARGEST_MULTIPLE = 10**18
_LONGEST_TIMES = {"time": 24, "date-time": 35, "duration": 64}  # a time may have nanoseconds and an offset

Schema = dict[str, Any]


@record
class _Term:
    """One thing that a value must satisfy: a schema's own keywords, or one schema of a list."""

    value: Schema | list[object]


Terms = dict[int, _Term]
"""By the identity of their values."""


def closed_schema(schema: Schema, forgiving: bool) -> tuple[Schema, dict[str, str]]:
    """Also the keywords that were dropped, each with its place and the reason. If `forgiving`, invalid ones are too."""
    rewriter = _Rewriter(copy.deepcopy(schema) if forgiving else schema, forgiving)
    try:
        return rewriter.whole(), rewriter.sieve.dropped
    except RecursionError:
        raise _too_complex() from None


class _Rewriter:
    def __init__(self, root: Schema, forgiving: bool) -> None:
        self.sieve, self._forgiving = Sieve(), forgiving
        self._root, self._references = root, References(root)
        self._names: dict[tuple[int, ...], str] = {}
        self._pending: list[tuple[str, Terms, str]] = []
        self._parts = 0

    def whole(self) -> Schema:
        root = self._rewrite([self._root], "#")
        definitions = {name: self._merge(terms, place) for name, terms, place in self._pending}  # the list grows
        return ({"allOf": [False]} if root is False else root) | ({"$defs": definitions} if definitions else {})

    def _rewrite(self, schemas: Sequence[object], place: str) -> Any:
        """A schema for the values that satisfy all of these."""
        terms, pending, seen = Terms(), list(reversed(schemas)), set[int]()
        is_shared = has_leaf = False
        while pending:
            self._parts += 1
            if self._parts > MAX_PARTS:
                raise _too_complex()
            part = pending.pop()
            if self._forgiving and isinstance(part, dict):
                for keyword in remove_mistakes(part, self._references):
                    self.sieve.drop(keyword, place)
            has_leaf |= not (isinstance(part, dict) and part.keys() & {"$ref", "allOf"})
            if part is False:
                return False
            if isinstance(part, _Term):
                terms[id(part.value)] = part
            elif isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                pending += reversed(list(self._unfold(part, place)))
                is_shared |= "$ref" in part
            elif not isinstance(part, dict | bool):
                raise OptionError(f"The schema has {reprlib.repr(part)} at {place[-200:]}, where a schema must be.")
        if not is_shared:
            return self._merge(terms, place)
        if not terms and not has_leaf:
            raise OptionError(f"The schema cannot be used: its $ref at {place[-200:]} leads only to itself.")
        if (key := tuple(terms)) not in self._names:
            self._names[key] = str(len(self._names))
            self._pending.append((self._names[key], terms, place))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _unfold(self, part: Schema, place: str) -> Iterator[object]:
        """Its terms, and the schemas that apply with it, in the order that their properties will have."""
        for keyword in part:
            if keyword in CONSTRAINING and (keyword == "properties" or "properties" not in part):
                yield _Term(part)
            elif keyword in ("anyOf", "oneOf"):
                yield _Term(_field(part, keyword, list))
            elif keyword == "allOf":
                yield from _field(part, keyword, list) or [True]
            elif keyword == "$ref":
                if (target := self._references.target(part)) is None:
                    self.sieve.drop(keyword, place, "it points outside the schema")
                yield True if target is None else target

    def _merge(self, terms: Terms, place: str) -> Any:
        ordered, parts = list(terms.values()), list[Schema]()
        for index, term in enumerate(ordered):
            if isinstance(term.value, list):
                before, after = ordered[:index], ordered[index + 1 :]
                return {"anyOf": [self._rewrite([*before, branch, *after], place) for branch in term.value]}
            parts.append(term.value)
        keywords = [keyword for part in parts for keyword in part.items()]
        names = {name for name, _ in keywords}
        members = self._members(parts, place) if names.intersection(OF_OBJECTS) else {}
        items = self._items(parts, place) if names.intersection(OF_ARRAYS) else {}
        if "properties" in names and not names & {"type", "enum", "const"}:
            keywords.append(("type", "object"))
        outline: Schema = {name: _outline(members[name]) for name in OF_OBJECTS[:2] if name in members}
        outline["additionalProperties"] = members.get("additionalProperties") is not False
        kept = self.sieve.enforced(keywords, outline if names & {"minProperties", "maxProperties"} else {}, place)
        return assemble([*members.items(), *items.items(), *kept, *_bounds_of_multiples(kept), *_bounds_of_times(kept)])

    def _members(self, parts: list[Schema], place: str) -> Schema:
        listed = [_field(part, "properties", dict) for part in parts]
        patterns, is_whole = self._patterns(parts, place)
        # Without one of its patterns, `additionalProperties` would apply to names that it was not meant for.
        others = [part.get("additionalProperties", True) if is_whole else True for part in parts]
        unlisted = [True if its_patterns else other for its_patterns, other in zip(patterns, others, strict=True)]

        def merged(tables: list[Schema], keyword: str) -> Schema:
            return {
                name: self._rewrite(
                    [table.get(name, other) for table, other in zip(tables, unlisted, strict=True)],
                    f"{place}/{keyword}/{name}",
                )
                for name in dict.fromkeys(name for table in tables for name in table)
            }

        members: Schema = {"properties": merged(listed, "properties")}
        if any(patterns):
            members["patternProperties"] = merged(patterns, "patternProperties")
        implied: Schema = {name: {} for part in parts for name in _names_in(part) if name not in members["properties"]}
        if is_whole and _is_closed(parts, len(members["properties"]) + len(implied)):
            return members | {"properties": members["properties"] | implied, "additionalProperties": False}
        rest = f"{place}/additionalProperties"
        # Which of another part's names a pattern matches is for llguidance to say.
        apart = [
            {"properties": _outline(names), "patternProperties": _outline(its_patterns)}
            | {"additionalProperties": self._rewrite([other], rest)}
            for names, its_patterns, other in zip(listed, patterns, others, strict=True)
            if its_patterns and other is not True and len(parts) > 1
        ]
        return members | {"additionalProperties": self._rewrite(others, rest)} | ({"allOf": apart} if apart else {})

    def _patterns(self, parts: list[Schema], place: str) -> tuple[list[Schema], bool]:
        """Each part's `patternProperties`, and whether they can be enforced. If not, there are none."""
        patterns = [_field(part, "patternProperties", dict) for part in parts]
        together = {pattern: True for table in patterns for pattern in table}
        if together and (reason := self.sieve.fault([("patternProperties", together)])):
            self.sieve.drop("patternProperties", place, reason)
            return [{} for _ in parts], False
        return patterns, True

    def _items(self, parts: list[Schema], place: str) -> Schema:
        tuples = [
            (part["items"], part.get("additionalItems", True))  # as before draft 2020
            if isinstance(part.get("items"), list)
            else (_field(part, "prefixItems", list), part.get("items", True))
            for part in parts
        ]
        prefix = [
            self._rewrite([first[index] if index < len(first) else rest for first, rest in tuples], f"{place}/{index}")
            for index in range(max(len(first) for first, _ in tuples))
        ]
        items = self._rewrite([rest for _, rest in tuples], f"{place}/items")
        return ({"prefixItems": prefix} if prefix else {}) | {"items": items}


def _is_closed(parts: list[Schema], known_names: int) -> bool:
    """Whether properties are listed, and nothing says that there are more."""
    for part in parts:
        fewest = part.get("minProperties")
        if (
            part.keys() & {"additionalProperties", "enum", "const"}
            or part.get("unevaluatedProperties", False) is not False
        ):
            return False
        if isinstance(fewest, int) and fewest > known_names:
            return False
    return any("properties" in part for part in parts)


def _names_in(part: object, is_conditional: bool = False) -> Iterator[str]:
    """The properties that a valid object may need, though they are not listed."""
    if isinstance(part, list):
        yield from (name for item in part for name in ([item] if isinstance(item, str) else _names_in(item, True)))
    elif isinstance(part, dict):
        for keyword, value in part.items():
            if keyword in ("required", "then", "else") or (is_conditional and keyword in ("allOf", "anyOf", "oneOf")):
                yield from _names_in(value, True)
            elif keyword in CONDITIONAL and isinstance(value, dict):
                yield from _names_in([each for each in value.values() if not isinstance(each, str)], True)
            elif keyword == "properties" and is_conditional and isinstance(value, dict):
                yield from value


def _bounds_of_multiples(keywords: list[Keyword]) -> list[Keyword]:
    """Any other number can be ended where its digits reach their limit. A multiple must be steered there."""
    given = dict(keywords)
    bounds = [given[name] for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum") if name in given]
    if "multipleOf" not in given or any(
        isinstance(each, int | float) and abs(each) >= _LARGEST_MULTIPLE for each in bounds
    ):
        return []
    return [each for each in (("minimum", -_LARGEST_MULTIPLE), ("maximum", _LARGEST_MULTIPLE)) if each[0] not in given]


def _bounds_of_times(keywords: list[Keyword]) -> list[Keyword]:
    """These formats hold digits without end."""
    if {name for name, _ in keywords} & {"minLength", "maxLength", "pattern", "enum", "const"}:
        return []
    return [("maxLength", most) for name, most in _LONGEST_TIMES.items() if ("format", name) in keywords]


def _outline(table: Schema) -> Schema:
    """The names, without their schemas."""
    return dict.fromkeys(table, True)


def _field(part: Schema, keyword: str, kind: type) -> Any:
    if not isinstance(value := part.get(keyword, kind()), kind):
        wording = "a list" if kind is list else "an object"
        raise OptionError(f"The schema's `{keyword}` is {reprlib.repr(value)}; it must be {wording}.")
    return value


def _too_complex() -> OptionError:
    return OptionError(
        f"The schema has more than {MAX_PARTS:,} parts, or is too deep, once each choice of an anyOf is combined with "
        "what stands beside it. Simplify it."
    )
