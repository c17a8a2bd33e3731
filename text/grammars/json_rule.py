"""A JSON schema as a rule of llguidance's Lark dialect."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from ...errors import OptionError, SeamlineWarning
from .closed_schema import closed_schema

MAX_PROPERTIES = 1000
# llguidance follows references by recursion in native code, where running out of stack would end the process.
MAX_REFERENCE_DEPTH = 1000

# Unbounded white space lets a weak model fill its whole reply with it.
_WHITE_SPACE = r"( |\n[ \t]{0,20})"


def json_rule(schema: Mapping[str, Any], owner: str, strict: bool, forgiving: bool = False) -> str:
    """A rule's body that matches JSON of this schema. What cannot be enforced is skipped, unless it is `strict`.

    If `forgiving`, so is what is invalid.
    """
    return closed_rule(enforced_schema(schema, owner, strict, forgiving))


def enforced_schema(schema: Mapping[str, Any], owner: str, strict: bool, forgiving: bool) -> dict[str, Any]:
    closed, dropped = closed_schema(dict(schema), forgiving)
    _check_size(closed)
    for keyword, place in dropped.items():
        skip_keyword(keyword, place, owner, strict)
    return closed


def closed_rule(closed: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**closed, "x-guidance": {"whitespace_pattern": _WHITE_SPACE}})


def skip_keyword(keyword: str, place: str, owner: str, strict: bool) -> None:
    if strict:
        raise OptionError(
            f"{owner} cannot be used: `{keyword}` cannot be enforced {place}. Remove that keyword; "
            "a tool or a response_format that is not strict skips it."
        )
    # Python shows each text once. These are few, so no client can fill a server's log with them.
    warnings.warn(
        f"A schema's `{keyword}` cannot be enforced as it is written, so the reply may break it. "
        "With `strict`, it is an error that says where and why.",
        SeamlineWarning,
        stacklevel=1,
    )


def _check_size(schema: Mapping[str, Any]) -> None:
    """A chain of references passes each target once, so the sum of their depths bounds the longest chain."""
    depths: dict[str, int] = {}
    parts: list[tuple[object, int]] = [(schema, 1)]
    for part, depth in parts:  # breadth first, so the deepest use of a reference is the last
        if isinstance(part, list):
            parts += [(item, depth + 1) for item in part]
        elif isinstance(part, Mapping):
            parts += [(item, depth + 1) for item in part.values()]
            if isinstance(target := part.get("$ref"), str):
                depths[target] = depth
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
