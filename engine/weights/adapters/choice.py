"""Which adapters a request wants, and how strongly."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ....errors import OptionError
from ....formats.diagnosis import quoted
from ....options import LARGEST_SCALE


def chosen_scales(value: object, paths: Sequence[str]) -> tuple[float, ...]:
    """For each of `paths`. Those that `value` leaves out get 0."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Real)
    scales = dict[int, float]()
    scale: Any
    for entry in value if isinstance(value, list | tuple) and not is_pair else [value]:
        match entry:
            case {"id": Integral() as which, "scale": scale} if not isinstance(which, bool):
                number = int(which)
            case [str() | os.PathLike() as which, scale]:
                number = _number_of(which, paths)
            case str() | os.PathLike():
                which, number, scale = entry, _number_of(entry, paths), 1
            case _:
                form = '{"id": 0, "scale": 1.0}' if isinstance(entry, Mapping) else "a path, or (path, scale)"
                raise OptionError(f"lora has {quoted(entry)}. Give a list in which each is {form}.")
        if not 0 <= number < len(paths):
            raise OptionError(
                f"lora names the adapter {quoted(which)}, which is not among the {len(paths)} loaded. "
                "Name one as it was given to --lora, or by its number from 0."
            )
        if not _is_scale(scale):
            raise OptionError(f"lora has the scale {quoted(scale)}. Give a number such as 1.0.")
        if number in scales:
            raise OptionError(f"lora names the adapter {quoted(which)} twice. Name it once.")
        scales[number] = float(scale)
    return as_f32([scales.get(number, 0) for number in range(len(paths))])


def _is_scale(value: Any) -> bool:
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) <= LARGEST_SCALE


def as_f32(scales: Sequence[float]) -> tuple[float, ...]:
    """So that scales are equal exactly if they give the same bits."""
    return tuple(float(np.float32(scale)) + 0.0 for scale in scales)


def _number_of(path: str | os.PathLike[str], paths: Sequence[str]) -> int:
    """By its spelling alone: a request opens no file."""
    wanted, *known = (os.path.abspath(os.fsdecode(each)) for each in (path, *paths))
    return known.index(wanted) if wanted in known else -1
