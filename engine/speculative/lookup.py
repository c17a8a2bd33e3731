"""Drafts by prompt lookup: what followed the last few tokens when they occurred before."""

from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from ..attachments import ID_MASK
from ..batching.generation import Generation
from ..batching.schedule import Slot

_MATCH_LENGTHS = (8, 3)
"""The longer match tells apart lines that end alike. Below the shorter one, too few guesses are right."""


class _Index:
    """Where each run of tokens last ended. Each token is entered once."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._entered = 0

    def continuation(self, tokens: list[int], most: int) -> list[int]:
        for length in _MATCH_LENGTHS:
            for end in range(max(self._entered, length), len(tokens)):
                self._ends[tuple(tokens[end - length : end])] = end
        self._entered = len(tokens)
        for length in _MATCH_LENGTHS:
            if found := self._ends.get(tuple(tokens[-length:])):
                following = [key & ID_MASK for key in tokens[found : found + most]]
                return (following * most)[:most]  # a match that reaches the end is a loop, and may go round again
        return []


class Lookup:
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Generation, _Index] = WeakKeyDictionary()

    def draft(self, wanted: Sequence[tuple[Slot, int]], running: Collection[Slot]) -> list[list[int]]:
        return [self._index_of(slot.generation).continuation(slot.generation.tokens, most) for slot, most in wanted]

    def reset(self) -> None:
        self._indexes.clear()

    def _index_of(self, generation: Generation) -> _Index:
        return self._indexes.get(generation) or self._indexes.setdefault(generation, _Index())
