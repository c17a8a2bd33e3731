"""The byte-level pre-tokenizers that a GGUF can name."""

from dataclasses import dataclass

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

DIGIT = r"\p{N}"
DIGIT_RUN = r"\p{N}+"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]
    """Values of `tokenizer.ggml.pre`. The first is the one that we write."""
    patterns: tuple[str, ...]
    """Applied in turn; each cuts out its matches and keeps the stretches between them."""
    whole_words: bool = False
    """A word that is a token skips merging (`ignore_merges`)."""
    adds_bos: bool = False


GUESS = PreTokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2, DIGIT_RUN, "[0-9][0-9][0-9]"))
PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2",), (GPT2,)),
    PreTokenizer(("smollm", "refact", "starcoder"), (DIGIT, GPT2)),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3"), (_words(_UP_TO_THREE_DIGITS),), whole_words=True, adds_bos=True),
    PreTokenizer(("dbrx", "smaug-bpe"), (_words(_UP_TO_THREE_DIGITS),)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), (_words(DIGIT),)),
    PreTokenizer(("tekken", "pixtral"), (_cased_words(DIGIT),), whole_words=True, adds_bos=True),
    PreTokenizer(("gpt-4o",), (_cased_words(_UP_TO_THREE_DIGITS, f"{_CONTRACTIONS}?"),)),
    GUESS,
)
BY_NAME = {name: entry for entry in PRE_TOKENIZERS for name in entry.names}
