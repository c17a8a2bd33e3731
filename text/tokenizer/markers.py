"""Markers: the control and user-defined tokens, which are cut out of a text whole before anything is merged."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import field

from ...formats import record
from .vocabulary import CONTROL_TYPES, TokenType, Vocabulary


@record
class Stripping:
    """Which markers swallow the white space beside them."""

    before: frozenset[int] = field(default_factory=frozenset)
    after: frozenset[int] = field(default_factory=frozenset)
    characters: str | None = None
    """None is all of Unicode's white space."""


class Spellings:
    """Finds any of a set of strings. One regular expression of Gemma's 6,000 would be slow to build and to run."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        lengths: dict[str, set[int]] = {}
        for text in ids:
            lengths.setdefault(text[:2], set()).add(len(text))
        self._lengths_by_opening = lengths
        firsts, seconds = _any_of(text[0] for text in lengths), _any_of(text[1:] for text in lengths)
        whole = _any_of(text for text in lengths if len(text) == 1)
        self._first_character = re.compile(f"{firsts}(?:(?={seconds})|(?<={whole}))")

    def possible_starts(self, text: str) -> dict[int, list[int]]:
        """For each length, in order, the positions where a spelling of that length may begin."""
        starts: dict[int, list[int]] = {}
        for match in self._first_character.finditer(text):
            start = match.start()
            for opening in {text[start], text[start : start + 2]}:
                for length in self._lengths_by_opening.get(opening, ()):
                    starts.setdefault(length, []).append(start)
        return starts


def _any_of(characters: Iterable[str]) -> str:
    listed = re.escape("".join(set(characters)))
    return f"[{listed}]" if listed else "(?!)"


class Markers:
    def __init__(self, vocabulary: Vocabulary, stripping: Stripping) -> None:
        def of_types(*kinds: TokenType) -> dict[str, int]:
            tokens = vocabulary.tokens
            return {tokens[token]: token for token, kind in vocabulary.types.items() if kind in kinds and tokens[token]}

        self.control = Spellings(of_types(*CONTROL_TYPES))
        self._user_defined = Spellings(of_types(TokenType.USER_DEFINED))
        self._all = Spellings({**self._user_defined.ids, **self.control.ids})
        self._stripping = stripping

    def cut(self, text: str, special: bool, plain_at: Collection[int] = ()) -> Iterator[str | int]:
        """The markers' ids and the stretches of text between them. No control token begins at a `plain_at`."""
        stripping = self._stripping
        position, previous = 0, None
        for start, end, token in [*self._find(text, special, plain_at), (len(text), len(text), None)]:
            stretch = text[position:start]
            if previous in stripping.after:
                stretch = stretch.lstrip(stripping.characters)
            if token in stripping.before:
                stretch = stretch.rstrip(stripping.characters)
            if stretch:
                yield stretch
            if token is not None:
                yield token
            position, previous = end, token

    def may_cut(self, text: str) -> bool:
        """Whether plain text may hold a marker."""
        return bool(self._user_defined.ids and self._find(text, False, ()))

    def beginning(self, text: str, length: int) -> str:
        """Less the white space at its end, if a marker further on might swallow that."""
        return text[:length].rstrip(self._stripping.characters) if self._stripping.before else text[:length]

    def _find(self, text: str, special: bool, plain_at: Collection[int]) -> list[tuple[int, int, int]]:
        """Where markers overlap, the longest wins, then the leftmost."""
        spellings = self._all if special else self._user_defined
        taken = bytearray(len(text))
        found = []
        for length, starts in sorted(spellings.possible_starts(text).items(), reverse=True):
            for start in starts:
                end = start + length
                # Whatever was taken before is at least as long, so it cannot lie strictly inside.
                if end > len(text) or taken[start] or taken[end - 1]:
                    continue
                spelling = text[start:end]
                if spelling in spellings.ids and not (start in plain_at and spelling in self.control.ids):
                    taken[start:end] = b"\1" * length
                    found.append((start, end, spellings.ids[spelling]))
        return sorted(found)
