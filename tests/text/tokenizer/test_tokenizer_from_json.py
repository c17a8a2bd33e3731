import json
from unittest.mock import Mock

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from text_support import (
    FRAGMENTS,
    GPT2,
    SMOLLM2,
    folder_file,
    hub_tokenizer,
    mixed_text,
    sentencepiece_json,
    sentencepiece_keys,
    transformers_tokenizer,
    user,
)

from seamline.errors import ModelFileError, OptionError, SeamlineError, SeamlineWarning, UnsupportedError
from seamline.formats import ModelFile, open_model
from seamline.text import gguf_tokenizer_metadata, read_tokenizer
from seamline.text.tokenizer import words

ADDED = ("<|endoftext|>", "<|im_end|>", "<s>", "</s>", "<|user|>", "<left>", "<think>")
marked_texts = st.lists(st.sampled_from([*FRAGMENTS, *ADDED]), max_size=12).map("".join)


@pytest.fixture(scope="module")
def llama_2():
    return json.loads(sentencepiece_json(sentencepiece_keys()).to_str())


def from_files(description, config=None, **files):
    files = {name.replace("_json", ".json").replace("_jinja", ".jinja"): value for name, value in files.items()}
    return folder_file({"tokenizer.json": description, **files}, config)


def through_gguf(file, vocab_size):
    metadata = gguf_tokenizer_metadata(file, vocab_size)
    return read_tokenizer(ModelFile("out.gguf", "gguf", metadata, {}, lambda name: None))


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
@given(marked_texts | st.text(st.characters(categories=["L", "M", "N", "P", "S", "Z"], max_codepoint=0x1FFFF)))
def test_real_tokenizers_equal_transformers(name, text):
    ours, theirs = hub_tokenizer(name), transformers_tokenizer(name)
    ids = theirs.encode(text)
    assert ours.encode(text, add_bos=ours.adds_bos, special=True) == ids
    assert ours.encode(text) == theirs.encode(text, split_special_tokens=True)
    assert ours.decode(ids) == text


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_real_tokenizers_decode_every_token_as_transformers_does(name):
    ours, theirs = hub_tokenizer(name), transformers_tokenizer(name)
    assert ours.vocab_size == len(theirs)
    assert ours.decode(range(len(theirs))) == theirs.backend_tokenizer.decode(range(len(theirs)), False)
    assert ours.bos_id == theirs.bos_token_id
    assert theirs.eos_token_id in ours.end_ids


@pytest.mark.parametrize("character", [" ", "a", "\n"])
def test_a_long_run_of_one_character(character):
    text = character * 100_000
    assert hub_tokenizer(SMOLLM2).encode(text) == transformers_tokenizer(SMOLLM2).backend_tokenizer.encode(text).ids


@pytest.mark.parametrize("spaces", ["normalizer", "first", "always", "never"])
def test_sentencepiece_styles_equal_the_tokenizers_package(spaces):
    theirs = sentencepiece_json(sentencepiece_keys())
    if spaces != "normalizer":
        theirs.normalizer = None
        theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=spaces, split=False)
    added = tokenizers.AddedToken
    theirs.add_special_tokens([added("<|user|>", rstrip=True), added("<left>", lstrip=True)])
    theirs.add_tokens([added("<think>", normalized=False)])
    ours = read_tokenizer(from_files(theirs.to_str()))
    for seed in range(300):
        text = mixed_text(seed % 9, ADDED * 2, seed)
        assert ours.encode(text, special=True) == theirs.encode(text, add_special_tokens=False).ids, text
    assert ours.decode(ours.encode("the the")) == "the the"


