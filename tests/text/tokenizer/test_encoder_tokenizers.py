"""WordPiece, Unigram, and the framed inputs of embedders, against transformers on published tokenizers."""

import base64
import json
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given
from text_support import (
    SMOLLM2,
    byte_tokenizer,
    folder_file,
    gguf_file,
    hub_tokenizer,
    mixed_text,
    texts,
    transformers_tokenizer,
)

from seamline.errors import ContextFullError, ModelFileError, OptionError, UnsupportedError
from seamline.formats import open_model
from seamline.text import gguf_tokenizer_metadata, read_tokenizer
from seamline.text.tokenizer.subwords import SubwordEncoder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASED = "google-bert/bert-base-cased"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LARGER = (MULTILINGUAL, "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "cross-encoder/ms-marco-MiniLM-L6-v2")
MODELS = [MINILM, CASED, *(pytest.param(name, marks=pytest.mark.slow) for name in LARGER)]
ODD = ("ÉCOLE", "ﬁ", "Ｆｕｌｌ", "\x00", "\u200b", "\ufffd", "▁", "##", "##ing", "x" * 101, "İ", "\x85")
TEXTS = ["", " ", " Hello ", *(mixed_text(count, ODD, seed=count) for count in (*range(1, 60), 300, 2000))]
PAIRS = [*zip(TEXTS[1:-2], TEXTS[-2:1:-1], strict=True), (TEXTS[-1], TEXTS[5]), (TEXTS[-2], TEXTS[-2])]


def expected(name, inputs, limit=None):
    columns = [list(column) for column in zip(*inputs, strict=True)] if isinstance(inputs[0], tuple) else [inputs]
    theirs = transformers_tokenizer(name)
    encoded = theirs(*columns, truncation=limit is not None, max_length=limit)
    has_types = "token_type_ids" in theirs.model_input_names
    types = encoded["token_type_ids"] if has_types else [[0] * len(ids) for ids in encoded["input_ids"]]
    return list(zip(encoded["input_ids"], types, strict=True))


def through_gguf(file, rows):
    return read_tokenizer(gguf_file({}, gguf_tokenizer_metadata(file, rows)))


@cache
def converted(name):
    return through_gguf(open_model(name, download=False), hub_tokenizer(name).vocab_size + 3)


@pytest.mark.parametrize("read", [hub_tokenizer, converted])
@pytest.mark.parametrize("name", MODELS)
def test_texts_and_pairs_are_framed_and_truncated_as_in_transformers(name, read):
    for inputs in (TEXTS, PAIRS):
        for limit in (None, 16, 33):
            assert read(name)._encode_inputs(inputs, limit) == expected(name, inputs, limit)


@given(texts)
def test_encode_gives_the_ids_within_the_frame(text):
    assert hub_tokenizer(MINILM).encode(text) == expected(MINILM, [text])[0][0][1:-1]


@pytest.mark.parametrize("read", [hub_tokenizer, converted])
@pytest.mark.parametrize("name", MODELS)
def test_a_text_that_spells_a_control_token_stays_text(name, read):
    theirs = transformers_tokenizer(name)
    text = f"a {theirs.sep_token} b{theirs.cls_token}{theirs.pad_token} {theirs.mask_token}"
    ((ids, _),) = read(name)._encode_inputs([text], None)
    assert not set(ids[1:-1]) & set(theirs.all_special_ids)
    assert read(name).encode(f"a{theirs.sep_token}", special=True)[-1] == theirs.sep_token_id


def test_wordpiece_decodes_to_words():
    tokenizer = hub_tokenizer(CASED)
    assert tokenizer.decode(tokenizer.encode("Unbelievably tokenized words")) == "Unbelievably tokenized words"


@pytest.mark.parametrize("name", [MINILM, CASED])
def test_a_vocab_txt_serves_without_a_tokenizer_json(name):
    names = "vocab.txt", "tokenizer_config.json"
    files = {each: Path(hf_hub_download(name, each)).read_text("utf-8") for each in names}
    assert read_tokenizer(folder_file(files))._encode_inputs(PAIRS, 40) == expected(name, PAIRS, 40)


def test_an_added_word_is_found_in_any_case():
    theirs = tokenizers.Tokenizer.from_str(transformers_tokenizer(MINILM).backend_tokenizer.to_str())
    theirs.no_padding()
    theirs.no_truncation()
    theirs.add_tokens(["covid19"])
    ours = read_tokenizer(folder_file({"tokenizer.json": theirs.to_str()}))
    for text in ("the covid19 test", "the COVID19s test"):
        assert ours._encode_inputs([text], None)[0][0] == theirs.encode(text).ids


def small_unigram():
    pieces = [("<s>", 0), ("</s>", 0), ("<unk>", 0), ("▁", -2), ("▁ab", -3), *((each, -4) for each in "ab<>/s")]
    theirs = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    theirs.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    theirs.add_special_tokens(["<s>", "</s>", "<unk>"])
    return theirs


def test_unigram_keeps_spaces_unless_told_and_never_makes_a_control_token():
    theirs = small_unigram()
    file = folder_file({"tokenizer.json": theirs.to_str()})
    for ours in (read_tokenizer(file), through_gguf(file, 11)):
        for text in ("ab  ba zz", " ab ", "ab  a " * 2000):
            assert ours._encode_inputs([text], None)[0][0] == theirs.encode(text).ids
        assert ours.decode(ours.encode("a</s>")) == "a</s>"
        assert 1 not in ours.encode("a</s>")


def test_an_unknown_token_that_a_gguf_does_not_name_is_known_by_its_type():
    keys = {"model": "t5", "tokens": ["<s>", "<pad>", "</s>", "<unk>", "a"], "token_type": [3, 3, 3, 2, 1]}
    assert read_tokenizer(gguf_file(keys)).encode("az") == [4, 3]


def test_a_decoder_gets_the_end_token_that_its_file_appends():
    theirs = tokenizers.Tokenizer.from_str(transformers_tokenizer(SMOLLM2).backend_tokenizer.to_str())
    end = "<|endoftext|>"
    theirs.post_processor = tokenizers.processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 0)])
    file = folder_file({"tokenizer.json": theirs.to_str(), "tokenizer_config.json": {"eos_token": "<|im_end|>"}})
    for ours in (read_tokenizer(file), through_gguf(file, 49152)):
        assert [ids for ids, _ in ours._encode_inputs(TEXTS[:9], None)] == [theirs.encode(t).ids for t in TEXTS[:9]]
        assert ours._encode_inputs(["one two three"], 3)[0][0] == theirs.encode("one two").ids
        assert ours.end_ids >= {0, 2}


