"""Typed access to a model's hyper-parameters, which come from a file that nobody has checked."""

import reprlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from ...errors import UnsupportedError
from .mismatch import mismatch
from .unread_keys import Watched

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

    def flags(self, key: str, layers: int) -> list[bool]:
        """A list with an entry for each layer, which is true or false, or 1 or 0."""
        values = self.get(key)
        if not isinstance(values, list) or len(values) < layers or any(value not in (0, 1) for value in values):
            self.refuse(key, f"a flag for each of {layers} layers")
        return [bool(value) for value in values[:layers]]

    def choices(self, key: str, allowed: Sequence[Any], default: list[Any] | None = None) -> list[Any]:
        """A list whose entries are all among `allowed`."""
        values = self.get(key, default)
        if not isinstance(values, list) or any(value not in allowed for value in values):
            self.refuse(key, f"a list of entries from {allowed}")
        return values

    def with_defaults(self, **defaults: Any) -> Self:
        """For keys that are left out. One that is null stays absent."""
        return self._layered(self.values, defaults)

    def with_values(self, **values: Any) -> Self:
        """In place of the file's own, which count as used."""
        for key in values:
            _read_all(self.get(key))
        return self._layered(values, self.values)

    def without(self, *keys: str) -> Self:
        """Leave keys out on purpose."""
        return self.with_values(**dict.fromkeys(keys))

    def _layered(self, *layers: Any) -> Self:
        return replace(self, values=ChainMap(*layers))  # a copy would read every key, and so hide those left unread

    def section(self, key: str) -> "Settings":
        """A nested object; an empty one if absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "an object")
        return Settings(value, self.source)

    def text_config(self) -> "Settings":
        """Of a multimodal model's config, the language model's part. Of any other, the whole."""
        return next((self.section(key) for key in ("text_config", "llm_config") if key in self), self)

    def by_layer(self, *keys: str) -> list[Self]:
        """Each layer's config, with its part of `per_layer_config`. That may set these keys, and no others."""
        layers, key = self.integer("num_hidden_layers", highest=MOST_LAYERS), "per_layer_config"
        changes = {str(number).lstrip("0") or "0": own for number, own in self.section(key).values.items()}
        each = [changes.pop(str(layer), {}) for layer in range(layers)]
        if changes or not all(isinstance(own, Mapping) and own.keys() <= {*keys} for own in each):
            self.refuse(key, f"an object from the numbers of layers to their {' and '.join(keys)}")
        return [self.without(key).with_values(**own) for own in each]

    def require(self, key: str, *supported: object) -> None:
        """Refuse a variant whose mathematics differs. An absent key passes."""
        if key in self and self.get(key) not in supported:
            raise UnsupportedError(
                f"In {self.source}, {key} is {reprlib.repr(self.get(key))}, but its architecture is defined for "
                f"{supported[0]!r}. You can define the variant in a short Python file: see docs/architectures.md."
            )

    def refuse(self, key: str, allowed: str) -> NoReturn:
        found = f"is {reprlib.repr(self.values[key])}" if key in self else "is missing"
        remedy = "Read it as what it is, or correct the file." if key in self else self._remedy_for_absent()
        raise mismatch(f"In {self.source}, {key} {found}; it must be {allowed}.", remedy)

    def _remedy_for_absent(self) -> str:
        return "Correct its name, or supply it in the Checkpoint's `settings` function with config.with_defaults(...)."


def _read_all(value: object) -> None:
    if isinstance(value, Watched):
        value.read.update(value)
        for section in value.sections.values():
            _read_all(section)
