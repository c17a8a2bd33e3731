import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_support import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    byte_keys,
    byte_tokenizer,
    gguf_file,
    sentencepiece_keys,
    texts,
    trained_sentencepiece,
    vectors,
)

from seamline.errors import ModelFileError, OptionError, SeamlineError, SeamlineWarning, UnsupportedError
from seamline.formats import open_model
from seamline.text import read_tokenizer
from seamline.text.tokenizer import bpe as merging


def sentencepiece_tokenizer(markers=None, others=None, **keys):
    return read_tokenizer(gguf_file(sentencepiece_keys(markers, **keys), others))


def spelled(tokenizer, text, **keywords):
    return [tokenizer.decode([token]) for token in tokenizer.encode(text, **keywords)]


@pytest.mark.outside_data
@pytest.mark.parametrize("name", ["gpt-2", "refact", "llama-spm"])
def test_published_vectors(name):
    path = Path(os.environ["SEAMLINE_TEST_DATA"], "vocab", f"ggml-vocab-{name}.gguf")
    tokenizer, cases = read_tokenizer(open_model(path)), vectors(path)
    assert len(cases) == 46
    for text, ids in cases:
        assert (tokenizer.encode(text), tokenizer.decode(ids)) == (ids, text)


@given(texts)
def test_sentencepiece_equals_the_library(text):
    tokenizer, ids = sentencepiece_tokenizer(), trained_sentencepiece().encode(text)
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == text


def test_sentencepiece_spaces_around_markers():
    the = trained_sentencepiece().encode("the")
    tokenizer = sentencepiece_tokenizer({"<|user|>": CONTROL})
    assert tokenizer.encode("the<|user|>the", special=True) == [*the, 700, *the]
    assert tokenizer.decode([*the, 700, *the]) == "the<|user|> the"
    gemma = sentencepiece_tokenizer({"<|user|>": CONTROL, " " * 9: USER_DEFINED}, add_space_prefix=False)
    assert gemma.encode(" the<|user|> the" + " " * 9, special=True) == [*the, 700, *the, 701]
    assert gemma.decode([*the, 701]) == " the" + " " * 9


def test_a_sentencepiece_token_may_reach_across_a_space():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "a▁", "a▁b"]
    keys = {"model": "llama", "tokens": tokens, "scores": [0, 0, 0, 0, 0, 0, -1, -2], "add_space_prefix": False}
    assert read_tokenizer(gguf_file(keys)).encode("a b b?") == [7, 3, 5, 0]


@pytest.mark.parametrize(("name", "swallows"), [("Phi3", True), ("Phi 3 Mini", True), ("Mistral", False)])
def test_phi_3_markers_swallow_the_white_space_after_them(name, swallows):
    tokenizer = sentencepiece_tokenizer({"<|user|>": CONTROL}, {"general.name": name})
    encode = trained_sentencepiece().encode
    assert tokenizer.encode("<|user|>\n the", special=True) == [700, *encode("the" if swallows else "\n the")]
    assert tokenizer.encode("<s>\n", special=True) == [1, *encode("\n")]


def test_token_types():
    markers = {"<c>": CONTROL, "<u>": UNKNOWN, "café": USER_DEFINED, "<n>": UNUSED, "[PAD260]": USER_DEFINED}
    tokenizer = byte_tokenizer(markers)
    text = "".join(markers)
    assert [token for token in tokenizer.encode(text) if token >= 256] == [258]
    assert [token for token in tokenizer.encode(text, special=True) if token >= 256] == [256, 257, 258]
    assert tokenizer.decode(np.arange(256, 261)) == "<c><u>café"


def test_the_longest_marker_is_cut_out_first():
    tokenizer = byte_tokenizer(dict.fromkeys(["ab", "bcd", "]]", "]]]", "^"], USER_DEFINED))
    assert spelled(tokenizer, "abcd ab]]]]]^") == ["a", "bcd", " ", "ab", "]]]", "]]", "^"]


def test_merging_cannot_make_a_control_token():
    tokenizer = byte_tokenizer({"<>": CONTROL}, merges=["< >"], pre="llama-bpe")
    assert spelled(tokenizer, "<>") == ["<", ">"]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("llama-bpe", ["abc"]), ("tekken", ["abc"]), ("pixtral", ["abc"]), ("smaug-bpe", ["a", "b", "c"])],
)
def test_some_pre_tokenizers_take_a_whole_word_and_add_bos(pre, expected):
    tokenizer = byte_tokenizer({"abc": NORMAL, "<s>": CONTROL}, pre=pre, bos_token_id=257)
    assert spelled(tokenizer, "abc") == expected
    assert tokenizer.adds_bos == (len(expected) == 1)


def test_nfc_applies_only_if_the_file_asks():
    assert spelled(byte_tokenizer(**{"normalizer.nfc": True}), "\u212a") == ["K"]
    assert len(byte_tokenizer().encode("\u212a")) == 3


