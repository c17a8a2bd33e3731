"""Keeps what a message says apart from what the template says, so that a message cannot forge a turn.

Before rendering, a flag character goes after the first character of each control token that a message spells. After
rendering, the flags come out again, and their positions tell which spellings are only text. An ordinary message gets
no flag, so the template sees it unchanged.
"""

import json
import re
from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any, Self

from ...errors import OptionError
from ..tokenizer.markers import Spellings

# Printable, so that a template which prints a whole dict does not escape it, and without case or width variants.
_FIRST_FLAG = 0x20000
_LAST_FLAG = 0x2A6D6


class Quoted(str):
    """A message's text in which the control tokens at `trusted` were put by us, and so stay control tokens."""

    trusted: frozenset[int]

    @classmethod
    def trusting(cls, ours: str) -> Self:
        text = cls(ours)
        text.trusted = frozenset(range(len(ours)))
        return text

    @classmethod
    def joined(cls, *pieces: str) -> Self:
        """What is trusted in a piece stays so."""
        text, starts = cls("".join(pieces)), accumulate(map(len, pieces), initial=0)
        places = zip(starts, pieces, strict=False)
        text.trusted = frozenset(
            start + at for start, each in places if isinstance(each, Quoted) for at in each.trusted
        )
        return text

    @classmethod
    def pieces(cls, text: str, separator: str) -> list[str]:
        """What `split` gives. What is trusted stays so."""
        pieces, start = [cls(piece) for piece in text.split(separator)], 0
        trusted = text.trusted if isinstance(text, Quoted) else frozenset()
        for piece in pieces:
            piece.trusted = frozenset(at - start for at in trusted if 0 <= at - start < len(piece))
            start += len(piece) + len(separator)
        return list(pieces)


class Quoting:
    def __init__(self, control: Spellings) -> None:
        self._control = control
        # Templates join neighbouring strings, so the start of a spelling at the end of one is a risk too.
        # A letter is not flagged there, as it may end a role or a key that the template compares.
        spellings = [text for text in control.ids if not text[0].isalnum()]
        self._openings = {text[:length] for text in spellings for length in range(1, min(len(text), 64))}

    def render(self, render: Callable[[Any], str], data: Any, template_source: str) -> tuple[str, set[int]]:
        """`render(data)`, and the positions in it at which `data` spells a control token."""
        flag, escaped_flag = _unused_flag("".join([template_source, *strings_of(data)]))
        flagged = _map_strings(data, lambda text: self._flagged(text, flag))
        pieces = re.split(f"{flag}|{re.escape(escaped_flag)}", render(flagged))
        return "".join(pieces), {end - 1 for end in accumulate(map(len, pieces[:-1]))}

    def _flagged(self, text: str, flag: str) -> str:
        starts = {
            start
            for length, possible in self._control.possible_starts(text).items()
            for start in possible
            if text[start : start + length] in self._control.ids
        }
        end = len(text.rstrip())  # templates trim
        starts.update(start for start in range(max(0, end - 64), end) if text[start:end] in self._openings)
        if isinstance(text, Quoted):
            starts -= text.trusted
        cuts = [0, *sorted(start + 1 for start in starts), len(text)]
        return flag.join(text[start:stop] for start, stop in pairwise(cuts))


def strings_of(data: Any) -> list[str]:
    strings: list[str] = []
    _map_strings(data, strings.append)
    return strings


def _unused_flag(text: str) -> tuple[str, str]:
    """A character that `text` lacks, and its spelling after `tojson(ensure_ascii=true)`."""
    characters = set("".join(re.findall(f"[{_FIRST_FLAG:c}-{_LAST_FLAG:c}]+", text)))
    escapes = set(re.findall(r"\\ud8..\\ud...", text))
    for flag in map(chr, range(_FIRST_FLAG, _LAST_FLAG)):
        escaped = json.dumps(flag).strip('"')
        if flag not in characters and escaped not in escapes:
            return flag, escaped
    raise OptionError("The messages hold every character of CJK Extension B. Leave out at least one.")


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
