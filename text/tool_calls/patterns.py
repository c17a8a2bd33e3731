"""Patterns: what a model writes around its words, as text with slots for a call's name, its id and so on."""

import re
from functools import lru_cache
from itertools import takewhile

NAME, ID, INDEX, KEY = "‹name›", "‹id›", "‹index›", "‹key›"
SPACE = r"\s{0,256}+"
"""Every part of a pattern is bounded, so a parser never looks far ahead."""
_SLOTS = {
    NAME: r"([\w.:/-]{1,128})",
    ID: r"[\w.:-]{0,128}",
    INDEX: r"\d{1,9}",
    KEY: r'([^<>"\n\ud800-\udfff]{1,256})',
}
_ATOM = re.compile(r"‹\w+›|<[^<>\s‹]+>|\[/?[A-Z][A-Z_ ]+\]|\w+|.", re.DOTALL)


def atoms(pattern: str) -> list[str]:
    """Slots, markers such as `<tool_call>` or `[ARGS]`, words and single characters."""
    return _ATOM.findall(pattern)


def shown_character(index: int) -> str:
    """What a stream prints for the control token at this index of `shown`: a surrogate, which no text can hold."""
    return chr(0xD800 + index)


def is_shown(character: str) -> bool:
    """Whether it stands for a control token."""
    return "\ud800" <= character <= "\udfff"


def is_marker(atom: str) -> bool:
    return (len(atom) > 1 and atom[0] in "<[") or is_shown(atom[0])


def markers_in(pattern: str) -> list[str]:
    return list(filter(is_marker, atoms(pattern)))


def trigger(pattern: str) -> str:
    """The text by which a pattern is found: its start, up to a marker's end, white space or a slot."""
    start = ""
    for atom in takewhile(lambda atom: not atom.isspace() and atom not in _SLOTS, atoms(pattern.lstrip())):
        start += atom
        if is_marker(atom):
            break
    return start


def opening_start(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest end of `text` that could grow into `stop` begins; `len(text)` if there is none."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


def leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def common_start(first: str, second: str) -> str:
    """In whole atoms."""
    pairs = zip(atoms(first), atoms(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def awaited(source: str) -> str:
    """Marks a part of an expression that a text which is still arriving may stop short of."""
    return f"\1{source}\2"


def exactly(text: str) -> str:
    return "".join(awaited(re.escape(each) if each >= " " else rf"\x{ord(each):02x}") for each in text)


@lru_cache(maxsize=1024)
def expression(pattern: str) -> str:
    """It allows white space before any atom and requires none. Its groups are the names and the keys."""
    solid = (atom for atom in atoms(pattern) if not atom.isspace())
    parts = "".join(SPACE + (awaited(_SLOTS[atom]) if atom in _SLOTS else exactly(atom)) for atom in solid)
    return parts + (awaited(r"(?=[^\w.:/-])") if pattern.rstrip().endswith(NAME) else "")


@lru_cache(maxsize=1024)
def compiled(source: str, is_partial: bool) -> re.Pattern[str]:
    """The partial one also matches a text that ends before the expression does."""
    return re.compile(source.translate({1: "(?:", 2: r"|\Z)"} if is_partial else {1: "", 2: ""}))
