"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from .sampling.keywords import checked_stops
from .tokenizer.tokenizer import Tokenizer
from .tool_calls.patterns import opening_start, shown_character

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class TextStream:
    """The text of one reply. `after` is the raw prompt that the reply continues; a chat reply continues nothing."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], after: Sequence[int] = (), shown: Sequence[int] = ()
    ) -> None:
        self.stopped = False
        """Whether a stop string has appeared. End tokens are the caller's to look for."""
        self.stop_string: str | None = None
        self._vocabulary = tokenizer._vocabulary
        self._stops = checked_stops(stop)
        self._shown = {token: shown_character(index) for index, token in enumerate(shown)}
        # A control token that a stop string spells is held as a character too. Only such stop strings read it.
        spelled = {stop: _control_tokens(tokenizer, stop) for stop in self._stops}
        awaited = {token for tokens in spelled.values() for token in tokens}
        silent = enumerate(awaited - self._shown.keys(), len(shown))
        self._silent = {token: shown_character(index) for index, token in silent}
        self._unprinted = dict.fromkeys(map(ord, self._silent.values()), "")
        characters = self._shown | self._silent
        spellings = {ord(characters[token]): self._vocabulary.tokens[token] for token in awaited}
        self._readings = [
            (stops, table)
            for table, has_tokens in ((self._unprinted, False), (spellings, True))
            if (stops := [stop for stop in self._stops if bool(spelled[stop]) == has_tokens])
        ]
        self._held = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(b"".join(map(self._printed, after[-_LONGEST_CHARACTER:])))  # it may end inside a character
        self._drops_space = self._vocabulary.space_prefix and not any(map(self._printed, after))
        self._tokens, self._types = self._vocabulary.tokens, self._vocabulary.types
        self._ascii_table = self._vocabulary.ascii_table
        self._is_settled = False
        """Whether no character is unfinished and no space is to be dropped."""

    def push(self, token: int) -> str:
        """The text that `token` makes final, which may be none yet."""
        if self.stopped:
            return ""
        # A step has just emptied the caches, so most tokens take a path that calls little.
        is_usual = self._is_settled and token not in self._types and 0 <= token < len(self._tokens)
        if not (is_usual and (piece := self._tokens[token].translate(self._ascii_table)).isascii()):
            piece = self._silent.get(token) or self._decoded(token)
        if not self._stops:
            return piece
        text = self._held + piece
        # The stop string that ends first wins, so that the result does not depend on where tokens are cut.
        found: list[tuple[int, int, str]] = []
        final = len(text)
        for stops, table in self._readings:
            read = text.translate(table) if table else text
            places = range(len(text) + 1) if read == text else _places(text, table)
            found += [(places[at + len(stop) - 1], places[at], stop) for stop in stops if (at := read.find(stop)) >= 0]
            final = min(final, *(places[opening_start(read, stop)] for stop in stops))
        if found:
            self.stopped, (_, final, self.stop_string) = True, min(found)
        self._held = "" if found else text[final:]
        return text[:final].translate(self._unprinted)

    def end_with(self, token: int) -> None:
        """An end token may complete a stop string too."""
        if token in self._silent:
            self._held = self.push(token) + self._held

    def finish(self) -> str:
        """What was held back because it might have begun a stop string. An unfinished character is dropped."""
        text, self._held = self._held, ""
        return text.translate(self._unprinted)

    def _decoded(self, token: int) -> str:
        piece = self._shown.get(token) or self._utf8.decode(self._printed(token))
        if piece and self._drops_space:
            piece, self._drops_space = piece.removeprefix(" "), False
        self._is_settled = not self._drops_space and not self._utf8.getstate()[0]
        return piece

    def _printed(self, token: int) -> bytes:
        if not 0 <= token < len(self._vocabulary.tokens) or self._vocabulary.is_control(token):
            return b""
        return self._vocabulary.token_bytes(token)


def _control_tokens(tokenizer: Tokenizer, stop: str) -> list[int]:
    parts = tokenizer._markers.cut(stop, special=True)
    return [part for part in parts if isinstance(part, int) and tokenizer._vocabulary.is_control(part)]


def _places(text: str, table: dict[int, str]) -> list[int]:
    """For each character of the translated text, and for its end, the place in `text` that it comes from."""
    return [*(place for place, character in enumerate(text) for _ in character.translate(table)), len(text)]