def test_bos_is_added_once_and_only_on_request():
    tokenizer = sentencepiece_tokenizer()
    assert (tokenizer.adds_bos, tokenizer.bos_id) == (True, 1)
    assert not sentencepiece_tokenizer(add_bos_token=False).adds_bos
    assert tokenizer.encode("") == []
    assert tokenizer.encode("", add_bos=True) == tokenizer.encode("<s>", add_bos=True, special=True) == [1]


@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED])
@pytest.mark.parametrize("end", ["<|end|>", "<|eot_id|>", "<end_of_turn>", "<|im_end|>"])
def test_a_turn_may_end_in_another_token_than_eos(end, kind):
    markers = {"[stop]": CONTROL, end: kind, "[turn]": CONTROL, "[other]": CONTROL}
    tokenizer = byte_tokenizer(markers, eos_token_id=256, eot_token_id=258)
    assert tokenizer.end_ids == {256, 257, 258}
    assert 257 not in tokenizer.encode(end)


@pytest.mark.parametrize(("done", "call"), [("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>")])
def test_gpt_oss_and_solar_end_at_a_return_or_a_call_and_not_after_each_message(done, call):
    markers = dict.fromkeys((done, "<|end|>", call), CONTROL)
    tokenizer = byte_tokenizer(markers, eos_token_id=256, eot_token_id=257)
    assert tokenizer.end_ids == {256, 258}
    assert tokenizer.encode("<|end|>", special=True) == [257]


def test_a_closing_tag_is_not_always_an_end():
    assert byte_tokenizer({"</s>": CONTROL}).end_ids == {256}
    assert byte_tokenizer({"</s>": NORMAL}).end_ids == set()  # Qwen
    assert byte_tokenizer({"</s>": USER_DEFINED, "<eos>": CONTROL}).end_ids == {257}  # Gemma


def test_merging_work_grows_in_proportion_to_the_text():
    ranks, asked = merging.rank_by_merges(["a a", "aa aa", "aaaa aaaa"]), []
    symbols = merging.merge("a" * 100_003, lambda left, right: asked.append(None) or ranks(left, right))
    assert symbols == ["a" * 8] * 12_500 + ["aa", "a"]
    assert len(asked) <= 3 * 100_003


def test_doubtful_files_work_with_a_warning():
    with pytest.warns(SeamlineWarning, match=r"no pre-tokenizer.*--tokenizer"):
        assert spelled(byte_tokenizer(pre=None), "a1") == ["a", "1"]
    with pytest.warns(SeamlineWarning, match=r"same score.*--tokenizer"):
        assert sentencepiece_tokenizer(scores=[-1000.0] * 700).vocab_size == 700
    with pytest.warns(SeamlineWarning, match="bos_token_id is 999"):
        assert not byte_tokenizer(bos_token_id=999, add_bos_token=True).adds_bos


@pytest.mark.parametrize(
    ("keys", "error", "fault"),
    [
        ({"pre": "novel"}, UnsupportedError, "'novel'.*qwen2"),
        ({"model": "rwkv"}, UnsupportedError, "'rwkv'"),
        ({"model": None}, ModelFileError, "no tokenizer"),
        ({"tokens": []}, ModelFileError, "tokens is empty"),
        ({"tokens": [1]}, ModelFileError, "tokens is not a list of str"),
        ({"merges": None}, ModelFileError, "merges is missing"),
        ({"token_type": [1]}, ModelFileError, "1 entries for 256 tokens"),
        ({"eos_token_id": "2"}, ModelFileError, "eos_token_id is '2'"),
    ],
)
def test_an_unusable_tokenizer_points_to_the_option(keys, error, fault):
    with pytest.raises(error, match=f"{fault}.*--tokenizer"):
        byte_tokenizer(**keys)


@pytest.mark.filterwarnings("ignore::seamline.errors.SeamlineWarning")
@given(
    st.sampled_from([byte_keys, sentencepiece_keys]),
    st.sampled_from(["model", "pre", "tokens", "token_type", "merges", "scores", "bos_token_id", "add_bos_token"]),
    st.sampled_from([None, "", "x", -5, 1.5, True, [], [""], ["a", "a"], [[1]], [6] * 256, [3] * 700]),
)
def test_any_value_of_a_key_works_or_is_refused(make_keys, key, value):
    try:
        tokenizer = read_tokenizer(gguf_file(make_keys(**{key: value})))
    except SeamlineError as error:
        assert "test.gguf" in str(error)
    else:
        assert isinstance(tokenizer.decode(tokenizer.encode("the 🦙", tokenizer.adds_bos, special=True)), str)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda tokenizer: tokenizer.encode(b"a"), "must be a str"),
        (lambda tokenizer: tokenizer.encode("a", add_bos=True), "no BOS"),
        (lambda tokenizer: tokenizer.encode("\udc80"), "lone surrogate"),
        (lambda tokenizer: tokenizer.decode(5), "list of token ids"),
        (lambda tokenizer: tokenizer.decode([256]), "256 is not a token id.*0 to 255"),
        (lambda tokenizer: tokenizer.decode([-1]), "-1 is not"),
        (lambda tokenizer: tokenizer.decode("a"), "'a' is not"),
    ],
)
def test_bad_arguments(call, fault):
    with pytest.raises(OptionError, match=fault):
        call(byte_tokenizer())
