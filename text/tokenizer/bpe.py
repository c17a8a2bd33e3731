"""Plain text to token ids, by joining the best adjacent pair until none is left.

Byte-level BPE and SentencePiece differ only in how they rank a pair. The `tokenizers` package has this loop too, but
building its tables takes a large share of the time to the first token, and for SentencePiece it would first need every
split of every token. Here loading is a dictionary or two, and a cache of words makes up for Python's speed.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Protocol

from .windows import WordSplitter as WordSplitter
from .windows import split_in_windows

PairRank = Callable[[str, str], float | None]
"""How early two adjacent symbols are joined, lowest first; None for never."""

_CACHED_WORDS = 50_000
_LONGEST_CACHED_WORD = 64
_STRIDE = 512
_REVISABLE_SYMBOLS = 256


def rank_by_merges(merges: Sequence[str]) -> PairRank:
    """Each merge is "left right", and the earliest goes first."""
    ranks = dict(zip(merges, range(len(merges)), strict=True))
    return lambda left, right: ranks.get(f"{left} {right}")


def rank_by_scores(ids: Mapping[str, int], scores: Sequence[float]) -> PairRank:
    """Any two symbols that spell a token can be joined, and the best score goes first."""
    return lambda left, right: None if (token := ids.get(left + right)) is None else -scores[token]


def merge(word: str, rank_of: PairRank) -> list[str]:
    """Join the characters of `word`, leftmost first on ties, in O(n log n)."""
    symbols = list(word)  # each symbol stays at the position of its first character; joined ones become empty
    previous = list(range(-1, len(word)))
    queue = [(rank, left, left + 2) for left, rank in enumerate(map(rank_of, word, word[1:])) if rank is not None]
    heapq.heapify(queue)

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < len(word) and (rank := rank_of(symbols[left], symbols[right])) is not None:
            heapq.heappush(queue, (rank, left, right + len(symbols[right])))

    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(symbols[left])
        if left < right < end == right + len(symbols[right]):  # else one of the two has been joined since
            symbols[left] += symbols[right]
            symbols[right] = ""
            previous[end] = left
            offer(previous[left], left)
            offer(left, end)
    return [symbol for symbol in symbols if symbol]


def merge_in_strides(word: str, rank_of: PairRank) -> Iterator[list[str]]:
    """What `merge` gives, for a word of any length.

    Symbols are the result of merging if each two neighbours are. So it is enough to merge each stride together with the
    last few symbols before it, provided that the first of these comes out as it was.
    """
    merged = lru_cache(64)(partial(merge, rank_of=rank_of))  # a long word is often a short one repeated
    symbols: list[str] = []
    for start in range(0, len(word), _STRIDE):
        back = 2
        while True:
            redone = merged("".join(symbols[-back:]) + word[start : start + _STRIDE])
            if back >= len(symbols) or redone[0] == symbols[-back]:
                break
            back *= 2
        symbols[-back:] = redone
        yield symbols[:-_REVISABLE_SYMBOLS]
        del symbols[:-_REVISABLE_SYMBOLS]
    yield symbols


class Encoder(Protocol):
    """Encodes text that holds no markers."""

    def encode(self, text: str, at_start: bool) -> list[int]: ...

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]: ...

    def runs(self, text: str, at_start: bool) -> Iterator[list[int]]: ...


class TextEncoder:
    """The encoder for BPE and SentencePiece."""

    def __init__(
        self,
        split: WordSplitter,
        rank_of: PairRank,
        ids: Mapping[str, int],
        *,
        whole_words: bool = False,
        byte_fallback: bool = False,
        unknown_id: int | None = None,
    ) -> None:
        self._split = split
        self._rank_of = rank_of
        self._ids = ids
        self._whole_words = whole_words
        self._byte_fallback = byte_fallback
        self._unknown = [] if unknown_id is None else [unknown_id]
        self._cache: dict[str, list[int]] = {}

    def encode(self, text: str, at_start: bool) -> list[int]:
        return list(chain.from_iterable(self.runs(text, at_start)))

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text, True) if text else [] for text in texts]

    def runs(self, text: str, at_start: bool) -> Iterator[list[int]]:
        """The ids, some at a time, so that a caller can stop or do something else between."""
        for words in split_in_windows(self._split, text, at_start):
            tokens: list[int] = []
            for word in words:
                encoded = self._cache.get(word)
                if encoded is not None:
                    tokens += encoded
                elif len(word) <= _STRIDE or (self._whole_words and word in self._ids):
                    tokens += self._encode_word(word)
                else:
                    yield tokens
                    yield from map(self._encode_symbols, merge_in_strides(word, self._rank_of))
                    tokens = []
            yield tokens

    def _encode_word(self, word: str) -> list[int]:
        is_whole = self._whole_words and word in self._ids
        tokens = self._encode_symbols([word] if is_whole else merge(word, self._rank_of))
        if len(self._cache) >= _CACHED_WORDS:
            self._cache.clear()
        if len(word) <= _LONGEST_CACHED_WORD:
            self._cache[word] = tokens
        return tokens

    def _encode_symbols(self, symbols: list[str]) -> list[int]:
        tokens = []
        for symbol in symbols:
            if symbol in self._ids:
                tokens.append(self._ids[symbol])
            else:
                tokens += [token for character in symbol for token in self._encode_character(character)]
        return tokens

    def _encode_character(self, character: str) -> list[int]:
        if character in self._ids:
            return [self._ids[character]]
        spellings = [f"<0x{byte:02X}>" for byte in character.encode()]
        if self._byte_fallback and all(spelling in self._ids for spelling in spellings):
            return [self._ids[spelling] for spelling in spellings]
        return self._unknown
