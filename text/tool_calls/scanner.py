"""Reads text that is still arriving.

Each method is a generator that yields while it needs more text, and decides nothing until more could not change the
answer. So a parser made of them gives the same result wherever the text is cut. No method looks far ahead, so the time
is linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from .patterns import atoms, compiled, expression, opening_start

T = TypeVar("T")
Waiting = Generator[None, None, T]
Receiver = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.taken: list[str] = []
        self._text, self._position = "", 0

    def push(self, piece: str) -> None:
        self._text, self._position = self._text[self._position :] + piece, 0

    def take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self.taken.append(text)
        return text

    def taken_since(self, mark: int) -> str:
        """`mark` is an earlier length of `taken`."""
        return "".join(self.taken[mark:])

    def go_back(self, mark: int) -> None:
        self._text, self._position = self.taken_since(mark) + self._text[self._position :], 0
        del self.taken[mark:]

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def run(self, characters: re.Pattern[str], receive: Receiver = len) -> Waiting[str]:
        """Take the run that `characters`, a repeated class, matches, and hand it on as it comes."""
        mark = len(self.taken)
        while (yield from self.peek()) and (run := characters.match(self._text, self._position)) and run[0]:
            receive(self.take(len(run[0])))
        return self.taken_since(mark)

    def space(self) -> Waiting[str]:
        return self.run(_SPACE)

    def match(self, source: str, may_be_cut: bool = False) -> Waiting[re.Match[str] | None]:
        """Look at what comes next. The expression must end in a way that more text cannot lengthen."""
        while not (found := compiled(source, False).match(self._text, self._position)):
            if self.ended and not may_be_cut:
                return None
            found = compiled(source, True).match(self._text, self._position)
            if not found or self.ended:
                return found if found and found[0].strip() else None
            yield
        return found

    def skip(self, *patterns: str, may_be_cut: bool = False) -> Waiting[bool]:
        """Take the first of the patterns that comes next."""
        for pattern in patterns:
            if found := (yield from self.match(expression(pattern), may_be_cut)):
                self.take(len(found[0]))
                return True
        return False

    def skip_part(self, pattern: str) -> Waiting[None]:
        """Take as much of the pattern as comes next."""
        for atom in atoms(pattern):
            if not atom.isspace() and not (yield from self.skip(atom, may_be_cut=True)):
                return

    def pass_until(self, markers: Sequence[str], receive: Receiver) -> Waiting[bool]:
        """Hand on the text before the first marker, which is left in place. False if the text ends first."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            unsure = [] if self.ended else [opening_start(self._text, each, self._position) for each in markers]
            sure = min(unsure, default=len(self._text))
            if (found := pattern.search(self._text, self._position)) and found.start() <= sure:
                receive(self.take(found.start() - self._position))
                return True
            receive(self.take(sure - self._position))
            if self.ended:
                return False
            yield