@pytest.mark.parametrize("unit", ["word ", "語", ".", "a,"])
def test_a_huge_text_is_read_only_as_far_as_needed(unit, monkeypatch):
    read, encode = [], SubwordEncoder._encode_stretch
    monkeypatch.setattr(SubwordEncoder, "_encode_stretch", lambda *given: read.append(given[1]) or encode(*given))
    tokenizer, text = hub_tokenizer(MINILM), unit * 4_000_000
    assert tokenizer._encode_inputs([text], 8) == expected(MINILM, [text[:200]], 8)
    with pytest.raises(ContextFullError, match=r"Text 1 has at least \d+ tokens, but the model takes 8"):
        tokenizer._encode_inputs(["short", text], 8, truncate=False)
    assert sum(map(len, read)) < 500_000


def test_a_refusal_gives_the_index_and_both_lengths():
    with pytest.raises(ContextFullError, match="document 600 have 7 tokens, but the model takes 6"):
        byte_tokenizer()._encode_inputs([("ab", "cd")] * 600 + [("ab", "cdefg")], 6, truncate=False)
    with pytest.raises(OptionError, match="lone surrogate"):
        hub_tokenizer(MINILM)._encode_inputs(["\ud800"], None)


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"vocab.txt": "[CLS]\n[SEP]\na\n"}, ModelFileError, r"lacks \[UNK\]"),
        (
            {"vocab.txt": "", "tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}},
            UnsupportedError,
            "Japanese",
        ),
    ],
)
def test_a_vocab_txt_that_cannot_serve_is_refused(files, error, message):
    with pytest.raises(error, match=message):
        read_tokenizer(folder_file(files))


@pytest.mark.parametrize("charsmap", [b"\1", b"\xff\xff\xff\xff1234", b"\4\0\0\0abcd\xff"])
def test_a_damaged_charsmap_is_refused(charsmap):
    description = json.loads(small_unigram().to_str())
    keys = gguf_tokenizer_metadata(folder_file({"tokenizer.json": description}), 11)
    description["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    for file in (folder_file({"tokenizer.json": description}), gguf_file({"precompiled_charsmap": [*charsmap]}, keys)):
        with pytest.raises(ModelFileError, match="damaged"):
            read_tokenizer(file)


def test_steps_that_gguf_cannot_express_are_refused():
    description = json.loads(small_unigram().to_str()) | {"normalizer": {"type": "Lowercase"}}
    with pytest.raises(UnsupportedError, match="Lowercase"):
        gguf_tokenizer_metadata(folder_file({"tokenizer.json": description}), 11)
