"""Bounds the digits of JSON's numbers, which no keyword of a schema can do for a fraction or an exponent."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_DIGITS, MAX_EXPONENT_DIGITS = 19, 3
"""On each side of the point. Nineteen are enough for any int64."""

_DIGITS = re.compile(rb"[0-9]+")
_STRING = rb'"(?:[^"\\]|\\.)*+'
_UP_TO_OPEN_STRING = re.compile(rb'(?:[^"]|' + _STRING + rb'")*+(?:(' + _STRING + rb")(\\?))?", re.DOTALL)
_NUMBER = re.compile(rb"(?<![\w.])(?:[0-9]+\.)?([0-9]*)(?:(?<=[0-9])[eE][-+]?([0-9]*))?\Z")
_KEPT_BYTES = 1024


class DigitTokens:
    """The tokens of a vocabulary that begin with digits."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        runs = {token: run[0] for token, text in enumerate(spellings) if (run := _DIGITS.match(text))}
        self.spellings = spellings
        self.ids = np.array(list(runs), np.intp)
        self.lengths = np.array([len(run) for run in runs.values()], np.intp)
        self.are_zeros = np.array([not run.strip(b"0") for run in runs.values()], np.bool_)


class NumberLimit:
    """Follows one reply's JSON far enough to know the number that is being written."""

    def __init__(self, tokens: DigitTokens) -> None:
        self._tokens = tokens
        self._tail = b""
        """Within a string, its quote and any open escape. Elsewhere, the text since the last string or separator."""

    def restart(self) -> None:
        """What has been written so far was no JSON."""
        self._tail = b""

    def advance(self, token: int) -> None:
        text = self._tail + self._tokens.spellings[token]
        if (scanned := _UP_TO_OPEN_STRING.match(text)) and scanned[1]:
            self._tail = b'"' + scanned[2]
        else:
            self._tail = re.split(rb'[\s",:\[]', text)[-1][-_KEPT_BYTES:]

    def narrow(self, allowed: NDArray[np.bool_]) -> None:
        """Ban the digits past the limit, unless the schema leaves nothing else."""
        if self._tail.startswith(b'"') or not (number := _NUMBER.search(self._tail)):
            return
        room = MAX_DIGITS - len(number[1]) if number[2] is None else MAX_EXPONENT_DIGITS - len(number[2])
        tokens = self._tokens
        too_long = (tokens.lengths > max(room, 0)) & allowed[tokens.ids]
        # `0.000…` cannot end where it must be above zero, but it can after any other digit.
        for banned in (too_long, too_long & tokens.are_zeros):
            if banned.any() and np.count_nonzero(banned) < np.count_nonzero(allowed):
                allowed[tokens.ids[banned]] = False
                return
