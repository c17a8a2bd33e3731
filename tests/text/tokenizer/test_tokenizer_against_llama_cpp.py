import json
import re
import shutil
import subprocess
from functools import cache

import gguf
import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from text_support import (
    CONTROL,
    SMOLLM2,
    USER_DEFINED,
    folder_file,
    mixed_text,
    sentencepiece_json,
    transformers_tokenizer,
    user,
    vectors,
)

from seamline.benchmarks import llama_cpp
from seamline.errors import SeamlineError
from seamline.formats import open_model
from seamline.text import gguf_tokenizer_metadata, read_tokenizer
from seamline.text.tokenizer import pre_tokenizers

pytestmark = pytest.mark.programs

RARE_FRAGMENTS = (*"`/~。，\u200d", "1234567", "カナ", "[\u200c", "IMGIMGABZ", "<sentinel:1>", " " * 9)
WITH_VECTORS = (
    "llama-bpe qwen2 qwen35 refact starcoder gpt-2 llama-spm phi-3 deepseek-coder deepseek-llm falcon mpt command-r "
    "gemma-4"
)
PHI_3_MARKERS = ("<|user|>", "<|assistant|>", "<|end|>", "<|endoftext|>", "<s>", "</s>", "<unk>")


def vocabulary_path(name):
    return llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"


def tokenizer_keys(path):
    return {key: value for key, value in open_model(path).metadata.items() if key.startswith("tokenizer.")}


