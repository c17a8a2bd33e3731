"""Which tokens a grammar allows next, by llguidance."""

import json
import re
import threading
import time
import weakref
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError, UnsupportedError
from ..grammars.numbers import DigitTokens, NumberLimit
from ..tokenizer.bpe import Encoder
from ..tokenizer.vocabulary import Vocabulary
from ..tool_calls.schemas import llguidance

MAX_SECONDS_PER_TOKEN = 1.0
_KEPT_GRAMMARS = 16
_SPELLED_AHEAD = 512
# llguidance's own are too low for an object of 1,000 optional properties, or a grammar that is read byte by byte.
_LIMITS = {"max_items_in_row": 50_000, "step_max_items": 1_000_000, "step_lexer_fuel": 2_000_000}


class Constraint:
    """The state of one reply within its grammar."""

    def __init__(
        self, matcher: Any, end_ids: Iterable[int], vocab_size: int, numbers: NumberLimit | None, not_json: list[int]
    ) -> None:
        """`not_json` holds a token that free text allows, and JSON never does."""
        self._matcher, self._vocab_size = matcher, vocab_size
        self._end_ids = [token for token in end_ids if token < vocab_size]
        self._numbers, self._not_json = numbers, not_json

    def allowed(self) -> NDArray[np.bool_]:
        """An end token is allowed exactly where the text is complete."""
        bits = np.frombuffer(_mask(self._matcher), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=max(self._vocab_size, 8 * len(bits)), bitorder="little").view(np.bool_)
        allowed[self._end_ids] = self._matcher.is_accepting()
        if self._numbers and not allowed[self._not_json].any():
            self._numbers.narrow(allowed)
        return allowed[: self._vocab_size]

    def advance(self, token: int) -> None:
        if token in self._end_ids:
            return
        self._matcher.consume_token(token)
        self._check()
        if self._numbers and self._matcher.validate_tokens(self._not_json):
            self._numbers.restart()
        elif self._numbers:
            self._numbers.advance(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"The schema or grammar cannot be followed: {_reason(self._matcher)}. Simplify it.")


