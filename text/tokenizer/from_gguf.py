"""A tokenizer from the `tokenizer.*` keys of a GGUF."""

import re
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...errors import ModelFileError, SeamlineWarning, UnsupportedError
from ...formats.model_file import ModelFile
from . import pre_tokenizers, subwords, words
from .bpe import Encoder, TextEncoder, rank_by_merges, rank_by_scores
from .framing import Framing
from .markers import Markers, Stripping
from .pre_tokenizers import PreTokenizer
from .tokenizer import Tokenizer
from .vocabulary import SPACE_MARK, TokenType, Vocabulary, settle_types, text_ids

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
NAMED_TOKEN_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # GGUF's own spelling
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_END_KEYS = [f"{name}_token_id" for name in ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
_INFILL_KEYS = {
    **{f"{word}_token_id": word[:3] for word in ("prefix", "suffix", "middle")},  # in older files
    **{f"fim_{role}_token_id": role for role in ("pre", "suf", "mid", "rep", "sep")},
}
_SENTENCEPIECE_NAMES = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_WORDPIECE_NAMES = {"pad_token": 0, "unk_token": 100, "bos_token": 101, "sep_token": 102, "mask_token": 103}
_UNIGRAM_NAMES = {"pad_token": 0, "eos_token": 1, "unk_token": 2}
_REMEDY = "Pass the original model's folder or hub name with --tokenizer."


def tokenizer_from_gguf(file: ModelFile) -> Tokenizer:
    keys = _Keys(file)
    match keys.scalar("model", str):
        case "gpt2":
            vocabulary, encoder = _bpe(keys, _pre_tokenizer(keys))
        case "gemma4":
            vocabulary, encoder = _bpe(keys, pre_tokenizers.BY_NAME["gemma4"])
        case "llama":
            vocabulary, encoder = _sentencepiece(keys)
        case "bert" | "t5" as kind:
            try:
                vocabulary, encoder = _wordpiece(keys) if kind == "bert" else _unigram(keys)
            except ValueError as error:
                raise keys.damaged("*", f"cannot be used: {error}") from None
        case None | "none" | "no_vocab":
            raise ModelFileError(f"{file.name} holds no tokenizer. {_REMEDY}")
        case other:
            raise UnsupportedError(
                f"{file.name} has a tokenizer of kind {other!r}; Seamline reads 'gpt2' and 'gemma4' (BPE), "
                f"'llama' (SentencePiece), 'bert' (WordPiece) and 't5' (Unigram). {_REMEDY}"
            )
    templates = {
        key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": source
        for key, source in file.metadata.items()
        if key.startswith(TEMPLATE_KEY) and isinstance(source, str) and source
    }
    return Tokenizer(file.name, vocabulary, Markers(vocabulary, _stripping(file, vocabulary)), encoder, templates)


class _Keys:
    """The keys under `tokenizer.ggml.`, with their types checked."""

    def __init__(self, file: ModelFile) -> None:
        self.model_name = file.name
        self._metadata = file.metadata

    def has(self, key: str) -> bool:
        return PREFIX + key in self._metadata

    def scalar(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._metadata.get(PREFIX + key)
        if value is not None and not isinstance(value, kind):
            raise self.damaged(key, f"is {reprlib.repr(value)}, not of type {kind.__name__}")
        return default if value is None else value

    def array(self, key: str, kinds: set[type], default: list[Any] | None = None) -> list[Any]:
        """With a `default`, the array is optional and must be as long as it."""
        values = self._metadata.get(PREFIX + key, default)
        if values is None:
            raise self.damaged(key, "is missing")
        if not isinstance(values, list) or not set(map(type, values)) <= kinds:
            raise self.damaged(key, f"is not a list of {' or '.join(sorted(kind.__name__ for kind in kinds))}")
        if default is not None and len(values) != len(default):
            raise self.damaged(key, f"has {len(values)} entries for {len(default)} tokens")
        return values

    def blob(self, key: str) -> bytes:
        """Of an optional array of bytes, signed or not."""
        values = self._metadata.get(PREFIX + key, b"")
        return values if isinstance(values, bytes) else bytes(value & 0xFF for value in self.array(key, {int}))

    def token_ids(self, key: str, count: int) -> list[int]:
        """Of an optional list, those that are tokens."""
        return [token for token in self.array(key, {int}) if 0 <= token < count] if self.has(key) else []

    def token_id(self, key: str, count: int) -> int | None:
        token: int | None = self.scalar(key, int)
        if token is None or 0 <= token < count:
            return token
        if token not in (-1, 2**32 - 1):  # how converters write "none"
            _warn(f"{self.model_name}: {PREFIX}{key} is {token}, but there are {count} tokens; ignoring it.")
        return None

    def damaged(self, key: str, fault: str) -> ModelFileError:
        return ModelFileError(f"The tokenizer of {self.model_name} is damaged: {PREFIX}{key} {fault}. {_REMEDY}")


def _bpe(keys: _Keys, pre: PreTokenizer) -> tuple[Vocabulary, Encoder]:
    space_prefix = not pre.byte_level and keys.scalar("metaspace.prepend_scheme", str) == "first"
    adds_bos = keys.scalar("add_bos_token", bool, pre.adds_bos) or pre.needs_bos
    vocabulary, ids = _vocabulary(keys, {}, space_prefix, adds_bos, byte_level=pre.byte_level)
    nfc = [{"type": "NFC"}] if keys.scalar("normalizer.nfc", bool, False) else []
    split = words.split_by_patterns(pre.patterns, [*nfc, *pre.normalizers], pre.byte_level)
    ranks = rank_by_merges(keys.array("merges", {str}))
    if pre.byte_level:
        return vocabulary, TextEncoder(split, ranks, ids, whole_words=pre.whole_words)
    split = words.also_before_spaces(words.mark_start(split) if vocabulary.space_prefix else split, ids)
    return vocabulary, TextEncoder(split, ranks, ids, byte_fallback=True, unknown_id=vocabulary.names.get("unk_token"))


def _sentencepiece(keys: _Keys) -> tuple[Vocabulary, Encoder]:
    space_prefix, adds_bos = keys.scalar("add_space_prefix", bool, True), keys.scalar("add_bos_token", bool, True)
    vocabulary, ids = _vocabulary(keys, _SENTENCEPIECE_NAMES, space_prefix, adds_bos)
    scores = keys.array("scores", {float, int}, default=[0.0] * len(vocabulary.tokens))
    if min(scores) == max(scores) and any(len(text) > 2 and ids[text] not in vocabulary.types for text in ids):
        _warn(f"{keys.model_name} gives all tokens the same score, so text is split unlike in training. {_REMEDY}")
    split = words.also_before_spaces(words.mark_spaces(vocabulary.space_prefix), ids)
    unknown_id = vocabulary.names.get("unk_token")
    return vocabulary, TextEncoder(split, rank_by_scores(ids, scores), ids, byte_fallback=True, unknown_id=unknown_id)


def _wordpiece(keys: _Keys) -> tuple[Vocabulary, Encoder]:
    vocabulary, ids = _vocabulary(keys, _WORDPIECE_NAMES, space_prefix=True, adds_bos=True)
    framing = Framing.around(vocabulary.bos_id, vocabulary.names.get("sep_token"), second_type=1)
    model = subwords.wordpiece_model(
        {subwords.marking_insides(text): token for text, token in ids.items()}, _unknown_id(keys, vocabulary)
    )
    normalizer, pre_tokenizer = subwords.bert_steps(
        keys.scalar("normalizer.lowercase", bool, True), keys.scalar("normalizer.strip_accents", bool)
    )
    return replace(vocabulary, framing=framing), subwords.SubwordEncoder(model, [normalizer], [pre_tokenizer])


def _unigram(keys: _Keys) -> tuple[Vocabulary, Encoder]:
    space_prefix, adds_bos = keys.scalar("add_space_prefix", bool, False), keys.scalar("add_bos_token", bool, False)
    # XLM-RoBERTa's files may not name the unknown token, and T5's usual id is their `</s>`.
    types = keys.array("token_type", {int}) if keys.has("token_type") else []
    unknown = {"unk_token": types.index(TokenType.UNKNOWN)} if TokenType.UNKNOWN in types else {}
    vocabulary, _ = _vocabulary(keys, _UNIGRAM_NAMES | unknown, space_prefix, adds_bos, adds_eos=True)
    scores = keys.array("scores", {float, int}, default=[0.0] * len(vocabulary.tokens))
    model = subwords.unigram_model(vocabulary, scores, _unknown_id(keys, vocabulary))
    normalizers: list[words.Step] = [{"type": "NFC"}] if keys.scalar("normalizer.nfc", bool, False) else []
    if charsmap := keys.blob("precompiled_charsmap"):
        normalizers.append(subwords.charsmap_step(charsmap))
    merges_spaces = keys.scalar("remove_extra_whitespaces", bool, False)
    scheme = "always" if space_prefix or merges_spaces else "never"
    steps: list[words.Step] = [{"type": "WhitespaceSplit"}] if merges_spaces else []
    steps.append({"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme})
    return vocabulary, subwords.SubwordEncoder(model, normalizers, steps)


def _unknown_id(keys: _Keys, vocabulary: Vocabulary) -> int:
    if "unk_token" not in vocabulary.names:
        raise keys.damaged("unknown_token_id", "is missing")
    return vocabulary.names["unk_token"]


def _pre_tokenizer(keys: _Keys) -> PreTokenizer:
    name = keys.scalar("pre", str) or "default"
    if name not in pre_tokenizers.BY_NAME:
        raise UnsupportedError(
            f"{keys.model_name} names the pre-tokenizer {name[:80]!r}, which is none of llama.cpp's, such as "
            f"llama-bpe or qwen2. {_REMEDY}"
        )
    if name == "default":
        _warn(
            f"{keys.model_name} names no pre-tokenizer, so text is split by a guess and replies may suffer. {_REMEDY}"
        )
    return pre_tokenizers.BY_NAME[name]


def _vocabulary(
    keys: _Keys,
    usual_names: Mapping[str, int],
    space_prefix: bool,
    adds_bos: bool,
    *,
    byte_level: bool = False,
    adds_eos: bool = False,
) -> tuple[Vocabulary, dict[str, int]]:
    """`usual_names` and `adds_eos` hold where the file does not say."""
    tokens = keys.array("tokens", {str})
    count = len(tokens)
    if not count:
        raise keys.damaged("tokens", "is empty")
    numbers = keys.array("token_type", {int}, default=[int(TokenType.NORMAL)] * count)
    not_normal = {int(kind): kind for kind in TokenType if kind != TokenType.NORMAL}
    stored_types = {token: not_normal[number] for token, number in enumerate(numbers) if number in not_normal}

    names = {name: token for name, token in usual_names.items() if token < count}
    names |= {name: token for name, key in NAMED_TOKEN_KEYS.items() if (token := keys.token_id(key, count)) is not None}
    ends = [names.get("eos_token"), *(keys.token_id(key, count) for key in _END_KEYS)]
    ends += keys.token_ids("eos_token_ids", count)  # Ollama's
    ids = dict(zip(tokens, range(count), strict=True))
    types, end_ids = settle_types(tokens, ids, stored_types, [token for token in ends if token is not None])
    before = names.get("bos_token") if adds_bos else None
    after = names.get("eos_token") if keys.scalar("add_eos_token", bool, adds_eos) else None
    # Files of RoBERTa and its kin from before `add_sep_token` only name the token.
    between = names.get("sep_token") if keys.scalar("add_sep_token", bool, after is not None) else None
    vocabulary = Vocabulary(
        tokens=tokens,
        types=types,
        byte_level=byte_level,
        space_prefix=space_prefix,
        bos_id=names.get("bos_token"),
        adds_bos=before is not None,
        end_ids=end_ids,
        names=names,
        framing=Framing.around(before, after, between),
        suppressed=frozenset(keys.token_ids("suppress_tokens", count)),
        infill_marks={role: at for key, role in _INFILL_KEYS.items() if (at := keys.token_id(key, count)) is not None},
    )
    return vocabulary, text_ids(ids, vocabulary)


def _stripping(file: ModelFile, vocabulary: Vocabulary) -> Stripping:
    """Phi-3's markers swallow the white space after them. GGUF has no flag for that, so go by the model's name."""
    if not re.search("phi[-_ ]?3", str(file.metadata.get("general.name")), re.IGNORECASE):
        return Stripping()
    after = {token for token in vocabulary.types if vocabulary.tokens[token] not in ("<unk>", "<s>", "<|endoftext|>")}
    return Stripping(after=frozenset(after), characters=" \t\n\v\f\r")


def _warn(message: str) -> None:
    warnings.warn(message, SeamlineWarning, stacklevel=2)
