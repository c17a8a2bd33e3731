"""Splitting a long text into words, a window at a time.

A splitter is native code that holds the interpreter until it returns, and takes some 400 bytes for each character. It
may also respell the text, so the windows overlap, and are fitted together by the lengths of their words.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate

WordSplitter = Callable[[str, bool], list[str]]
"""Cuts text into words, spelled as the vocabulary spells them. The flag says that no marker precedes the text."""

_WINDOW = 1 << 13
_UNSETTLED = 128
"""So much of the end of a window is left to the next, which sees what follows."""
_OVERLAPS = range(3 * _UNSETTLED, 3 * _UNSETTLED + 12)
"""Several, since a pattern that counts digits must be taken up in step."""
_LONGEST_RUN = 1 << 18
"""Patterns look to the end of a run of white space or digits. In a longer one they see only so far."""
_WORD_END, _VISIBLE, _DIGITS = map(re.compile, (r"[^\W\d](?=\W)", r"\S", r"\d*"))


def split_in_windows(split: WordSplitter, text: str, at_start: bool) -> Iterator[list[str]]:
    """The words of `text`, some at a time."""
    if len(text) <= _WINDOW:
        yield split(text, at_start)
        return
    remembered = lru_cache(4)(split)  # text with few tokens for its length repeats itself

    def words_of(start: int, end: int) -> list[str]:
        return remembered(text[start:end], at_start and not start) or [""]

    start = end = repeated = 0
    unfinished: list[str] = []
    while (end := _window_end(text, end)) < len(text):
        words = words_of(start, end)
        first, *later = _parted(_parted(words, _length(words) - _UNSETTLED)[0], repeated)[1]
        unfinished.append(first)
        if later:
            yield ["".join(unfinished), *later[:-1]]
            unfinished = later[-1:]
        ending = _ending(words)
        start = next((end - back for back in _OVERLAPS if _ending(words_of(end - back, end)) == ending), start)
        repeated = _length(words_of(start, end)) - _UNSETTLED
    first, *later = _parted(words_of(start, end), repeated)[1]
    yield ["".join([*unfinished, first]), *later]


def _window_end(text: str, last_end: int) -> int:
    end = last_end + _WINDOW
    found = _WORD_END.search(text, end, end + _WINDOW) or _VISIBLE.search(text, end, end + _LONGEST_RUN)
    if not found:
        return end + _LONGEST_RUN
    end = found.end()
    digits = _DIGITS.match(text, end, end + _LONGEST_RUN)
    return end + (len(digits[0]) % 3 if digits else 0)  # some patterns count thousands from the last digit


def _length(words: list[str]) -> int:
    return sum(map(len, words))


def _ending(words: list[str]) -> list[str]:
    return _parted(words, _length(words) - 2 * _UNSETTLED)[1]


def _parted(words: list[str], offset: int) -> tuple[list[str], list[str]]:
    """The words before and after so many characters. The first after is the rest of the last before, if only ""."""
    ends = list(accumulate(map(len, words)))
    index = min(bisect_left(ends, offset), len(words) - 1)
    word = words[index]
    inside = max(0, offset - ends[index] + len(word))
    return [*words[:index], word[:inside]], [word[inside:], *words[index + 1 :]]