def test_bos_and_end_tokens_come_from_the_files_beside(llama_2):
    plain = read_tokenizer(from_files(llama_2))
    assert (plain.adds_bos, plain.bos_id, plain.end_ids) == (True, 1, {2})
    config = {
        "add_bos_token": False,
        "eos_token": {"content": "<|done|>"},
        "added_tokens_decoder": {"702": {"content": "<|done|>", "special": False}},
    }
    generation = {"eos_token_id": [300, 301, 9999]}
    file = from_files(llama_2, {"eos_token_id": 302}, tokenizer_config_json=config, generation_config_json=generation)
    tokenizer = read_tokenizer(file)
    assert (tokenizer.adds_bos, tokenizer.end_ids, tokenizer.vocab_size) == (False, {2, 300, 301, 302, 702}, 703)
    assert tokenizer.render_chat(user(""), template="{{ bos_token }}{{ eos_token }}") == "<s><|done|>"
    assert 702 not in tokenizer.encode("<|done|>")
    assert tokenizer.decode([700, 701]) == ""


def test_where_templates_are_found(llama_2):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    files = {"tokenizer_config_json": {"chat_template": named}}
    for tokenizer in (read_tokenizer(from_files(llama_2, **files)), through_gguf(from_files(llama_2, **files), 700)):
        assert (tokenizer.render_chat(user("")), tokenizer.render_chat(user(""), [{}])) == ("config", "tools")
    files["chat_template_json"] = {"chat_template": "json"}
    assert read_tokenizer(from_files(llama_2, **files)).chat_template == "json"
    assert read_tokenizer(from_files(llama_2, **files, chat_template_jinja="jinja")).chat_template == "jinja"
    assert read_tokenizer(from_files(llama_2, **files, chat_template_jinja="\n")).chat_template == "json"


@pytest.mark.parametrize(
    "default", [("chat_template.jinja", "plain"), ("tokenizer_config.json", '{"chat_template": "plain"}')]
)
def test_a_folders_template_for_tools_is_read(llama_2, default, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(llama_2))
    (tmp_path / default[0]).write_text(default[1])
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools", "utf-8-sig")
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        tokenizer = read_tokenizer(open_model(name))
        assert (tokenizer.render_chat(user("")), tokenizer.render_chat(user(""), [{}])) == ("plain", "tools")


@pytest.mark.parametrize("files", [{"chat_template_json": "{"}, {"tokenizer_config_json": {"chat_template": 5}}])
def test_an_unreadable_template_leaves_the_tokenizer_usable(llama_2, files):
    with pytest.warns(SeamlineWarning, match="no chat template"):
        assert read_tokenizer(from_files(llama_2, **files)).chat_template is None


def test_byte_order_marks_and_crlf_change_nothing(llama_2, tmp_path):
    files = {"tokenizer.json": json.dumps(llama_2, indent=1), "tokenizer_config.json": "{\n}"}
    for name, text in (files | {"chat_template.jinja": "{% if true %}\na\nb{% endif %}\n"}).items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert read_tokenizer(open_model(tmp_path / "tokenizer.json")).render_chat(user("")) == "a\nb"


def test_unusable_files_point_to_the_option(llama_2):
    with pytest.raises(ModelFileError, match=r"no tokenizer\.json.*--tokenizer"):
        read_tokenizer(folder_file({}))
    with pytest.raises(UnsupportedError, match=r"WordLevel.*--tokenizer"):
        read_tokenizer(from_files({"model": {"type": "WordLevel"}}))
    with pytest.raises(ModelFileError, match=r"token ids must be.*--tokenizer"):
        read_tokenizer(from_files(llama_2 | {"added_tokens": [{"id": 2**40, "content": "x"}]}))


@pytest.mark.parametrize(
    "key", ["model", "added_tokens", "normalizer", "pre_tokenizer", "post_processor", "vocab", "merges", "unk_token"]
)
def test_any_value_in_the_description_works_or_is_refused(llama_2, key):
    for value in [None, 5, "x", [], [5], [[1, 2]], {}, {"a": "b"}, {"type": "Novel"}, [{"id": 3, "content": None}]]:
        changed = {key: value} if key in llama_2 else {"model": llama_2["model"] | {key: value}}
        try:
            tokenizer = read_tokenizer(from_files(llama_2 | changed))
        except SeamlineError as error:
            assert "test-folder" in str(error)
        else:
            assert tokenizer.decode(tokenizer.encode("the", special=True)) == "the"


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_byte_level_tokenizers_survive_gguf(name):
    original, text = hub_tokenizer(name), mixed_text(2000, ADDED)
    written = through_gguf(open_model(name, download=False), original.vocab_size + 3)
    assert written.encode(text, special=True) == transformers_tokenizer(name).encode(text)
    assert written.vocab_size == original.vocab_size + 3
    for attribute in ("bos_id", "adds_bos", "end_ids", "chat_template"):
        assert getattr(written, attribute) == getattr(original, attribute)


