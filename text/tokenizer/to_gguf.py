"""The `tokenizer.*` keys of a GGUF, from the tokenizer files of a safetensors model."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any

from ...errors import ModelFileError, UnsupportedError
from ...formats.model_file import ModelFile
from ..chat.template import ChatTemplate
from . import pre_tokenizers, subwords
from .folders.from_json import JsonTokenizer, read_json_tokenizer, wordpiece_settings
from .from_gguf import NAMED_TOKEN_KEYS, PREFIX, TEMPLATE_KEY
from .vocabulary import SPACE_MARK, TokenType, Vocabulary, settle_types
from .words import Step


class _InexpressibleError(Exception):
    """Names the part of a tokenizer that GGUF has no key for."""


def gguf_tokenizer_metadata(file: ModelFile, vocab_size: int) -> dict[str, Any]:
    """Keys and plain values, with the token list padded to the `vocab_size` rows of the embedding.

    llama.cpp wants ids as uint32, `token_type` as int32 and `scores` as float32.
    """
    if file.container == "gguf":
        return {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    stored = read_json_tokenizer(file)
    vocabulary = stored.vocabulary
    try:
        keys = _token_keys(file, vocabulary, vocab_size)
        match stored.model["type"]:
            case "WordPiece":
                keys |= _wordpiece_keys(stored)
            case "Unigram":
                keys |= _unigram_keys(stored, vocab_size)
            case _:
                keys |= _byte_level_keys(stored) if vocabulary.byte_level else _sentencepiece_keys(stored, vocab_size)
    except _InexpressibleError as part:
        raise UnsupportedError(
            f"The tokenizer of {file.name} cannot be written as GGUF, which cannot express {part}. "
            "Run the model from its folder instead; `quantize` also works at load."
        ) from None
    return {PREFIX + key: value for key, value in keys.items()} | _template_keys(stored.templates)


def gguf_model_name(file: ModelFile) -> str:
    """For `general.name`, from which readers tell whether markers swallow the white space after them."""
    name = os.path.basename(os.path.abspath(file.name))
    stored = read_json_tokenizer(file)
    # Told that a model is Phi-3, llama.cpp looks these up, and fails without them.
    if stored.stripping.after and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(stored.vocabulary.tokens):
        return name if re.search("(?i)phi-?3", name) else f"{name} (Phi-3)"
    return re.sub("(?i)(phi)[-_ ]?3", r"\1.3", name)


def _token_keys(file: ModelFile, vocabulary: Vocabulary, vocab_size: int) -> dict[str, Any]:
    # Added tokens may lie past the embedding, as Gemma-3's image token does in the text-only models.
    if any(token not in vocabulary.types for token in range(vocab_size, len(vocabulary.tokens))):
        raise ModelFileError(
            f"The tokenizer of {file.name} has {len(vocabulary.tokens)} tokens, but its embedding has {vocab_size} "
            "rows. Put the model's own tokenizer files in its folder."
        )
    tokens = vocabulary.tokens[:vocab_size]
    types = [int(vocabulary.types.get(token, TokenType.NORMAL)) for token in range(len(tokens))]
    for token, kind in enumerate(types):
        if kind == TokenType.USER_DEFINED and not vocabulary.byte_level:
            tokens[token] = tokens[token].replace(SPACE_MARK, " ")  # markers are matched before spaces are marked
    padding = range(len(tokens), vocab_size)
    ids = {NAMED_TOKEN_KEYS[name]: token for name, token in vocabulary.names.items() if name in NAMED_TOKEN_KEYS}
    if vocabulary.bos_id is not None:
        ids["bos_token_id"] = vocabulary.bos_id
    framing = vocabulary.framing
    flags: dict[str, Any] = {}
    if framing.after:
        if len(framing.before) > 1 or len(framing.after) > 1:
            raise _InexpressibleError("more than one token on either side of a text")
        ids["eos_token_id"] = framing.after[0]
        flags = {"add_eos_token": True, "add_sep_token": len(framing.between) > 1}
        if framing.between:
            ids["seperator_token_id"] = framing.between[-1]
    if isinstance(type_count := file.metadata.get("type_vocab_size"), int):
        flags |= {"token_type_count": type_count}
    ids |= _end_keys(vocabulary, ids.get("eos_token_id"))
    return {
        "tokens": tokens + [f"[PAD{token}]" for token in padding],
        "token_type": types + [int(TokenType.UNUSED)] * len(padding),
        "add_bos_token": vocabulary.adds_bos,
        **flags,
        **({"suppress_tokens": sorted(vocabulary.suppressed)} if vocabulary.suppressed else {}),
        **{key: token for key, token in ids.items() if token < vocab_size},
    }


def _end_keys(vocabulary: Vocabulary, eos_id: int | None) -> dict[str, int]:
    """Keys for the end tokens that a reader would not know by their spelling. GGUF has room for two."""
    ids = {vocabulary.tokens[token]: token for token in vocabulary.end_ids}
    _, recognised = settle_types(vocabulary.tokens, ids, vocabulary.types, [])
    return dict(zip(("eot_token_id", "eom_token_id"), sorted(vocabulary.end_ids - recognised - {eos_id}), strict=False))


def _template_keys(templates: Mapping[str, str]) -> dict[str, Any]:
    sources = {re.sub("[^A-Za-z0-9]", "_", name): ChatTemplate(source).source for name, source in templates.items()}
    keys: dict[str, Any] = {TEMPLATE_KEY: sources.pop("default")} if "default" in sources else {}
    if sources:
        keys["tokenizer.chat_templates"] = list(sources)
    return keys | {f"{TEMPLATE_KEY}.{name}": source for name, source in sources.items()}


def _byte_level_keys(stored: JsonTokenizer) -> dict[str, Any]:
    for step in stored.normalizers:
        if step["type"] != "NFC":
            raise _InexpressibleError(f"its {step['type']} normalizer")
    patterns = tuple(pattern for step in stored.pre_tokenizers for pattern in _patterns(step))
    known = [entry for entry in pre_tokenizers.PRE_TOKENIZERS if entry.byte_level and not entry.normalizers]
    alike = [entry for entry in known if patterns in (entry.patterns, entry.published)]
    if not alike:
        raise _InexpressibleError(f"its pre-tokenizer, which splits by {' and then '.join(patterns) or 'nothing'}")
    # Where no name has both the patterns and the flag, llama.cpp's converter also goes by the patterns.
    # Of equals the first counts, which more releases of llama.cpp know.
    best = max(alike, key=lambda entry: entry.whole_words == bool(stored.model.get("ignore_merges")))
    keys: dict[str, Any] = {"model": "gpt2", "pre": best.names.split()[0], "merges": stored.merges}
    return keys | ({"normalizer.nfc": True} if stored.normalizers else {})


def _patterns(step: Step) -> list[str]:
    """A pre-tokenizer step as the patterns whose matches it cuts out."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [pre_tokenizers.GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": individual}:
            return [pre_tokenizers.DIGIT if individual else pre_tokenizers.DIGIT_RUN]
        # Keeping only the matches is the same, as the known word patterns match every character.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),
        ):
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise _InexpressibleError(f"its pre-tokenizer step {step}")


