"""What a filter or a method of strings would cost, known before it runs, since nothing can interrupt it.

Those that are not named here take time and memory in proportion to their arguments.
"""

import re
from collections.abc import Mapping, Sequence
from math import inf
from operator import length_hint
from string import Formatter
from typing import Any

from .template_budget import Budget

_STEPS_PER_CHARACTER = 64
"""Work that builds nothing counts as characters at this rate."""
_PERCENT_WIDTH = re.compile(r"[%).][-# +]*(\d+|\*)")


def foreseen_characters(
    budget: Budget, name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> float:
    values = [*args, *kwargs.values()]
    size, given = budget.measure(subject), budget.measure_together(values).characters
    number = max((abs(value) for value in values if isinstance(value, int | float)), default=0)
    match name:
        case "center" | "ljust" | "rjust" | "zfill" | "slice" | "batch":
            return number * _STEPS_PER_CHARACTER  # some make a list, or an item, for each
        case "round":
            return number * number
        case "indent":
            return (len(str(subject).splitlines()) + 1) * max(number, given)
        case "expandtabs":
            return str(subject).count("\t") * number
        case "replace":
            old, new = [*args[:2], *(kwargs.get(key, "") for key in ("old", "new")[len(args) :])]
            return str(subject).count(str(old)) * len(str(new))
        case "join":
            return length_hint(subject) * given
        case "tojson":
            spacing = max(number, *(budget.measure(value).characters for value in values if value), 0)
            return size.items * size.depth * spacing
        case "sum" if any(isinstance(value, list | tuple) for value in values):
            return length_hint(subject) ** 2 + length_hint(subject) * given
        case "trim" | "strip" | "lstrip" | "rstrip" | "rfind" | "rindex" | "rsplit" | "rpartition":
            return size.characters * given / _STEPS_PER_CHARACTER
        case "wordwrap" | "urlize" | "striptags" | "pprint":
            return size.characters * (given + size.characters / _STEPS_PER_CHARACTER)
        case "format" | "%":
            text = str(subject)
            return _widths(_PERCENT_WIDTH.findall(text)) + text.count("%") * given
        case "str.join":
            return size.characters * sum(map(length_hint, values))
        case "str.format":
            specs = [spec for _, _, spec, _ in Formatter().parse(subject) if spec is not None]
            return _widths(re.findall(r"\d+|\{", " ".join(specs))) + len(specs) * given
    return 0


def _widths(spelled: Sequence[str]) -> float:
    """One that an argument supplies could be anything."""
    return sum(float(width) if width.isdecimal() else inf for width in spelled)