def llama_tokenize(path, text, special=True):
    command = [llama_cpp.program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
    flags = [] if special else ["--no-parse-special"]
    return json.loads(subprocess.run(command + flags, input=text.encode(), capture_output=True, check=True).stdout)


def write_vocabulary(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
            continue
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def encoded(path, text, special=True):
    tokenizer = read_tokenizer(open_model(path))
    return tokenizer.encode(text, add_bos=tokenizer.adds_bos, special=special)


@cache
def sensitive_keys(byte_level):
    """A vocabulary trained without any splitting, so that a cut in the wrong place changes the ids."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    if byte_level:
        trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        trained.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        trained.pre_tokenizer = tokenizers.pre_tokenizers.Split("\n", "contiguous")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=6000,
        special_tokens=["<|begin|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet()
        if byte_level
        else [" ", *"abcdefghijklmnopqrstuvwxyz"],
        show_progress=False,
    )
    trained.train_from_iterator((mixed_text(2, RARE_FRAGMENTS, seed) for seed in range(20_000)), trainer)
    model = json.loads(trained.to_str())["model"]
    keys = {
        "model": "gpt2",
        "tokens": list(model["vocab"]),
        "token_type": [CONTROL] + [1] * (len(model["vocab"]) - 1),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 0,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("name", WITH_VECTORS.split())
def test_vectors_of_llama_cpp(name):
    tokenizer, cases = read_tokenizer(open_model(vocabulary_path(name))), vectors(vocabulary_path(name))
    assert len(cases) > 40
    for text, ids in cases:
        assert (tokenizer.encode(text), tokenizer.decode(ids)) == (ids, text)


def test_each_pre_tokenizer_of_llama_cpp_is_known():
    source = (llama_cpp.source() / "src" / "llama-vocab.cpp").read_text("utf-8", "replace")
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', source)) == set(pre_tokenizers.BY_NAME)


@pytest.mark.filterwarnings("ignore:.*names no pre-tokenizer")
@pytest.mark.parametrize("pre", pre_tokenizers.BY_NAME)
def test_each_pre_tokenizer_equals_llama_tokenize(pre, tmp_path):
    entry = pre_tokenizers.BY_NAME[pre]
    keys = sensitive_keys(entry.byte_level) | {"tokenizer.ggml.pre": pre}
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    text = mixed_text(5000, ("<|begin|>", *RARE_FRAGMENTS))
    # llama.cpp approximates patterns: it knows only ASCII's case, and no class of its holds a wide space.
    if "Lu" in "".join(entry.patterns):
        text = re.sub(r"([^\x00-\x7f])(?=[^\W\d_])|(?<=[^\W\d_])(?=[^\x00-\x7f])", r"\1.", text)
    if pre in ("tiny_aya", "cohere2moe", "youtu", "flint", "kimi-k2"):  # for these it knows no case at all
        text = text.lower()
    if pre == "kimi-k2":  # nor that a word may hold marks
        text = text.replace("\u0301", "")
    if pre in ("deepseek-llm", "deepseek-coder"):
        text = text.replace("\u3000", " ")
    if pre == "whitespace":  # it aborts on a longer run
        text = " ".join(text.split())
    assert encoded(path, text) == llama_tokenize(path, text)


@pytest.mark.parametrize("scheme", ["first", "never"])
def test_bpe_over_characters_equals_llama_tokenize(scheme, tmp_path):
    keys = tokenizer_keys(vocabulary_path("gemma-4")) | {"tokenizer.ggml.metaspace.prepend_scheme": scheme}
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    text = "a" + mixed_text(2000, ("<bos>",)) + "".join("x" + "\n" * length for length in range(40))
    assert encoded(path, text) == llama_tokenize(path, text)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", ["phi-3", "llama-spm"])
def test_sentencepiece_markers_equal_llama_tokenize(name, special):
    path, text = vocabulary_path(name), "a" + mixed_text(3000, PHI_3_MARKERS * 2)
    assert encoded(path, text, special) == llama_tokenize(path, text, special)


def test_smollm2_from_the_converter_equals_transformers():
    ours, theirs = read_tokenizer(open_model(llama_cpp.smollm2_gguf("Q8_0"))), transformers_tokenizer(SMOLLM2)
    messages = user(mixed_text(2000))
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_we_write_the_keys_that_the_converter_writes(tmp_path):
    converted = llama_cpp.smollm2_gguf("Q8_0")
    ours, theirs = gguf_tokenizer_metadata(open_model(SMOLLM2, download=False), 49152), tokenizer_keys(converted)
    assert [key for key in ours if ours[key] != theirs[key]] == []
    text = mixed_text(3000, ("<|im_start|>", "<|im_end|>"))
    assert llama_tokenize(write_vocabulary(tmp_path / "ours.gguf", ours), text) == llama_tokenize(converted, text)


def test_scores_made_from_merges_tokenize_like_llama_2s_own(tmp_path):
    original = vocabulary_path("llama-spm")
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in tokenizer_keys(original).items()}
    file = folder_file({"tokenizer.json": sentencepiece_json(keys).to_str()}, {"eos_token_id": 2})
    written = write_vocabulary(tmp_path / "ours.gguf", gguf_tokenizer_metadata(file, 32064))
    prose = (llama_cpp.source() / "README.md").read_text("utf-8")
    text = prose + mixed_text(3000, ("<s>", "</s>")) + "".join("x" + " " * length for length in range(70))
    assert llama_tokenize(written, text) == llama_tokenize(original, text)


def test_gemma_4_chats_and_ends_alike_from_either_container(tmp_path):
    original, keys = vocabulary_path("gemma-4"), tokenizer_keys(vocabulary_path("gemma-4"))
    tokens, types, merges = (keys[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges"))
    theirs = transformers.GemmaTokenizer(
        {text: token for token, text in enumerate(tokens)},
        [tuple(merge.split(" ")) for merge in merges],
        extra_special_tokens=[
            text for text, kind in zip(tokens, types, strict=True) if kind in (CONTROL, USER_DEFINED)
        ],
        chat_template=keys["tokenizer.chat_template"],
    )
    files = {"tokenizer.json": theirs.backend_tokenizer.to_str(), "chat_template.jinja": theirs.chat_template}
    folder = folder_file(files | {"tokenizer_config.json": {"bos_token": "<bos>", "eos_token": "<eos>"}})
    written = write_vocabulary(tmp_path / "ours.gguf", gguf_tokenizer_metadata(folder, len(tokens)))
    text = mixed_text(2000, ("</s>",)) + "".join("x" + "\n" * length + " " * length for length in range(40))
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("Hi"),
        {"role": "assistant", "content": "Hm."},
        *user(text),
    ]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for file in (open_model(original), folder, open_model(written)):
        ours = read_tokenizer(file)
        assert ours.encode_chat(messages) == expected
        assert {tokens[token] for token in ours.end_ids} == {"<eos>", "<turn|>", "<|tool_response>"}
    assert llama_tokenize(written, f"<bos>{text}") == llama_tokenize(original, text)


def test_real_templates_render_as_in_transformers():
    ours, theirs = read_tokenizer(open_model(SMOLLM2, download=False)), transformers_tokenizer(SMOLLM2)
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "é<b>"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": city}}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Århus"}}}
    with_tools = [
        *user("Weather?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "rain"},
    ]
    plain = [*user(" Is 1 <"), {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n2?"}, *user("Yes\n")]
    compared = 0
    for path in sorted((llama_cpp.source() / "models" / "templates").glob("*.jinja")):
        template = path.read_text("utf-8")
        for messages, offered in ((plain, None), (with_tools, tools)):
            try:
                expected = theirs.apply_chat_template(
                    messages, tools=offered, chat_template=template, add_generation_prompt=True, tokenize=False
                )
            except Exception:
                with pytest.raises(SeamlineError):
                    ours.encode_chat(messages, offered, template)
            else:
                assert ours.encode_chat(messages, offered, template) == theirs.encode(expected), path.name
                compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_llama_cpp_frames_an_encoders_text_as_transformers_does_from_our_keys(name, tmp_path):
    theirs = transformers_tokenizer(name)
    keys = gguf_tokenizer_metadata(open_model(name, download=False), len(theirs))
    text = mixed_text(500, ("ÉCOLE", "ﬁ", "Ｆｕｌｌ"))
    assert llama_tokenize(write_vocabulary(tmp_path / "ours.gguf", keys), text) == theirs(text)["input_ids"]


@pytest.mark.parametrize("name", ["bert-bge", "nomic-bert-moe"])
def test_an_encoders_vocabulary_frames_a_text_as_in_llama_cpp(name):
    path, text = vocabulary_path(name), mixed_text(500, ("ÉCOLE", "ﬁ", "Ｆｕｌｌ", "[SEP]", "</s>"))
    text = text.replace("한국어", "")  # when llama.cpp strips accents, it keeps one letter of each syllable
    ((ids, _),) = read_tokenizer(open_model(path))._encode_inputs([text], None)
    assert ids == llama_tokenize(path, text, special=False)


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"])
def test_the_converters_vocabulary_frames_pairs_as_transformers_does(name, tmp_path):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"])
    shutil.copytree(folder, copy := tmp_path / "model")
    config = json.loads((copy / "config.json").read_text("utf-8"))
    config["architectures"] = [config["architectures"][0].replace("ForMaskedLM", "Model")]
    (copy / "config.json").write_text(json.dumps(config))
    ours = read_tokenizer(open_model(llama_cpp.convert(copy, tmp_path / "theirs.gguf", "f32", "--vocab-only")))
    pair = mixed_text(200, ("ÉCOLE", "ﬁ")), mixed_text(300, ("Ｆｕｌｌ",))
    assert ours._encode_inputs([pair], None)[0][0] == transformers_tokenizer(name)(*pair)["input_ids"]


def test_wordpiece_vectors_of_llama_cpp():
    path = vocabulary_path("bert-bge")
    tokenizer, cases = read_tokenizer(open_model(path)), vectors(path)
    assert len(cases) > 40
    assert [tokenizer.encode(text) for text, _ in cases] == [ids for _, ids in cases]