def _sentencepiece_keys(stored: JsonTokenizer, vocab_size: int) -> dict[str, Any]:
    if not stored.model.get("byte_fallback"):
        raise _InexpressibleError("SentencePiece without byte tokens")
    for step in stored.normalizers + stored.pre_tokenizers:
        match step:
            case (
                {"type": "Prepend", "prepend": "▁"}
                | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
                | {"type": "Metaspace", "replacement": "▁"}
                | {"type": "Split", "pattern": {"String": " "}}  # Gemma's, which finds no space left to split at
            ):
                continue
        raise _InexpressibleError(f"its step {step}")
    return {
        "model": "llama",
        "pre": "default",
        "scores": _scores(stored, vocab_size),
        "add_space_prefix": stored.vocabulary.space_prefix,
    }


def _scores(stored: JsonTokenizer, vocab_size: int) -> list[float]:
    """Scores under which SentencePiece joins pairs in the order of the merges."""
    products = dict.fromkeys(merge.replace(" ", "") for merge in stored.merges)
    ranks = {stored.ids[text]: rank for rank, text in enumerate(products) if text in stored.ids}
    return [-float(ranks.get(token, len(products))) for token in range(vocab_size)]


def _wordpiece_keys(stored: JsonTokenizer) -> dict[str, Any]:
    steps = stored.normalizers + stored.pre_tokenizers
    flags = stored.normalizers[0] if stored.normalizers else {}
    lowercase, strip_accents = bool(flags.get("lowercase")), flags.get("strip_accents")
    if tuple(steps) != subwords.bert_steps(lowercase, strip_accents):
        raise _InexpressibleError(f"WordPiece with steps other than BERT's: {steps}")
    if wordpiece_settings(stored.model)[1] != subwords.LONGEST_WORD:
        raise _InexpressibleError("its max_input_chars_per_word")
    if not (stored.vocabulary.framing.before and stored.vocabulary.framing.after):
        raise _InexpressibleError("WordPiece without a token on each side of a text")
    return {
        "model": "bert",
        "pre": "default",
        "add_eos_token": False,  # the separator ends a text
        "add_sep_token": True,
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def _unigram_keys(stored: JsonTokenizer, vocab_size: int) -> dict[str, Any]:
    if stored.model.get("byte_fallback"):
        raise _InexpressibleError("Unigram with byte tokens")
    keys = {
        "model": "t5",
        "pre": "default",
        "scores": (stored.scores + [0.0] * vocab_size)[:vocab_size],
        "add_eos_token": bool(stored.vocabulary.framing.after),
        "add_space_prefix": stored.vocabulary.space_prefix,
        "remove_extra_whitespaces": False,
    }
    for step in stored.normalizers + stored.pre_tokenizers:
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
                keys["precompiled_charsmap"] = base64.b64decode(charsmap)
            case {"type": "NFC"}:
                keys["normalizer.nfc"] = True
            case {"type": "WhitespaceSplit" | "Strip"} | {
                "type": "Replace",
                "pattern": {"Regex": " {2,}"},
                "content": " " | "▁",
            }:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "replacement": "▁"}:
                pass
            case _:
                raise _InexpressibleError(f"its step {step}")
    return keys
