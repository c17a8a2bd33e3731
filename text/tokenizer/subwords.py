"""WordPiece and Unigram, which the `tokenizers` package runs. Encoders have them, and are given many short texts."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain

import tokenizers

from . import words
from .vocabulary import CONTROL_TYPES, SPACE_MARK, TokenType, Vocabulary
from .words import Step

INSIDE_WORD = "##"
LONGEST_WORD = 100
"""WordPiece takes a longer word for unknown, unless its file says otherwise."""
_STRETCH = 1 << 11
_LONGEST_STRETCH = 1 << 16
_BETWEEN_WORDS = re.compile(r"(?<=\w) ")


def marking_starts(token: str, prefix: str = INSIDE_WORD) -> str:
    """A WordPiece token as GGUF and our vocabulary spell it: like SentencePiece, they mark where a word starts."""
    return token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else SPACE_MARK + token


def marking_insides(token: str) -> str:
    return token[1:] if token.startswith(SPACE_MARK) and token != SPACE_MARK else INSIDE_WORD + token


def bert_steps(lowercase: bool, strip_accents: bool | None) -> tuple[Step, Step]:
    """The normalizer and the pre-tokenizer. Accents go with the case, unless `strip_accents` says."""
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": strip_accents, "lowercase": lowercase}
    return {"type": "BertNormalizer", **flags}, {"type": "BertPreTokenizer"}


def charsmap_step(charsmap: bytes) -> Step:
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}


def wordpiece_model(
    ids: Mapping[str, int], unknown_id: int, prefix: str = INSIDE_WORD, longest_word: int = LONGEST_WORD
) -> tokenizers.models.Model:
    """`ids` are the tokens that text may become. Raises ValueError if the package refuses them."""
    unknown = " unknown"  # no word has a space
    with words.refusal_as(ValueError):
        return tokenizers.models.WordPiece(
            {**ids, unknown: unknown_id},
            unk_token=unknown,
            continuing_subword_prefix=prefix,
            max_input_chars_per_word=longest_word,
        )


def unigram_model(
    vocabulary: Vocabulary, scores: Sequence[float], unknown_id: int, byte_fallback: bool = False
) -> tokenizers.models.Model:
    """Raises ValueError if the package refuses them."""
    pieces = list(zip(vocabulary.tokens, scores, strict=True))
    for token, kind in vocabulary.types.items():
        if kind in (*CONTROL_TYPES, TokenType.UNUSED):
            pieces[token] = (f" {token}", 0.0)  # its place is its id, so it stays, spelled as no word is
    with words.refusal_as(ValueError):
        return tokenizers.models.Unigram(pieces, unknown_id, byte_fallback)


class SubwordEncoder:
    """Encodes text that holds no markers. It is made of a file's parts, so its padding and truncation stay out."""

    def __init__(
        self,
        model: tokenizers.models.Model,
        normalizers: Sequence[Step],
        pre_tokenizers: Sequence[Step],
        normalized_tokens: Sequence[str] = (),
    ) -> None:
        """`normalized_tokens` were added to the vocabulary, and are also found in another case."""
        self._first, self._later = words.pipelines(normalizers, pre_tokenizers)
        self._prepends = any(step["type"] == "Prepend" for step in normalizers)
        for pipeline in (self._first, self._later):
            pipeline.model = model
            if normalized_tokens:
                with words.refusal_as(ValueError):
                    pipeline.add_tokens([tokenizers.AddedToken(text, normalized=True) for text in normalized_tokens])

    def encode(self, text: str, at_start: bool) -> list[int]:
        return list(chain.from_iterable(self.runs(text, at_start)))

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Of short texts, in one native call."""
        with words.refusal_as(words.given_up):
            return [each.ids for each in self._first.encode_batch_fast(list(texts), add_special_tokens=False)]

    def runs(self, text: str, at_start: bool) -> Iterator[list[int]]:
        """The ids, some at a time. No token reaches across a space, so a long text is cut at some."""
        encoded = lru_cache(4)(self._encode_stretch)  # text with few tokens for its length repeats itself
        start = 0
        while start < len(text):
            space = _BETWEEN_WORDS.search(text, start + _STRETCH, start + _LONGEST_STRETCH)
            end = space.start() if space else start + _LONGEST_STRETCH
            yield encoded(text[start:end], at_start and not start)
            start = end + bool(space and self._prepends)

    def _encode_stretch(self, text: str, at_start: bool) -> list[int]:
        with words.refusal_as(words.given_up):
            return list((self._first if at_start else self._later).encode(text, add_special_tokens=False).ids)
