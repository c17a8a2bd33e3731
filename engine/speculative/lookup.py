"""Drafts by prompt lookup: what followed the last few tokens when they occurred before."""

from ...scheduler.cache.prefix_tree import shared_length
from ..attachments import ID_MASK
from .odds import HitRate

_USUAL_CHANCES = {8: 0.8, 3: 0.3}
"""By the length of the match. The longer tells apart lines that end alike. Below the shorter, too few are right."""


class Lookup:
    """Of one reply. Every match is scored against what came next, so it learns without a step's checking anything."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        """Where each run of tokens last ended."""
        self._rates = {length: HitRate(chance) for length, chance in _USUAL_CHANCES.items()}
        self._entered = self._found = 0
        self._rate: HitRate | None = None

    def chance(self, tokens: list[int]) -> float:
        """That a guess at what follows these tokens is right. They continue those of the last call."""
        if len(tokens) > self._entered:
            self._enter(tokens)
        return self._rate.chance if self._rate else 0

    def guesses(self, tokens: list[int], count: int) -> list[int]:
        following = [key & ID_MASK for key in tokens[self._found : self._found + count]]
        return (following * count)[:count]  # a match that reaches the end is a loop, and may go round again

    def _enter(self, tokens: list[int]) -> None:
        if self._rate:
            new = tokens[self._entered :]
            hits = shared_length(new, tokens[self._found : self._found + len(new)])
            self._rate.record(hits, hits < len(new))
        self._rate = None
        for length, rate in self._rates.items():
            for end in range(max(self._entered, length), len(tokens)):
                self._ends[tuple(tokens[end - length : end])] = end
            if not self._rate and (found := self._ends.get(tuple(tokens[-length:]))):
                self._found, self._rate = found, rate
        self._entered = len(tokens)
