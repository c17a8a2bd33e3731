"""A tokenizer from `tokenizer.json` and the files beside it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ....errors import ModelFileError, UnsupportedError
from ....formats import record
from ....formats.model_file import ModelFile
from .. import subwords, words
from ..bpe import Encoder, TextEncoder, WordSplitter, rank_by_merges
from ..framing import Framing
from ..markers import Markers, Stripping
from ..tokenizer import Tokenizer
from ..vocabulary import SPACE_MARK, TokenType, Vocabulary, settle_types, text_ids
from ..words import Step
from .side_files import chat_templates, read_json
from .tiktoken_file import tiktoken_description
from .wordpiece_file import configured_normalizer, wordpiece_description

MAX_TOKENS = 1 << 22
MAX_UNUSED_IDS = 1 << 17
_REMEDY = "Pass another tokenizer with --tokenizer."


@record
class JsonTokenizer:
    """What the files say, checked."""

    model: Mapping[str, Any]
    """As in the file, with its `type`."""
    vocabulary: Vocabulary
    ids: dict[str, int]
    """The tokens that text may become."""
    merges: list[str]
    scores: list[float]
    """Unigram's, for every id."""
    normalizers: list[Step]
    pre_tokenizers: list[Step]
    stripping: Stripping
    encoder: Encoder
    templates: dict[str, str]


def tokenizer_from_json(file: ModelFile) -> Tokenizer:
    stored = read_json_tokenizer(file)
    markers = Markers(stored.vocabulary, stored.stripping)
    return Tokenizer(file.name, stored.vocabulary, markers, stored.encoder, stored.templates)


def read_json_tokenizer(file: ModelFile) -> JsonTokenizer:
    description = read_json(file, "tokenizer.json") or tiktoken_description(file) or wordpiece_description(file)
    if not description:
        raise ModelFileError(
            f"{file.name} has no tokenizer.json. Write one with transformers' `save_pretrained`, "
            "or pass another tokenizer with --tokenizer."
        )
    try:
        return _interpret(file, description)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        # Any value in these files can have any type. Using one wrongly is the check.
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelFileError(
            f"tokenizer.json or tokenizer_config.json of {file.name} is damaged ({fault}). "
            "Download it again, or pass another tokenizer with --tokenizer."
        ) from None


