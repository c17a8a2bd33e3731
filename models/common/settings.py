"""Typed access to a model's hyper-parameters, which come from a file that nobody has checked."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ...errors import ModelFileError

_LARGEST_INTEGER = (1 << 31) - 1
SMALLEST_NUMBER, LARGEST_NUMBER = 1e-20, 1e20
"""Kernels hold such a number, or its inverse, in f32."""
MOST_LAYERS = 4096
LARGEST_HEAD = 1 << 16


@dataclass(frozen=True)
class Settings:
    """With no default, a key is needed. A null counts as absent."""

    values: Mapping[str, Any]
    source: str
    """The model's name, for messages."""

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(
        self, key: str, default: int | None = None, *, layer: int = 0, lowest: int = 1, highest: int = _LARGEST_INTEGER
    ) -> int:
        """Of a per-layer array, the entry for `layer`."""
        value = self.get(key, default)
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or value < lowest:
            self.refuse(key, f"a whole number of at least {lowest}")
        if value > highest:
            self.refuse(key, f"at most {highest:,}")
        return value

    def number(self, key: str, default: float | None = None, *, above: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= 0:
            self.refuse(key, "a number that is not negative")
        if value and not SMALLEST_NUMBER <= value <= LARGEST_NUMBER:
            self.refuse(key, f"a number from {SMALLEST_NUMBER:g} to {LARGEST_NUMBER:g}")
        if above is not None and value <= above:
            self.refuse(key, f"above {above}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def with_defaults(self, **defaults: Any) -> "Settings":
        """For keys that are left out. One that is null stays absent."""
        return Settings({**defaults, **self.values}, self.source)

    def section(self, key: str) -> "Settings":
        """A nested object; an empty one if absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "an object")
        return Settings(value, self.source)

    def refuse(self, key: str, allowed: str) -> NoReturn:
        found = f"is {reprlib.repr(self.values[key])}" if key in self else "is missing"
        raise ModelFileError(
            f"In {self.source}, {key} {found}; it must be {allowed}. Convert or download the model again."
        )
