"""Small tokenizers and model files for the tests of text/."""

import io
import json
import random
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from hypothesis import strategies as st

from seamline.formats import ModelFile, open_model
from seamline.text import Tokenizer, read_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)

FRAGMENTS = [
    *("the", "The", " quick", "HTTPServer", "camelCase", "it's", "WE'LL", "don't", "a/b", "x_y", "naïve", "cafe\u0301"),
    *("привет", "日本語", "한국어", "ไทย", "🦙", "👩‍👩‍👧", "1", "42", "12345", "3.14", "½", "٣٤"),
    *(" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000"),
    *(".", "...", "!?", "(", "//", "+=", "$", "<", "|>", "'", '"', "\\", "—"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def mixed_text(fragments: int, extra: tuple[str, ...] = (), seed: int = 0) -> str:
    return "".join(random.Random(seed).choices([*FRAGMENTS, *extra], k=fragments))


def user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def gguf_file(keys: Mapping[str, Any], others: Mapping[str, Any] | None = None) -> ModelFile:
    """`keys` go under `tokenizer.ggml.`; a value of None leaves the key out."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return ModelFile("test.gguf", "gguf", metadata | dict(others or {}), {}, lambda name: None)


def folder_file(files: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> ModelFile:
    contents = {name: value if isinstance(value, str) else json.dumps(value) for name, value in files.items()}
    return ModelFile("test-folder", "safetensors", config or {}, {}, contents.get)


def byte_keys(markers: Mapping[str, int] | None = None, **keys: Any) -> dict[str, Any]:
    """A byte-level vocabulary with no merges; `markers`, with their types, follow from id 256."""
    markers = markers or {}
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *markers]
    types = [NORMAL] * 256 + list(markers.values())
    return {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": [], **keys}


def byte_tokenizer(markers: Mapping[str, int] | None = None, **keys: Any) -> Tokenizer:
    return read_tokenizer(gguf_file(byte_keys(markers, **keys)))


@cache
def hub_tokenizer(name: str) -> Tokenizer:
    return read_tokenizer(open_model(name, download=False))


@cache
def transformers_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # AutoTokenizer swaps SmolLM2's pre-tokenizer for GPT-2's, and so departs from tokenizer.json and from llama.cpp.
    return (PreTrainedTokenizerFast if name == SMOLLM2 else AutoTokenizer).from_pretrained(name)


@cache
def trained_sentencepiece() -> sentencepiece.SentencePieceProcessor:
    """A model trained with Llama-2's settings. It never saw the llama, which so needs byte tokens."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(mixed_text(40, seed=seed).replace("🦙", " ").replace("\n", " ") for seed in range(100)),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_keys(markers: Mapping[str, int] | None = None, **keys: Any) -> dict[str, Any]:
    """`trained_sentencepiece` as GGUF holds it; `markers` follow from id 700."""
    model, markers = trained_sentencepiece(), markers or {}
    ids = range(model.vocab_size())
    return {
        "model": "llama",
        "tokens": [*map(model.id_to_piece, ids), *markers],
        "scores": [*map(model.get_score, ids), *[-1000.0] * len(markers)],
        "token_type": [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * (len(ids) - 259), *markers.values()],
        **keys,
    }


def sentencepiece_json(keys: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """A SentencePiece vocabulary the way that Llama-2's tokenizer.json holds it: merges in place of scores."""
    ids = {text: token for token, text in enumerate(keys["tokens"])}
    normal = [text for text, kind in zip(ids, keys["token_type"], strict=True) if kind == NORMAL]
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(normal, key=lambda text: -keys["scores"][ids[text]])
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    normalizers = tokenizers.normalizers
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def vectors(vocabulary: Path) -> list[tuple[str, list[int]]]:
    """llama.cpp's test strings for a vocabulary file, with their ids."""
    separator = "\n__ggml_vocab_test__\n"
    cases = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    return [(case, [int(token) for token in line.split()]) for case, line in zip(cases, lines, strict=True)]