def _interpret(file: ModelFile, description: dict[str, Any]) -> JsonTokenizer:
    model = {**description["model"], "type": _kind(description["model"])}
    config = read_json(file, "special_tokens_map.json") | read_json(file, "tokenizer_config.json")
    normalizers = [configured_normalizer(step, config) for step in words.flatten(description.get("normalizer"))]
    pre_tokenizers = words.flatten(description.get("pre_tokenizer"))
    byte_level = any(step["type"] == "ByteLevel" for step in normalizers + pre_tokenizers)
    _check_supported(file, model, byte_level, normalizers + pre_tokenizers)

    is_bpe, is_unigram = model["type"] == "BPE", model["type"] == "Unigram"
    vocab = {text: token for token, (text, _) in enumerate(model["vocab"])} if is_unigram else model["vocab"]
    added = {int(token): entry for token, entry in (config.get("added_tokens_decoder") or {}).items()}
    added = {entry["id"]: entry for entry in description.get("added_tokens") or ()} | added
    ids = vocab | {entry["content"]: token for token, entry in added.items()}
    tokens, stored_types = _token_list(vocab, added)
    if model.get("byte_fallback"):
        byte_ids = (ids.get(f"<0x{byte:02X}>") for byte in range(256))
        stored_types |= {token: TokenType.BYTE for token in byte_ids if token is not None}

    framing = Framing.described(words.flatten(description.get("post_processor")), len(tokens))
    leading = next(iter(framing.before), None) if framing else None
    names = _named_tokens(config, ids)
    unknown_id = model.get("unk_id") if is_unigram else ids.get(model.get("unk_token"))
    if not is_bpe:
        if type(unknown_id) is not int or not 0 <= unknown_id < len(tokens):
            raise ValueError("it has no token for what is unknown")
        names["unk_token"] = unknown_id
    configured_bos = next(_configured_ids(file, "bos_token_id", len(tokens)), None)
    bos_id = next((token for token in (leading, names.get("bos_token"), configured_bos) if token is not None), None)
    ends = list(_configured_ids(file, "eos_token_id", len(tokens)))
    for name, fallback in (("bos_token", bos_id), ("eos_token", ends[0] if ends else None)):
        if name not in config and fallback is not None:
            names[name] = fallback
    if "eos_token" in names:
        ends.append(names["eos_token"])
    asks_for_bos = config.get("add_bos_token")
    adds_bos = bos_id is not None and (asks_for_bos if isinstance(asks_for_bos, bool) else leading is not None)
    trailing = names.get("eos_token") if config.get("add_eos_token") else None

    types, end_ids = settle_types(tokens, ids, stored_types, ends)
    vocabulary = Vocabulary(
        tokens=tokens,
        types=types,
        byte_level=byte_level,
        space_prefix=not byte_level and any(map(_prepends_space, normalizers + pre_tokenizers)),
        bos_id=bos_id,
        adds_bos=adds_bos,
        end_ids=end_ids,
        names=names,
        framing=framing or Framing.around(bos_id if adds_bos else None, trailing),
        suppressed=frozenset(_configured_ids(file, "suppress_tokens", len(tokens))),
    )
    plain = text_ids(vocab if is_bpe else ids, vocabulary)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in (model["merges"] if is_bpe else ())]
    scores = [float(score) for _, score in model["vocab"]] if is_unigram else []
    scores += [0.0] * (len(tokens) - len(scores)) if is_unigram else []
    encoder: Encoder
    if is_bpe:
        split = words.split_by_steps(normalizers, pre_tokenizers)
        encoder = _bpe_encoder(model, split, byte_level, merges, plain, unknown_id)
    else:
        if is_unigram:
            native = subwords.unigram_model(vocabulary, scores, names["unk_token"], bool(model.get("byte_fallback")))
        else:
            prefix, longest_word = wordpiece_settings(model)
            native = subwords.wordpiece_model(plain, names["unk_token"], prefix, longest_word)
            spelled = [text if at in types else subwords.marking_starts(text, prefix) for at, text in enumerate(tokens)]
            vocabulary = replace(vocabulary, tokens=spelled, space_prefix=True)
        normalized = [each["content"] for each in added.values() if each.get("normalized") and each["content"] in plain]
        encoder = subwords.SubwordEncoder(native, normalizers, pre_tokenizers, normalized)
    return JsonTokenizer(
        model=model,
        vocabulary=vocabulary,
        ids=plain,
        merges=merges,
        scores=scores,
        normalizers=normalizers,
        pre_tokenizers=pre_tokenizers,
        stripping=Stripping(
            before=frozenset(token for token, entry in added.items() if entry.get("lstrip")),
            after=frozenset(token for token, entry in added.items() if entry.get("rstrip")),
        ),
        encoder=encoder,
        templates=chat_templates(file, config),
    )


def _bpe_encoder(
    model: Mapping[str, Any],
    split: WordSplitter,
    byte_level: bool,
    merges: list[str],
    ids: dict[str, int],
    unknown_id: int | None,
) -> TextEncoder:
    return TextEncoder(
        split if byte_level else words.also_before_spaces(split, ids),
        rank_by_merges(merges),
        ids,
        whole_words=bool(model.get("ignore_merges")),
        byte_fallback=bool(model.get("byte_fallback")),
        unknown_id=unknown_id,
    )


def wordpiece_settings(model: Mapping[str, Any]) -> tuple[str, int]:
    """What marks the inside of a word, and how long a word may be."""
    prefix = model.get("continuing_subword_prefix", subwords.INSIDE_WORD)
    return prefix, model.get("max_input_chars_per_word", subwords.LONGEST_WORD)


def _kind(model: Mapping[str, Any]) -> str:
    """Early files leave it out."""
    signs = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece"}
    return model.get("type") or next((kind for key, kind in signs.items() if key in model), "unnamed")


def _check_supported(file: ModelFile, model: Mapping[str, Any], byte_level: bool, steps: list[Step]) -> None:
    kind = model["type"]
    marks_spaces = any(step["type"] == "Metaspace" or step.get("content") == SPACE_MARK for step in steps)
    if kind not in ("BPE", "WordPiece", "Unigram"):
        found = f"a {kind} tokenizer"
    elif kind == "BPE" and (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")):
        found = "a BPE tokenizer that marks the inside or end of words"
    elif byte_level if kind == "WordPiece" else not byte_level and not marks_spaces:
        found = f"a {kind} tokenizer of another kind"
    else:
        return
    raise UnsupportedError(
        f"{file.name} has {found}; Seamline reads byte-level and SentencePiece-style BPE, WordPiece and Unigram. "
        f"{_REMEDY}"
    )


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
