"""Reads text that is still arriving.

Each method is a generator that yields while it needs more text, and decides nothing until more could not change the
answer. So a parser made of them gives the same result wherever the text is cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from ..stream import opening_start

T = TypeVar("T")
Waiting = Generator[None, None, T]

_STRUCTURE = re.compile(r'[][{}"\\]')


class Scanner:
    """Positions are in `text`, the part that has not been taken yet."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def span(self, pattern: re.Pattern[str], start: int) -> Waiting[int]:
        """The end of the run of characters at `start` that `pattern`, a repeated class, matches."""
        while True:
            run = pattern.match(self.text, start)
            start = run.end() if run else start
            if start < len(self.text) or self.ended:
                return start
            yield

    def starts(self, marker: str, start: int) -> Waiting[bool]:
        while not self.ended and len(self.text) < start + len(marker) and marker.startswith(self.text[start:]):
            yield
        return self.text.startswith(marker, start)

    def pass_until(self, markers: Sequence[str], receive: Callable[[str], None]) -> Waiting[str | None]:
        """Hand on the text before the first marker, which is left in place. None if the text ends first."""
        while True:
            if found := [(start, marker) for marker in markers if (start := self.text.find(marker)) >= 0]:
                start, marker = min(found)
                receive(self.take(start))
                return marker
            unsure = [] if self.ended else [opening_start(self.text, marker) for marker in markers]
            receive(self.take(min(unsure, default=len(self.text))))
            if self.ended:
                return None
            yield

    def brackets(self, start: int) -> Waiting[int | None]:
        """The end of the JSON object or list at `start`, going by brackets and quotes alone."""
        if not ((yield from self.starts("{", start)) or (yield from self.starts("[", start))):
            return None
        position, depth, quoted = start, 0, False
        while True:
            found = _STRUCTURE.search(self.text, position)
            if found is None:
                if self.ended:
                    return None
                position = max(position, len(self.text))
                yield
                continue
            position = found.end()
            if found[0] == "\\":
                position += 1
            elif found[0] == '"':
                quoted = not quoted
            elif not quoted:
                depth += 1 if found[0] in "[{" else -1
                if not depth:
                    return position