class GrammarCompiler:
    """One tokenizer's grammars. It is safe to call from several threads."""

    def __init__(self, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self._vocabulary, self._encoder = vocabulary, encoder
        this = weakref.proxy(self)  # a cycle would keep the vocabulary until the next garbage collection
        self._compile = lru_cache(_KEPT_GRAMMARS)(lambda lark: this._new_matcher(lark))
        self._tokenizer: Any = None
        self._building, self._copying = threading.Lock(), threading.Lock()

    def follow(self, constraint: Constraint, said: str) -> None:
        """Take a reply through the text that it goes on from."""
        try:
            for token in self._tokenizer.tokenize_str(said):
                constraint.advance(token)
        except OptionError:
            raise OptionError(
                "The message to continue is not the start of a text that the schema or grammar allows. Correct it."
            ) from None

    def check(self, lark: str) -> None:
        self._compile(lark)

    def start(self, lark: str, vocab_size: int, is_json: bool = True) -> Constraint:
        """`is_json` says that whatever is not free text is JSON, whose numbers are to be bounded."""
        compiled = self._compile(lark)
        with self._copying:
            matcher = compiled.deep_copy()
        numbers = NumberLimit(self._digits) if is_json else None
        return Constraint(matcher, self._vocabulary.end_ids, vocab_size, numbers, self._not_json)

    def _new_matcher(self, lark: str) -> Any:
        library = llguidance()
        if not self._vocabulary.end_ids:
            raise UnsupportedError("This tokenizer has no end token, so it cannot follow a schema. Use --tokenizer.")
        with self._building:
            if self._tokenizer is None:
                spelled = _Spelled(self._vocabulary, self._encoder)
                self._digits = DigitTokens(spelled.tokens)
                self._not_json = spelled.control_character()
                self._tokenizer = library.LLTokenizer(library.TokenizerWrapper(spelled))
        grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
        limits = library.LLParserLimits(**_LIMITS, verbose_errors=False)
        matcher = library.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        # For text without a choice, a mask calls back into Python, where a caller's Ctrl-C would become a panic.
        # Asking for that text commits a matcher to it, which a grammar with `no_forcing` does not survive.
        if not matcher.is_error() and not matcher.deep_copy().compute_ff_bytes():
            _mask(matcher)  # some faults show only here, such as a grammar that matches nothing
        if matcher.is_error():
            raise OptionError(f"The schema or grammar cannot be used: {_reason(matcher)}. Correct or simplify it.")
        return matcher


class _Spelled:
    """A vocabulary as llguidance's `TokenizerWrapper` reads it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self.tokens = [vocabulary.token_bytes(token) for token in range(len(vocabulary.tokens))]
        self.eos_token_id = min(vocabulary.end_ids)
        special = {*filter(vocabulary.is_control, vocabulary.types), *vocabulary.end_ids}
        self.special_token_ids = sorted(special)
        self._ids = {text: token for token, text in enumerate(self.tokens) if text and token not in special}
        self._bytes = {text[0]: token for text, token in self._ids.items() if len(text) == 1}
        # Markers such as `<tool_call>` are text to a grammar, but the model knows them only as one token.
        markers = [self.tokens[token] for token in vocabulary.types if token not in special]
        tags = [re.escape(text) for text in markers if len(text) > 2 and text[:1] in b"<[" and text in self._ids]
        self._tags = re.compile(b"(" + (b"|".join(tags) or b"(?!)") + b")")
        self._encoder = encoder

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that the grammar leaves no choice about. They must spell exactly these bytes.

        Only the first token is used, and a grammar may dictate megabytes, so the rest of a long text goes by bytes.
        """
        head, tokens = text, []
        if len(text) > _SPELLED_AHEAD and self._bytes.keys() >= set(text):
            head = text[: len(text[:_SPELLED_AHEAD].decode(errors="ignore").encode())]  # whole characters
        for index, part in enumerate(self._tags.split(head)):
            tokens += [self._ids[part]] if index % 2 else self._merged(part) or self._longest_first(part)
        return tokens + list(map(self._bytes.__getitem__, text[len(head) :]))

    def control_character(self) -> list[int]:
        """The token of one that is no white space, if the vocabulary has any."""
        return [self._bytes[code] for code in range(9) if code in self._bytes][-1:]

    def _merged(self, text: bytes) -> list[int]:
        # After a line break, SentencePiece puts no space of its own before the text.
        for lead in ("", "\n"):
            tokens = self._encoder.encode(lead + text.decode(errors="replace"), at_start=False)
            for start in range(min(len(tokens), 3 if lead else 1)):
                if b"".join(self.tokens[token] for token in tokens[start:]) == text:
                    return tokens[start:]
        return []

    def _longest_first(self, text: bytes) -> list[int]:
        """For text that the tokenizer would normalise."""
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + 32), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens


def _mask(matcher: Any) -> bytes:
    """Other requests wait for this, so a grammar that is slow once gets no second turn."""
    start = time.thread_time()
    mask: bytes = matcher.compute_bitmask()
    if time.thread_time() - start > MAX_SECONDS_PER_TOKEN:
        raise OptionError(
            f"The schema or grammar needs more than {MAX_SECONDS_PER_TOKEN:g} s for one token. Simplify it."
        )
    return mask


def _reason(matcher: Any) -> str:
    """Without the position in, and the lines of, a grammar that the caller never saw."""
    reason = re.split(r"\n *\d+ \|", matcher.get_error())[0]
    reason = re.sub(r"; try avoiding.*|<non-verbose/>", "", reason)
    reason = " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason).split())
    if reason.startswith("NoExtension"):
        return "it allows no text that this tokenizer can spell"
    return (reason if len(reason) < 300 else f"{reason[:150]} … {reason[-150:]}").rstrip(". ")
