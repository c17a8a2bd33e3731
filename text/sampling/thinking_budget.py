"""Closes a reply's thinking once it has taken its share of tokens."""

from collections import deque

from ...formats import record
from ..tokenizer.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens


@record
class ThinkingBudget:
    tokens: int
    opener: str
    """Empty if the prompt has opened the thinking."""
    closer: str


class ThinkingWatch:
    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._vocabulary, self._left = tokenizer._vocabulary, budget.tokens
        self._opener, self._closer = budget.opener.strip().encode(), budget.closer.encode()
        self._forced = deque[int]()
        for part in tokenizer._markers.cut(budget.closer, special=True):
            self._forced += [part] if isinstance(part, int) else tokenizer._encoder.encode(part, at_start=False)
        self._written = b""
        """All until the opener is whole, and then as much as could hold the closer."""
        self._is_forcing = False

    @property
    def is_over(self) -> bool:
        return not self._forced

    def forced_token(self) -> int | None:
        self._is_forcing = self._is_forcing or not (self._opener or self._left > 0 or self._may_finish())
        return self._forced.popleft() if self._is_forcing else None

    def record(self, token: int) -> None:
        """One that the model chose."""
        self._written += self._vocabulary.token_bytes(token)
        if not self._opener:
            self._left -= 1
        elif (start := self._written.lstrip()).startswith(self._opener):
            self._written, self._opener = start.removeprefix(self._opener), b""
        else:
            if not self._opener.startswith(start):
                self._forced.clear()
            return
        if self._is_forcing or self._closer in self._written:
            self._forced.clear()
        self._written = self._written[-len(self._closer) - _LONGEST_CHARACTER :]

    def _may_finish(self) -> bool:
        """A character or a closer that is begun gets a few tokens more."""
        closer, written = self._closer, self._written
        is_begun = any(written.endswith(closer[:length]) for length in range(1, len(closer)))
        return self._left > -_LONGEST_CHARACTER and (is_begun or written.decode(errors="replace").endswith("\ufffd"))
