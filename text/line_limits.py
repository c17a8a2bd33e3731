"""Ends a completion of code where its block does, or at the end of a line once time is up."""

import re

from ..formats import record

_OPEN_INDENT = re.compile(r"\n[ \t]*\Z")


@record
class LineLimits:
    least_indent: int = 0
    """In spaces and tabs, of every line but the first."""
    seconds: float = 0
    """0 is no limit."""


class LineWatch:
    def __init__(self, limits: LineLimits) -> None:
        self._seconds = limits.seconds
        indent = limits.least_indent
        self._outdent = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent else None
        self._open_indent = ""

    def cut(self, piece: str, seconds: float) -> int | None:
        """How much of this piece ends the reply. None if the reply goes on."""
        text = self._open_indent + piece
        if self._outdent and (found := self._outdent.search(text)):
            return found.end() - len(self._open_indent)
        self._open_indent = found[0] if (found := _OPEN_INDENT.search(text)) else ""
        return len(piece) if 0 < self._seconds < seconds and "\n" in piece else None
