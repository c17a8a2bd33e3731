import base64
from functools import cache

import pytest
from text_support import GPT2, folder_file, gguf_file, hub_tokenizer, mixed_text, user
from transformers.convert_slow_tokenizer import TikTokenConverter

from seamline.errors import ModelFileError, UnsupportedError
from seamline.text import gguf_tokenizer_metadata, read_tokenizer

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{a}{LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")]
PUBLISHED = "|".join([r"[\p{Han}]+", *WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
TEXT = mixed_text(3000, ("iPhone", " McDonald", "漢a"))
RANKS, END = 50_000, 50_002
CONFIG = {
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {str(RANKS): {"content": "[EOS]", "special": True}, str(END): {"content": "<|im_end|>"}},
    "eos_token": "[EOS]",
    "chat_template": "{{ messages[0].content }}<|im_end|>",
}


@cache
def ranks():
    """GPT-2's ids are in the order of its merges."""
    vocabulary = hub_tokenizer(GPT2)._vocabulary
    return {vocabulary.token_bytes(token): token for token in range(RANKS)}


def kimi(config=CONFIG, more=""):
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks().items())
    return folder_file({"tiktoken.model": lines + more, "tokenizer_config.json": config})


def test_it_encodes_as_transformers_conversion_does_and_so_does_its_gguf(monkeypatch):
    monkeypatch.setattr(TikTokenConverter, "load_tiktoken_bpe", staticmethod(lambda _: ranks()))
    expected = TikTokenConverter(pattern=PUBLISHED).converted().encode(TEXT).ids
    keys = gguf_tokenizer_metadata(kimi(), END + 1)
    assert keys["tokenizer.ggml.pre"] == "kimi-k2"
    for tokenizer in map(read_tokenizer, (kimi(), gguf_file({}, keys))):
        assert tokenizer.encode_chat(user(TEXT)) == [*expected, END]
        assert tokenizer.decode(expected) == TEXT
        assert tokenizer.end_ids == {RANKS, END}


def test_another_models_file_is_refused_for_want_of_its_pattern():
    with pytest.raises(UnsupportedError, match="split pattern is unknown"):
        read_tokenizer(kimi({}))


@pytest.mark.parametrize("line", ["YQ==", "Y!== 7", "YQ== seven", "YWFh" * 400 + " 7"], ids=len)
def test_a_damaged_line_is_named(line):
    with pytest.raises(ModelFileError, match=f"line {RANKS + 1} is not a token"):
        read_tokenizer(kimi(more=line))