def test_end_tokens_of_unknown_spelling_survive_gguf(llama_2):
    file = from_files(llama_2, generation_config_json={"eos_token_id": [300, 301, 302]})
    assert through_gguf(file, 700).end_ids == {2, 300, 301, 302}


def test_only_added_tokens_may_lie_past_the_embedding(llama_2):
    image = {"added_tokens_decoder": {"700": {"content": "<image>", "special": True}}}
    assert through_gguf(from_files(llama_2, tokenizer_config_json=image), 700).vocab_size == 700
    with pytest.raises(ModelFileError, match=r"700 tokens.*699 rows"):
        through_gguf(from_files(llama_2), 699)


TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
LETTERS = {"type": "Split", "pattern": {"Regex": "[a-z]+"}, "behavior": "Isolated", "invert": False}
CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA_3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("name", "pattern", "ignore_merges", "split"),
    [
        ("llama-bpe", LLAMA_3, True, {}),
        ("dbrx", LLAMA_3, False, {"behavior": "Removed", "invert": True}),
        ("qwen2", LLAMA_3.replace("{1,3}", ""), False, {}),
        ("gpt-4o", GPT_4O, False, {}),
        ("tekken", GPT_4O.replace("{1,3}", "").replace(f"{CONTRACTIONS}?", ""), True, {}),
    ],
)
def test_published_patterns_are_recognised(name, pattern, ignore_merges, split):
    steps = [LETTERS | {"pattern": {"Regex": pattern}} | split, TO_BYTES]
    description = {
        "normalizer": {"type": "NFC"} if name == "qwen2" else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]], "ignore_merges": ignore_merges},
    }
    metadata = gguf_tokenizer_metadata(from_files(description), 2)
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.ggml.merges"]) == (name, ["a a"])
    assert metadata.get("tokenizer.ggml.normalizer.nfc", False) == (name == "qwen2")


def test_a_callers_own_exception_is_no_fault_of_the_pattern(monkeypatch):
    pipeline = Mock(**{"pre_tokenizer.pre_tokenize_str.side_effect": TimeoutError})
    monkeypatch.setattr(words, "_pipeline", lambda *_: pipeline)
    with pytest.raises(TimeoutError):
        words.split_by_patterns(["a"], [], byte_level=True)("a", True)


def test_a_pattern_that_backtracks_without_end_is_an_error(llama_2):
    steps = [LETTERS | {"pattern": {"Regex": "(a+)+(?!a)b"}}, TO_BYTES]
    tokenizer = read_tokenizer(from_files(llama_2 | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}))
    with pytest.raises(OptionError, match="gave up"):
        tokenizer.encode("a" * 40 + "cb")


@pytest.mark.parametrize(
    ("normalizer", "steps", "part"),
    [
        (None, [LETTERS, TO_BYTES], r"splits by \[a-z\]\+"),
        (None, [TO_BYTES | {"add_prefix_space": True}], "add_prefix_space"),
        ({"type": "Lowercase"}, [TO_BYTES], "Lowercase"),
        ({"type": "NFKC"}, [{"type": "Metaspace", "replacement": "▁"}], "NFKC"),
    ],
)
def test_what_gguf_cannot_express_is_refused(llama_2, normalizer, steps, part):
    changed = {"normalizer": normalizer, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    with pytest.raises(UnsupportedError, match=f"cannot express .*{part}"):
        gguf_tokenizer_metadata(from_files(llama_2 | changed), 700)
