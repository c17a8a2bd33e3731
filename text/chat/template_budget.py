"""What one rendering of a template may spend, and the measure of the values that it builds."""

import time
from collections.abc import Iterable, Mapping, MappingView
from itertools import chain
from typing import Any, NamedTuple

from jinja2.exceptions import SecurityError

MAX_SECONDS = 10.0
MAX_CHARACTERS = 1 << 24
"""Of one text, or of one list or mapping as it would be printed."""
MAX_TOTAL_CHARACTERS = 1 << 28
MAX_DEPTH = 200
MAX_INTEGER_BITS = 1 << 12

_ITEM_CHARACTERS = 4
_COPIES_PER_MESSAGE = 16


class Extent(NamedTuple):
    characters: int
    items: int = 0
    depth: int = 0


class Budget:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS  # processor time, so that a busy machine fails nothing
        self._no_sooner = time.monotonic() + MAX_SECONDS  # this clock needs no system call
        # A template cannot change a container, so each is measured once. Holding it keeps its id from reuse.
        self._measured: dict[int, tuple[object, Extent]] = {}
        # Some templates copy all that they have so far for each message.
        copies = _COPIES_PER_MESSAGE * len(variables.get("messages", ()))
        self._total = MAX_TOTAL_CHARACTERS + copies * self.measure(variables).characters
        self._spent = 0

    def check_time(self) -> None:
        if time.monotonic() > self._no_sooner and time.thread_time() > self._deadline:
            raise SecurityError(f"it runs for more than {MAX_SECONDS:g} seconds")

    def spend(self, value: Any) -> Any:
        """Count a value that the template has made, and give it back."""
        self.check_time()
        if value is True or value is False or value is None:
            return value
        characters = len(value) if isinstance(value, str) else self.measure(value).characters
        check_characters(characters)
        self._spent += characters
        if self._spent > self._total:
            raise SecurityError(f"it builds more than {self._total:,} characters in all")
        return value

    def measure(self, value: Any) -> Extent:
        """A part that is shared counts each time, since printing, comparing and hashing visit it each time."""
        if isinstance(value, str):
            return Extent(len(value))
        if isinstance(value, int):
            check_bits(value.bit_length())
            return Extent(value.bit_length() // 3 + 1)
        if not isinstance(value, (list, tuple, dict, set, Mapping, MappingView)):
            return Extent(len(repr(value)))
        if id(value) not in self._measured:
            self.check_time()
            parts: Any = chain(value, value.values()) if isinstance(value, Mapping) else value
            self._measured[id(value)] = value, self.measure_together(parts)
        return self._measured[id(value)][1]

    def measure_together(self, parts: Iterable[Any]) -> Extent:
        characters = items = depth = 0
        for part in parts:
            extent = self.measure(part)
            characters += extent.characters + _ITEM_CHARACTERS
            items += extent.items + 1
            depth = max(depth, extent.depth)
            check_characters(characters)
        if depth >= MAX_DEPTH:  # hashing a deep tuple would overflow the C stack
            raise SecurityError(f"it has values that are nested more than {MAX_DEPTH} deep")
        return Extent(characters, items, depth + 1)

    def joined(self, result: Any, left: Any, right: Any) -> None:
        """Spares measuring a list again whenever an item is added to it."""
        a, b = self.measure(left), self.measure(right)
        extent = Extent(a.characters + b.characters, a.items + b.items, max(a.depth, b.depth))
        self._measured[id(result)] = result, extent


def check_characters(count: float) -> None:
    if count > MAX_CHARACTERS:
        raise SecurityError(f"it works on a text of more than {MAX_CHARACTERS:,} characters")


def check_bits(count: int) -> None:
    if count > MAX_INTEGER_BITS:
        raise SecurityError(f"it builds a number of more than {MAX_INTEGER_BITS} bits")
