"""llama.cpp's `LLAMA_ARG_*` variables, each read as the flag that it stands for."""

import os
from collections.abc import Collection, Iterator

from ...errors import OptionError
from ...server.settings import LLAMA_KEY_VARIABLES
from .rows import FALSE, PREFIX, TRUE, Row, matches
from .table import ROWS

_ROWS = {name: row for row in ROWS for name in row.variables}
_NEGATIONS = {
    name: negation
    for name, row in _ROWS.items()
    if not row.takes and (negation := name.replace(PREFIX, f"{PREFIX}NO_")) in _ROWS
}


def unknown_variables() -> list[str]:
    return sorted(name for name in os.environ.keys() - {*_ROWS, *LLAMA_KEY_VARIABLES} if name.startswith(PREFIX))


def set_variables(command: str, given: Collection[str]) -> Iterator[tuple[str, Row, str]]:
    """The name, row and value of each that is for this command, and whose flag or its opposite is not `given`."""
    for name, row in _ROWS.items():
        negation, value = _NEGATIONS.get(name), os.environ.get(name)
        if value is None or command not in row.commands:
            continue
        pair = next((pair for pair in _NEGATIONS.items() if name in pair), (name,))
        if any(flag in given for each in pair for flag in _ROWS[each].spellings):
            continue
        if name in _NEGATIONS.values():  # it counts whatever its value
            yield name, row, ""
        elif not value or (negation and negation in os.environ):
            continue
        elif row.takes:
            yield name, row, value
        elif matches(TRUE, value):
            yield name, row, ""
        elif not matches(FALSE, value):
            allowed = f"{TRUE}|{FALSE}".replace("|", ", ")
            raise OptionError(f"{name} is {value!r}; it must be one of {allowed}.")
        elif negation:
            yield name, _ROWS[negation], ""
