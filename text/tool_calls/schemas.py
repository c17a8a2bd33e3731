"""JSON schemas and GBNF grammars from a caller: their limits, and their spelling in llguidance's Lark dialect."""

import json
import reprlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ...errors import OptionError, UnsupportedError, how_to_install

MAX_CHARACTERS = 200_000
MAX_DEPTH = 64
MAX_PROPERTIES = 1000
# llguidance follows references by recursion in native code, where running out of stack would end the process.
MAX_REFERENCE_DEPTH = 1000
MAX_RULES, MAX_GRAMMAR_CHARACTERS = 500, 20_000

# Unbounded white space lets a weak model fill its whole reply with it.
_WHITE_SPACE = r"( |\n[ \t]{0,20})"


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


def json_rule(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """A rule's body that matches JSON of this schema. `lenient` skips keywords that cannot be enforced."""
    _check_size(schema)
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": lenient, "coerce_one_of": True}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _check_size(schema: Mapping[str, Any]) -> None:
    """A chain of references passes each target once, so the sum of their depths bounds the longest chain."""
    depths: dict[str, int] = {}
    is_rebased = '"$id"' in json.dumps(list(schema.values()))  # under an inner `$id`, a spelling means another target
    parts: list[tuple[object, int]] = [(schema, 1)]
    for part, depth in parts:  # breadth first, so the deepest use of a reference is the last
        if isinstance(part, list):
            parts += [(item, depth + 1) for item in part]
        elif isinstance(part, Mapping):
            parts += [(item, depth + 1) for item in part.values()]
            if isinstance(target := part.get("$ref"), str):
                depths[f"{target} {len(depths)}" if is_rebased else target] = depth
            for key in ("properties", "required"):
                if isinstance(names := part.get(key), list | Mapping) and len(names) > MAX_PROPERTIES:
                    raise OptionError(
                        f"An object of the schema has {len(names)} properties; use {MAX_PROPERTIES} at most."
                    )
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise OptionError(
            f"The schema has {len(depths)} references, whose depths add up to more than the limit of "
            f"{MAX_REFERENCE_DEPTH}. Use fewer."
        )


def lark_from_gbnf(grammar: str) -> str:
    if (rules := grammar.count("::=")) > MAX_RULES or len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise OptionError(
            f"grammar has {rules} rules in {len(grammar):,} characters; the limits are {MAX_RULES} and "
            f"{MAX_GRAMMAR_CHARACTERS:,}. Shorten it."
        )
    llguidance()
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(grammar.removeprefix("\ufeff"))
    except Exception as error:  # the converter raises nothing narrower
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:300].strip()
        raise OptionError(f'grammar is not valid GBNF ({reason}). An example is: root ::= "yes" | "no"') from None
