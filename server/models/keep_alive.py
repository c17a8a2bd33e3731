"""Ollama's `keep_alive`: how long a model stays loaded once it is idle."""

import re
import reprlib
from typing import Any

from ..refusals import ApiError
from ..settings import MOST_IDLE_SECONDS

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_DURATION = re.compile(rf"-?(?:{_NUMBER}|(?:{_NUMBER}(?:ms|s|m|h)){{1,4}})")


def seconds_of(value: Any) -> float | None:
    """None is for ever, as any negative value is."""
    if isinstance(value, str) and _DURATION.fullmatch(value):
        total = sum(float(number) * _UNITS[unit] for number, unit in re.findall(rf"({_NUMBER})([a-z]*)", value))
        value = -total if value[0] == "-" else total
    if type(value) not in (int, float):
        message = (
            f'keep_alive is {reprlib.repr(value)}; it must be seconds, a duration such as "1h30m", or -1 for ever.'
        )
        raise ApiError(400, message, code="invalid_value", param="keep_alive")
    return float(value) if 0 <= value <= MOST_IDLE_SECONDS else None
