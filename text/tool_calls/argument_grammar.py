"""The grammar of one tool's arguments, in each way that they are written."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import OptionError
from ..grammars.json_rule import closed_rule, enforced_schema, skip_keyword
from .call_forms import LiteralArguments, TaggedArguments
from .lark_rules import TEXT, Rules, either, optional, plain_start, quoted
from .parameter_types import TYPES, type_of
from .patterns import leading_space, trigger

Schema = dict[str, Any]

_ANY: Schema = {}
_PYTHONS = {"boolean": '"True" | "False"', "null": '"None"'}
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_DATE}|[0-9]{{2}}(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL, _BYTE = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~!$&'()*+,;=:@/?#-]|%[0-9a-fA-F]{2})*",
}
_ESCAPE_OR_CLASS = r"\\.|\[(?:\\.|[^\]\\])*\]"


def arguments_rule(rules: Rules, function: Mapping[str, Any]) -> str:
    owner, strict = f"The schema of the tool {function['name']}", function.get("strict", False)
    # An agent passes on tools that others wrote, and their mistakes do no harm until a call needs a grammar.
    schema = enforced_schema({"type": "object", **function["parameters"]}, owner, strict, forgiving=not strict)
    body = rules.reply.form.body
    if isinstance(body, LiteralArguments | TaggedArguments):
        return _Arguments(rules, body, schema, owner, strict).whole()
    return rules.rule(closed_rule(schema))


class _Arguments:
    """Follows a schema for as long as its values are not JSON. From there on llguidance does."""

    def __init__(
        self, rules: Rules, body: LiteralArguments | TaggedArguments, root: Schema, owner: str, strict: bool
    ) -> None:
        self._rules, self._body, self._root, self._owner, self._strict = rules, body, root, owner, strict
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Schema]] = []
        self._prefix = f"nested{len(rules.lines)}_"

    def whole(self) -> str:
        brackets = self._body.brackets if isinstance(self._body, LiteralArguments) else ""
        choices = [self._container(each, brackets) for each in self._branches(self._root) if each["type"] == "object"]
        if not choices:
            raise OptionError(f"{self._owner} cannot be used: no arguments satisfy it. Correct it.")
        for name, schema in self._pending:  # the list grows
            self._rules.lines.append(f"{name}: {self._container(schema, '{}' if schema['type'] == 'object' else '[]')}")
        return self._rules.rule(either(choices))

    def _branches(self, schema: Any) -> Iterator[Schema]:
        """Schemas of one type each, without choices or references, that together allow the same values."""
        parts, seen = [schema], set[int]()
        for part in parts:  # the list grows
            if part is False or id(part) in seen:
                continue
            seen.add(id(part))
            part = _ANY if part is True else part
            declared = [part["type"]] if isinstance(part.get("type"), str) else part.get("type", TYPES)
            if "$ref" in part:
                parts.append(self._root["$defs"][part["$ref"].rpartition("/")[2]])
            elif "anyOf" in part:
                parts += part["anyOf"]
            elif "const" in part or "enum" in part:
                values = [part["const"]] if "const" in part else part["enum"]
                for kind in (
                    kind for kind in TYPES if kind in declared or (kind == "integer" and "number" in declared)
                ):
                    yield from _constants(kind, [value for value in values if type_of(value) == kind])
            elif False not in part.get("allOf", ()):
                own = {keyword: value for keyword, value in part.items() if keyword != "$defs"}
                yield from (own | {"type": kind} for kind in declared if kind in TYPES)

    def _skip(self, schema: Schema, *keywords: str) -> None:
        repeated = [keyword for each in schema.get("allOf", ()) for keyword in each]
        for keyword in (*(keyword for keyword in keywords if keyword in schema), *repeated):
            skip_keyword(keyword, "in this model's form of call", self._owner, self._strict)

    def _literal(self, pattern: str, key: str = "") -> str:
        return self._rules.literal(self._rules.reply.shown(pattern), key=key)

    def _nested(self, schema: Schema) -> str:
        """By name, since a schema may contain itself."""
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = f"{self._prefix}{len(self._names)}"
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _container(self, schema: Schema, brackets: str) -> str:
        body, members = self._body, self._members if schema["type"] == "object" else self._items
        if isinstance(body, TaggedArguments):
            return members(schema, "") or '""'
        return f"{quoted(brackets[0])} {members(schema, self._literal(body.comma))} {quoted(brackets[1])}"

    def _members(self, schema: Schema, comma: str) -> str:
        self._skip(schema, "patternProperties", "minProperties", "maxProperties")
        required, others = schema.get("required", []), schema.get("additionalProperties", _ANY)
        listed = schema.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        other_key = "/[A-Za-z0-9_.-]{1,64}/" + (f" & ~{either(map(quoted, listed))}" if listed else "")
        first = self._member(self._rules.lexeme(other_key), others) if others is not False else ""
        more = f"({comma} {first})*" if first else ""
        first = first and f"{first} {more}"
        is_sorted = isinstance(self._body, LiteralArguments) and self._body.is_sorted
        # From the last: `more` is what may follow a member, and `first` what may come if there was none yet.
        for key in reversed(sorted(listed, key=str.lower) if is_sorted else listed):
            if member := self._member(quoted(key), listed[key]):
                here = f"{member} {more}"
                first = self._rules.rule(here if key in required or not first else f"{here} | {first}")
                more = self._rules.rule(f"{comma} {here}" if key in required else f"({comma} {member})? {more}")
            elif key in required:
                raise OptionError(f"{self._owner} cannot be used: no value satisfies {key!r}. Correct it.")
        return first if required else optional(first)

    def _items(self, schema: Schema, comma: str) -> str:
        self._skip(schema)
        fewest, most, rest = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", _ANY)
        leading = (schema.get("prefixItems") or [rest])[:most]
        later, room = self._member(None, rest), "" if most is None else most - len(leading)
        items = f"({comma} {later}){{{max(0, fewest - len(leading))},{room}}}" if later and room != 0 else ""
        for index in reversed(range(len(leading))):
            item = self._member(None, leading[index])
            items = item and self._rules.rule(f"{comma if index else ''} {item} {items}")
            items = items if index < fewest else optional(items)
        return items

    def _member(self, key: str | None, schema: Any) -> str:
        """`key` is an expression, or None in a list. The result is empty if the schema allows no value."""
        body, branches, choices = self._body, list(self._branches(schema)), list[str]()
        if isinstance(body, LiteralArguments):
            opener = f"{key} {self._literal(body.equals)}" if key else ""
            for branch in branches:
                if body.quote and branch["type"] == "string":
                    choices.append(f"{opener} {self._literal(body.quote)} {self._text(branch, body.quote, '')}")
                else:
                    choices.append(f"{opener} {self._value(branch, is_nested=bool(body.quote))}")
        else:
            key = key or quoted(body.item_key)
            for branch in branches:
                tags = next(tags for tags in body.values if branch["type"] in tags.types)
                if branch["type"] == "string":
                    rest = self._text(branch, tags.closer, key)
                else:
                    rest = f"{self._value(branch, is_nested=bool(body.item_key))} {self._literal(tags.closer, key)}"
                choices.append(f"{self._literal(tags.opener, key)} {rest}")
        return self._rules.rule(" | ".join(dict.fromkeys(choices)))

    def _value(self, branch: Schema, is_nested: bool) -> str:
        if is_nested and branch["type"] in ("object", "array"):
            return self._nested(branch)
        definitions = {"$defs": self._root.get("$defs", {})} if '"$ref"' in json.dumps(branch) else {}
        rule = self._rules.rule(closed_rule(branch | definitions))
        return either([rule, _PYTHONS[branch["type"]]]) if branch["type"] in _PYTHONS and "enum" not in branch else rule

    def _text(self, schema: Schema, closer: str, key: str) -> str:
        """A string as it stands, and the closer that ends it."""
        rules, closer = self._rules, self._rules.reply.shown(closer)
        if not (bounds := list(self._bounds(schema))):
            text, rest = rules.until(TEXT, closer)
            return f"{text} {rules.literal(rest, key=key)}"
        plain = plain_start(trigger(closer))
        if plain == trigger(closer):
            bounds.append(f"~({TEXT} {quoted(plain)} {TEXT})")
        ending = leading_space(closer) + plain
        text = rules.lexeme(f"({' & '.join(bounds)}) {quoted(ending) if ending else ''}")
        return f"{text} {rules.literal(closer.removeprefix(ending), key=key)}"

    def _bounds(self, schema: Schema) -> Iterator[str]:
        """Regular expressions that a string must match."""
        self._skip(schema)
        if "enum" in schema:
            yield either(map(quoted, schema["enum"]))
        if schema.keys() & {"minLength", "maxLength"}:
            yield f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"
        if schema.get("format") in _FORMATS:
            yield _regular(_FORMATS[schema["format"]])
        else:
            self._skip(schema, "format")
        if "pattern" in schema and (pattern := _anchored(schema["pattern"])):
            yield _regular(pattern)
        else:
            self._skip(schema, "pattern")


def _constants(kind: str, values: list[Any]) -> Iterator[Schema]:
    if kind == "object":
        for value in values:
            members = {key: {"const": each} for key, each in value.items()}
            yield {"type": kind, "properties": members, "required": list(value), "additionalProperties": False}
    elif kind == "array":
        for value in values:
            items = {"prefixItems": [{"const": each} for each in value]} if value else {}
            yield {"type": kind, "minItems": len(value), "maxItems": len(value), **items}
    elif values:
        yield {"type": kind, "enum": values}


def _anchored(pattern: str) -> str | None:
    """A schema's pattern as one for the whole string. None if it has an anchor within."""
    start, end = pattern.startswith("^"), re.sub(_ESCAPE_OR_CLASS, "_", pattern).endswith("$")
    core = pattern[start : len(pattern) - end]
    if {"^", "$"} & set(re.sub(_ESCAPE_OR_CLASS, "", core)):
        return None
    return f"{'' if start else '(?s:.*)'}({core}){'' if end else '(?s:.*)'}"


def _regular(pattern: str) -> str:
    """As Lark spells it. In a schema, `\\d` and `\\w` are ASCII's."""
    spellings = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: spellings.get(found[0], found[0]), pattern) + "/"
