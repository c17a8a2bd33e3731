"""Cutting text into words: the units that are merged, and cached, on their own."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import Any

import tokenizers

from ...errors import OptionError
from .bpe import WordSplitter
from .vocabulary import SPACE_MARK

Step = dict[str, Any]
"""A normalizer, pre-tokenizer, post-processor or decoder, as `tokenizer.json` describes it."""

MAX_GROWTH = 1 << 10


def flatten(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    (children,) = (value for value in step.values() if isinstance(value, list))
    return [leaf for child in children for leaf in flatten(child)]


def pipelines(
    normalizers: Sequence[Step], pre_tokenizers: Sequence[Step]
) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
    """The steps in the `tokenizers` package, for a text's start and for the rest. Raises ValueError if it refuses."""
    if prod(map(_growth, [*normalizers, *pre_tokenizers])) > MAX_GROWTH:
        raise ValueError(f"its steps could make a text more than {MAX_GROWTH:,} times as long")
    # The package sees one stretch of text at a time, and would take each for the first.
    later_steps = [
        {**step, "prepend_scheme": "never"} if step.get("prepend_scheme") == "first" else step
        for step in pre_tokenizers
    ]
    return _pipeline(normalizers, pre_tokenizers), _pipeline(normalizers, later_steps)


def split_by_steps(normalizers: Sequence[Step], pre_tokenizers: Sequence[Step]) -> WordSplitter:
    first, later = pipelines(normalizers, pre_tokenizers)

    def split(text: str, at_start: bool) -> list[str]:
        pipeline = first if at_start else later
        with refusal_as(given_up):
            if normalizers:
                text = pipeline.normalizer.normalize_str(text)
            return [word for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizers else [text]

    return split


def split_by_patterns(patterns: Iterable[str], normalizers: Sequence[Step], byte_level: bool) -> WordSplitter:
    return split_by_steps(normalizers, pattern_steps(patterns, byte_level))


def pattern_steps(patterns: Iterable[str], byte_level: bool) -> list[Step]:
    """They cut out the matches of each pattern in turn, and keep what lies between them."""
    steps: list[Step] = [
        {"type": "Split", "pattern": {"Regex": text}, "behavior": "Isolated", "invert": False} for text in patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return [*steps, to_bytes] if byte_level else steps


def mark_spaces(space_prefix: bool) -> WordSplitter:
    """SentencePiece's view: the whole text is one word."""
    prefix = SPACE_MARK if space_prefix else ""
    return lambda text, _: [prefix + text.replace(" ", SPACE_MARK)]


def mark_start(split: WordSplitter) -> WordSplitter:
    """A whole text gets a space before it, unless it has one."""
    return lambda text, at_start: split(f" {text}" if at_start and text[:1] not in f" {SPACE_MARK}" else text, at_start)


def also_before_spaces(split: WordSplitter, tokens: Iterable[str]) -> WordSplitter:
    """Cut SentencePiece text before each space that no token reaches across. That changes no id, but words repeat."""
    spanning = [token for token in tokens if SPACE_MARK in token[1:]]
    bridging = {left for token in spanning for left, right in pairwise(token) if right == SPACE_MARK} | {SPACE_MARK}
    boundary = re.compile(f"(?<![{re.escape(''.join(bridging))}])(?={SPACE_MARK})")
    return lambda text, at_start: [word for part in split(text, at_start) for word in boundary.split(part) if word]


def _pipeline(normalizers: Sequence[Step], pre_tokenizers: Sequence[Step]) -> tokenizers.Tokenizer:
    description = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    with refusal_as(ValueError):
        for step in normalizers:
            if step["type"] == "Precompiled":
                _check_charsmap(base64.b64decode(step["precompiled_charsmap"]))
        pipeline: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    return pipeline


def _check_charsmap(charsmap: bytes) -> None:
    """It begins with the size of its trie, which the package would allocate unchecked."""
    if not 0 < int.from_bytes(charsmap[:4], "little") <= len(charsmap) - 4:
        raise ValueError("its precompiled_charsmap is cut short")


@contextmanager
def refusal_as(error_of: Callable[[BaseException], Exception]) -> Iterator[None]:
    """The package raises Exception itself, unlike a signal handler. Rust's panics cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise error_of(error) from None


def given_up(error: BaseException) -> OptionError:
    return OptionError(
        f"The tokenizer's pattern gave up on this text ({error}). Shorten its longest runs of one character."
    )


def _growth(step: Step) -> int:
    """Steps multiply, so a few lines of JSON could ask for any amount of memory."""
    if step["type"] in ("ByteLevel", "Metaspace", "Precompiled"):
        return 4
    return 1 + len(step.get("content") or step.get("prepend") or "")
