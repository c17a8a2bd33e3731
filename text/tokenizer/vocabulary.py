"""What a tokenizer knows about each token, whichever container it came from."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import field
from enum import IntEnum

from ...formats import record
from .framing import Framing

SPACE_MARK = "▁"
"""How SentencePiece spells a space."""


class TokenType(IntEnum):
    """GGUF's numbering."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


CONTROL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL)
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_PADDING_TOKEN = re.compile(r"\[PAD\d+\]")

_END_SPELLINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),  # Llama-3
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "<|eot|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
    *("<turn|>", "<|tool_response>"),  # Gemma 4, which opens the response to its own call
)
_REPLY_ENDS = (("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>"))
"""With such a pair, as gpt-oss and Solar Open have, `<|end|>` closes one of a reply's several messages."""
# These can be ordinary text, as `</s>` is to Qwen, so they end generation only where the file sets them apart.
_AMBIGUOUS_END_SPELLINGS = (
    *("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>"),  # fill in the middle: padding, and the next repository or file
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>", "<|file_sep|>"),
)
END_SPELLINGS = (*_END_SPELLINGS, *(end for pair in _REPLY_ENDS for end in pair), "</s>", "<eos>")
"""What ends a turn in some model's template."""


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(visible))
    return {byte: byte for byte in visible} | {0x100 + index: byte for index, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_alphabet()
_ASCII_OF_CHARACTER = "".join(chr(_BYTE_OF_CHARACTER.get(code, 0xFF)) for code in range(max(_BYTE_OF_CHARACTER) + 1))
_ASCII_OF_SENTENCEPIECE = {ord(SPACE_MARK): " "}
_CHARACTER_OF_BYTE = {byte: character for character, byte in _BYTE_OF_CHARACTER.items()}


def spelled_in_bytes(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTER_OF_BYTE)


@record
class Vocabulary:
    tokens: list[str]
    types: Mapping[int, TokenType]
    """The type of every token that is not normal."""
    byte_level: bool
    """Whether normal tokens are in the byte-level alphabet, rather than SentencePiece's text."""
    space_prefix: bool
    """Whether encoding puts a space before the text, which decoding must take off again."""
    bos_id: int | None
    adds_bos: bool
    end_ids: frozenset[int]
    names: Mapping[str, int]
    """The tokens that templates know by name, such as `eos_token`."""
    framing: Framing
    suppressed: frozenset[int] = frozenset()
    """The publisher's `suppress_tokens`, which are never to be drawn."""
    infill_marks: Mapping[str, int] = field(default_factory=dict)
    """Those that the file names, by GGUF's words for them: `pre`, `suf`, `mid`, `rep` and `sep`."""

    def token_bytes(self, token: int) -> bytes:
        text = self.tokens[token]
        match self.types.get(token, TokenType.NORMAL):
            case TokenType.UNUSED:
                return b""
            case TokenType.BYTE if _BYTE_TOKEN.fullmatch(text):
                return bytes.fromhex(text[3:5])
            case TokenType.NORMAL | TokenType.USER_DEFINED if not self.byte_level:
                text = text.replace(SPACE_MARK, " ")
            case TokenType.NORMAL if all(ord(character) in _BYTE_OF_CHARACTER for character in text):
                return text.translate(_BYTE_OF_CHARACTER).encode("latin-1")
        return text.encode(errors="replace")

    @property
    def ascii_table(self) -> str | dict[int, str]:
        """For `str.translate`. If it turns a normal token into ASCII, that is the token's text."""
        return _ASCII_OF_CHARACTER if self.byte_level else _ASCII_OF_SENTENCEPIECE

    def markers(self) -> dict[str, int]:
        """The ids of the control tokens, and of the others that were added to the vocabulary."""
        kinds = TokenType.CONTROL, TokenType.USER_DEFINED
        return {self.tokens[token]: token for token, kind in self.types.items() if kind in kinds}

    def is_control(self, token: int) -> bool:
        return self.types.get(token) in CONTROL_TYPES


def settle_types(
    tokens: list[str], ids: Mapping[str, int], stored_types: Mapping[int, TokenType], stored_ends: Iterable[int]
) -> tuple[dict[int, TokenType], frozenset[int]]:
    """Mend the types that converters get wrong, and find every token that ends generation."""
    unused = TokenType.UNUSED
    types = {
        token: unused if kind is unused or _PADDING_TOKEN.fullmatch(tokens[token]) else kind
        for token, kind in stored_types.items()
    }
    spelled = {ids[text] for text in _END_SPELLINGS if text in ids}
    spelled |= {ids[text] for text in _AMBIGUOUS_END_SPELLINGS if ids.get(text) in types}
    if "<eos>" in ids and types.get(ids.get("</s>", -1)) == TokenType.USER_DEFINED:
        spelled.discard(ids["</s>"])  # Gemma's is the HTML tag
    reply_ends = {ids[text] for pair in _REPLY_ENDS if ids.keys() >= set(pair) for text in pair}
    spelled |= reply_ends
    types |= {token: TokenType.CONTROL for token in spelled if types.get(token) not in CONTROL_TYPES}
    ends = frozenset(spelled.union(stored_ends))
    return types, ends - {ids.get("<|end|>")} if reply_ends else ends


def text_ids(ids: dict[str, int], vocabulary: Vocabulary) -> dict[str, int]:
    """The part of `ids` that merging may produce: plain text must never turn into a control token."""
    ids, tokens, barred = ids.copy(), vocabulary.tokens, (TokenType.UNUSED, *CONTROL_TYPES)
    for token, kind in vocabulary.types.items():
        if kind in barred and ids.get(tokens[token]) == token:
            del ids[tokens[token]]
    return ids
