"""Prompts that ask for the middle of a text, laid out as in llama.cpp and in Qwen2.5-Coder's report."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import UnsupportedError
from .tokenizer.tokenizer import Tokenizer, context_full

_SPELLINGS = {
    "pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|plamo:fim_prefix|>",
    "suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|plamo:fim_suffix|>",
    "mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|plamo:fim_middle|>",
    "rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "sep": "<|file_sep|> <|plamo:file_separator|>",
}
_BETWEEN_FILES = "\n\n--- snippet ---\n\n"


class Gap(NamedTuple):
    prefix: str
    suffix: str
    begun: str = ""
    """The start of the middle."""
    other_files: Sequence[tuple[str, str]] = ()
    """Names and texts."""


def infill_prompt(
    tokenizer: Tokenizer, gap: Gap, context: int, reply_tokens: int, suffix_first: bool = False
) -> tuple[list[int], bool]:
    """The ids, and whether they were cut to leave room for the reply. What is farthest from the gap goes first."""
    marks, encode = _marks(tokenizer), tokenizer.encode
    start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    begun = tokenizer._first_ids(gap.begun, context + 1)[len(start) :]
    if (needed := len(start) + 3 + len(begun)) > context:
        raise context_full(f"at least {needed}", context)
    room = max(context - needed - reply_tokens, 0)

    def heading(mark: str, name: str) -> list[int]:
        return [marks[mark], *encode(f"{name}\n")] if mark in marks else []

    others = heading("rep", "myproject")
    for name, text in gap.other_files:
        others += [*(heading("sep", name) or encode(_BETWEEN_FILES)), *encode(text)]
    others += heading("sep", "filename")
    prefix, suffix = encode(gap.prefix), encode(gap.suffix)
    is_cut = len(others) + len(prefix) + len(suffix) > room
    suffix = suffix[: max(room // 4, room - len(prefix))]
    prefix = _last(prefix, room - len(suffix))
    others = _last(others, room - len(suffix) - len(prefix))
    before, after = [marks["pre"], *prefix, *begun], [marks["suf"], *suffix]
    return [*start, *others, *(after + before if suffix_first else before + after), marks["mid"]], is_cut


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]


def _marks(tokenizer: Tokenizer) -> dict[str, int]:
    vocabulary = tokenizer._vocabulary
    ids = vocabulary.markers()
    marks = {role: ids[each] for role, spellings in _SPELLINGS.items() for each in spellings.split() if each in ids}
    marks |= vocabulary.infill_marks
    if not marks.keys() >= {"pre", "suf", "mid"}:
        raise UnsupportedError(
            f"{tokenizer._name} has no tokens for filling in the middle. Use a code model, such as Qwen2.5-Coder."
        )
    return marks
