"""Drafts by prompt lookup: what followed the last few tokens when they occurred before."""

import sys

from ...scheduler.cache.prefix_tree import shared_length
from ..attachments import ID_MASK
from .odds import HitRate

_USUAL_CHANCES = {3: 0.3, 8: 0.8}
"""By the length of the match. The longer tells apart lines that end alike. Below the shorter, too few are right."""


class Lookup:
    """Of one reply. Every match is scored against what came next, so it learns without a step's checking anything."""

    def __init__(self) -> None:
        self._text = ""
        """A character for each token. Searching that costs far less than attention does, and needs no index."""
        self._rates = {length: HitRate(chance) for length, chance in _USUAL_CHANCES.items()}
        self._found = 0
        self._rate: HitRate | None = None

    def chance(self, tokens: list[int]) -> float:
        """That a guess at what follows these tokens is right. They continue those of the last call."""
        if len(tokens) > len(self._text):
            self._enter(tokens)
        return self._rate.chance if self._rate else 0

    def guesses(self, tokens: list[int], count: int) -> list[int]:
        following = [key & ID_MASK for key in tokens[self._found : self._found + count]]
        return (following * count)[:count]  # a match that reaches the end is a loop, and may go round again

    def _enter(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        if self._rate:
            hits = shared_length(new, tokens[self._found : self._found + len(new)])
            self._rate.record(hits, hits < len(new))
        self._text += "".join([chr(key % sys.maxunicode) for key in new])
        self._rate, stop = None, len(tokens) - 1
        for length, rate in self._rates.items():
            if (start := self._text.rfind(self._text[-length:], 0, stop)) < 0:
                break
            self._rate = rate
            self._found = stop = start + length
