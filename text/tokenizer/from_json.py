"""A tokenizer from `tokenizer.json` and the files beside it."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import ModelFileError, SeamlineWarning, UnsupportedError
from ...formats.folders import TOOL_TEMPLATE
from ...formats.model_file import ModelFile
from . import words
from .bpe import TextEncoder, WordSplitter, rank_by_merges
from .markers import Markers, Stripping
from .side_files import read_json
from .tiktoken_file import tiktoken_description
from .tokenizer import Tokenizer
from .vocabulary import SPACE_MARK, TokenType, Vocabulary, settle_types, text_ids
from .words import Step

MAX_TOKENS = 1 << 22
MAX_UNUSED_IDS = 1 << 17
_REMEDY = "Pass another tokenizer with --tokenizer."


@dataclass(frozen=True)
class JsonTokenizer:
    """What the files say, checked."""

    vocabulary: Vocabulary
    ids: dict[str, int]
    """The tokens that merging may produce."""
    merges: list[str]
    normalizers: list[Step]
    pre_tokenizers: list[Step]
    split: WordSplitter
    stripping: Stripping
    whole_words: bool
    byte_fallback: bool
    unknown_id: int | None
    templates: dict[str, str]


def tokenizer_from_json(file: ModelFile) -> Tokenizer:
    stored = read_json_tokenizer(file)
    encoder = TextEncoder(
        stored.split if stored.vocabulary.byte_level else words.also_before_spaces(stored.split, stored.ids),
        rank_by_merges(stored.merges),
        stored.ids,
        whole_words=stored.whole_words,
        byte_fallback=stored.byte_fallback,
        unknown_id=stored.unknown_id,
    )
    markers = Markers(stored.vocabulary, stored.stripping)
    return Tokenizer(file.name, stored.vocabulary, markers, encoder, stored.templates)


def read_json_tokenizer(file: ModelFile) -> JsonTokenizer:
    description = read_json(file, "tokenizer.json") or tiktoken_description(file)
    if not description:
        raise ModelFileError(
            f"{file.name} has no tokenizer.json. Write one with transformers' `save_pretrained`, "
            "or pass another tokenizer with --tokenizer."
        )
    try:
        return _interpret(file, description)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RecursionError) as error:
        # Any value in these files can have any type. Using one wrongly is the check.
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelFileError(
            f"tokenizer.json or tokenizer_config.json of {file.name} is damaged ({fault}). "
            "Download it again, or pass another tokenizer with --tokenizer."
        ) from None


def _interpret(file: ModelFile, description: dict[str, Any]) -> JsonTokenizer:
    model = description["model"]
    normalizers = words.flatten(description.get("normalizer"))
    pre_tokenizers = words.flatten(description.get("pre_tokenizer"))
    byte_level = any(step["type"] == "ByteLevel" for step in normalizers + pre_tokenizers)
    _check_supported(file, model, byte_level, normalizers + pre_tokenizers)
    config = read_json(file, "special_tokens_map.json") | read_json(file, "tokenizer_config.json")

    added = {int(token): entry for token, entry in (config.get("added_tokens_decoder") or {}).items()}
    added = {entry["id"]: entry for entry in description.get("added_tokens") or ()} | added
    ids = model["vocab"] | {entry["content"]: token for token, entry in added.items()}
    tokens, stored_types = _token_list(model["vocab"], added)
    if model.get("byte_fallback"):
        byte_ids = (ids.get(f"<0x{byte:02X}>") for byte in range(256))
        stored_types |= {token: TokenType.BYTE for token in byte_ids if token is not None}

    leading = _leading_token(description.get("post_processor"), ids)
    names = _named_tokens(config, ids)
    configured_bos = next(_configured_ids(file, "bos_token_id", len(tokens)), None)
    bos_id = next((token for token in (leading, names.get("bos_token"), configured_bos) if token is not None), None)
    ends = list(_configured_ids(file, "eos_token_id", len(tokens)))
    for name, fallback in (("bos_token", bos_id), ("eos_token", ends[0] if ends else None)):
        if name not in config and fallback is not None:
            names[name] = fallback
    if "eos_token" in names:
        ends.append(names["eos_token"])
    asks_for_bos = config.get("add_bos_token")

    types, end_ids = settle_types(tokens, ids, stored_types, ends)
    vocabulary = Vocabulary(
        tokens=tokens,
        types=types,
        byte_level=byte_level,
        space_prefix=not byte_level and any(map(_prepends_space, normalizers + pre_tokenizers)),
        bos_id=bos_id,
        adds_bos=bos_id is not None and (asks_for_bos if isinstance(asks_for_bos, bool) else leading is not None),
        end_ids=end_ids,
        names=names,
        suppressed=frozenset(_configured_ids(file, "suppress_tokens", len(tokens))),
    )
    return JsonTokenizer(
        vocabulary=vocabulary,
        ids=text_ids(model["vocab"], vocabulary),
        merges=[pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
        normalizers=normalizers,
        pre_tokenizers=pre_tokenizers,
        split=words.split_by_steps(normalizers, pre_tokenizers),
        stripping=Stripping(
            before=frozenset(token for token, entry in added.items() if entry.get("lstrip")),
            after=frozenset(token for token, entry in added.items() if entry.get("rstrip")),
        ),
        whole_words=bool(model.get("ignore_merges")),
        byte_fallback=bool(model.get("byte_fallback")),
        unknown_id=ids.get(model.get("unk_token")),
        templates=_templates(file, config),
    )


def _check_supported(file: ModelFile, model: Mapping[str, Any], byte_level: bool, steps: list[Step]) -> None:
    kind = model.get("type") or ("BPE" if "merges" in model else "unnamed")  # early files leave it out
    marks_spaces = any(step["type"] == "Metaspace" or step.get("content") == SPACE_MARK for step in steps)
    if kind != "BPE":
        found = f"a {kind} tokenizer"
    elif model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        found = "a BPE tokenizer that marks the inside or end of words"
    elif not byte_level and not marks_spaces:
        found = "a BPE tokenizer of another kind"
    else:
        return
    raise UnsupportedError(f"{file.name} has {found}; Seamline reads byte-level and SentencePiece-style BPE. {_REMEDY}")


def _token_list(
    vocab: Mapping[str, int], added: Mapping[int, Mapping[str, Any]]
) -> tuple[list[str], dict[int, TokenType]]:
    """The spelling of every id, and the types of the added tokens and of the gaps."""
    if not vocab:
        raise ValueError("the vocabulary is empty")
    spellings = dict(zip(vocab.values(), vocab, strict=True))
    spellings |= {token: entry["content"] for token, entry in added.items()}
    if set(map(type, spellings)) != {int} or min(spellings) < 0 or max(spellings) >= MAX_TOKENS:
        raise ValueError(f"token ids must be whole numbers from 0 to {MAX_TOKENS - 1}")
    every_id = range(max(spellings) + 1)
    if len(every_id) - len(spellings) > MAX_UNUSED_IDS:
        raise ValueError(f"it has {len(spellings):,} tokens, but one has the id {max(spellings):,}")
    gaps = [token for token in every_id if token not in spellings]
    spellings |= {token: f"[PAD{token}]" for token in gaps}
    types = dict.fromkeys(gaps, TokenType.UNUSED) | {token: _added_type(entry) for token, entry in added.items()}
    return [spellings[token] for token in every_id], types


def _added_type(entry: Mapping[str, Any]) -> TokenType:
    # Publishers often leave `special` off their turn markers, which would let a message forge a turn.
    text = entry["content"]
    looks_special = text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>"))
    looks_special = looks_special or text in ("<pad>", "<mask>", "[@BOS@]") or text.startswith("<unused")
    return TokenType.CONTROL if entry.get("special") or looks_special else TokenType.USER_DEFINED


def _prepends_space(step: Step) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Prepend")


def _leading_token(post_processor: Step | None, ids: Mapping[str, int]) -> int | None:
    """The token that the file puts before every text."""
    for step in words.flatten(post_processor):
        if step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            return ids.get(step["single"][0]["SpecialToken"]["id"])
    return None


def _named_tokens(config: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, int]:
    entries = {name: entry for name, entry in config.items() if name.endswith("_token")}
    texts = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
    return {name: ids[text] for name, text in texts.items() if isinstance(text, str) and text in ids}


def _configured_ids(file: ModelFile, key: str, count: int) -> Iterator[int]:
    """The valid ids under `key` in generation_config.json and config.json, which hold one or a list."""
    for config in (read_json(file, "generation_config.json"), file.metadata, file.metadata.get("text_config")):
        value = config.get(key) if isinstance(config, Mapping) else None
        for token in value if isinstance(value, list) else [value]:
            if type(token) is int and 0 <= token < count:
                yield token


def _templates(file: ModelFile, config: Mapping[str, Any]) -> dict[str, str]:
    """Templates by variant name. Trouble with them must not keep the model from completing text."""
    templates: dict[str, str] = {}
    try:
        source = file.read_text("chat_template.jinja")
        if not source or not source.strip():
            source = read_json(file, "chat_template.json").get("chat_template") or config.get("chat_template")
        templates |= {"default": source} if source and isinstance(source, str) else _named_templates(source or [])
        if (tool_use := file.read_text(TOOL_TEMPLATE)) and tool_use.strip():
            templates["tool_use"] = tool_use
    except ModelFileError as error:
        lacking = "chat template for tools" if templates else "chat template"
        warnings.warn(f"{error} Until then, the model has no {lacking}.", SeamlineWarning, stacklevel=2)
    return templates


def _named_templates(entries: Any) -> dict[str, str]:
    if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
        entries = {str(entry.get("name")): entry.get("template") for entry in entries}
    if not isinstance(entries, dict) or not all(isinstance(source, str) for source in entries.values()):
        raise ModelFileError("The stored chat_template is neither text nor a list of named templates. Correct it.")
    return entries
