"""Other ways to store the same GGUF model, and the errors for a file that is wrong."""

from dataclasses import replace

import numpy as np
import pytest
from model_edits import edited_gguf, exact_logits, logits_of
from tiny_gguf import EXPERTS, LLAMA, some_tokens, write_tiny

import seamline

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
TOKENS = some_tokens(40)


@pytest.fixture
def edited(tmp_path):
    """Makes a changed copy of a tiny model."""

    def make(shape=LLAMA, **changes):
        number = len(list(tmp_path.iterdir()))
        return edited_gguf(write_tiny(tmp_path / f"source{number}", shape), tmp_path / f"m{number}.gguf", **changes)

    return make


def assert_same_logits(a, b):
    np.testing.assert_allclose(exact_logits(a, TOKENS, devices="cpu"), exact_logits(b, TOKENS), atol=1e-4)


def test_no_output_matrix_means_the_embedding(edited):
    tied = edited(tensors=lambda t: t.pop("output.weight"))
    copied = edited(tensors=lambda t: t.update({"output.weight": t["token_embd.weight"]}))
    np.testing.assert_array_equal(logits_of(tied, TOKENS), logits_of(copied, TOKENS))


def test_output_bias_is_added_to_the_logits(edited):
    qwen, bias = replace(LLAMA, architecture="qwen2"), np.linspace(-1, 1, LLAMA.vocab, dtype=np.float32)
    biased = edited(qwen, tensors=lambda t: t.update({"output.bias": bias}))
    np.testing.assert_allclose(logits_of(biased, TOKENS), logits_of(edited(qwen), TOKENS) + bias, atol=1e-5)


def test_key_length_sizes_the_cache(edited):
    assert (LLAMA.width, LLAMA.heads, LLAMA.head_size) == (64, 4, 32)
    with seamline.load(edited(), devices="cpu", context=256) as llm:
        assert llm.memory()["cpu"]["cache"] == 256 * LLAMA.layers * LLAMA.kv_heads * 32 * 2 * 2


def test_three_shards_and_a_missing_one(edited, tmp_path):
    whole = edited()
    edited_gguf(whole, tmp_path / "split.gguf", split_max_tensors=10)
    shards = sorted(tmp_path.glob("split-*-of-00003.gguf"))
    assert len(shards) == 3
    for shard in shards:
        np.testing.assert_array_equal(logits_of(shard, TOKENS), logits_of(whole, TOKENS))
    shards[1].unlink()
    with pytest.raises(seamline.ModelFileError, match=r"split-00002-of-00003\.gguf"):
        seamline.load(shards[0])


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_any_family_may_fuse_queries_keys_and_values(architecture, edited):
    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)

    shape = replace(LLAMA, architecture=architecture)
    assert_same_logits(edited(shape, tensors=fuse), edited(shape))


def test_early_files_have_a_matrix_for_each_expert(edited):
    def unstack(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors.update({name.replace("_exps", f".{e}"): matrix for e, matrix in enumerate(tensors.pop(name))})

    assert_same_logits(edited(EXPERTS, tensors=unstack), edited(EXPERTS))


def test_experts_may_have_gate_and_up_in_one_stack(edited):
    def fuse(tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            halves = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
            tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)

    assert_same_logits(edited(EXPERTS, tensors=fuse), edited(EXPERTS))


def test_per_layer_arrays_equal_a_uniform_model_with_silenced_parts(edited):
    def cut(tensors):
        for name, rows in {"attn_q": 64, "attn_k": 32, "attn_v": 32, "ffn_gate": 96, "ffn_up": 96}.items():
            tensors[f"blk.1.{name}.weight"] = tensors[f"blk.1.{name}.weight"][:rows]
        for name, columns in {"attn_output": 64, "ffn_down": 96}.items():
            tensors[f"blk.1.{name}.weight"] = tensors[f"blk.1.{name}.weight"][:, :columns]

    def silence(tensors):
        tensors["blk.1.attn_output.weight"][:, 64:] = tensors["blk.1.ffn_down.weight"][:, 96:] = 0

    keys = {"attention.head_count": [4, 2, 4], "attention.head_count_kv": [2, 1, 2]}
    assert_same_logits(
        edited(keys=keys | {"feed_forward_length": [128, 96, 128]}, tensors=cut), edited(tensors=silence)
    )


def test_experts_used_may_differ_by_layer(edited):
    with seamline.load(edited(EXPERTS, keys={"expert_used_count": [1, 2, 3, 4]}), devices="cpu") as llm:
        chosen = llm.read(TOKENS, *(f"blk.{layer}.route_result" for layer in range(4)))
    assert [each.shape[1] for each in chosen.values()] == [1, 2, 3, 4]


def test_absent_keys_take_their_defaults(edited):
    shape = replace(LLAMA, kv_heads=4, head_size=16)
    absent = ("attention.head_count_kv", "attention.key_length", "attention.value_length", "rope.freq_base")
    assert_same_logits(edited(shape, keys=dict.fromkeys(absent) | {"rope.scaling.factor": 0.0}), edited(shape))


def test_unknown_architecture_lists_the_known_ones(edited):
    known = ".*gemma3, .*llama, .*qwen3moe"
    with pytest.raises(seamline.UnsupportedError, match=rf"'mamba'.*It knows: {known}.*docs/architectures\.md"):
        seamline.plan(edited(replace(LLAMA, architecture="mamba")))


@pytest.mark.parametrize(
    ("unknown", "nearest"),
    [("gemma3n", "gemma3"), ("qwen3moe2", "qwen3moe"), ("gptoss2", "gpt-oss"), ("Phi2", "phi3"), ("olmo", "llama")],
)
def test_unknown_architecture_names_the_nearest_without_reading_a_weight(unknown, nearest, edited, monkeypatch):
    path = edited(replace(LLAMA, architecture=unknown))
    monkeypatch.delattr("seamline.formats.file_tensor.FileTensor.raw")
    with pytest.raises(seamline.UnsupportedError, match=rf"nearest built-in one is {nearest}\. .*models/\w+\.py"):
        seamline.load(path)


@pytest.mark.parametrize("architecture", ["qwen2", "phi3", "gemma3", "llama"])
def test_each_missing_or_misshapen_tensor_is_named(architecture, edited):
    shape = replace(EXPERTS if architecture == "llama" else LLAMA, architecture=architecture, layers=1, tied=True)
    shapes = {}
    edited(shape, tensors=lambda t: shapes.update({name: array.shape for name, array in t.items()}))
    for name, whole in shapes.items():
        if not name.endswith(".bias"):
            with pytest.raises(seamline.ModelFileError, match=f"lacks the tensor {name}"):
                seamline.plan(edited(shape, tensors=lambda t, name=name: t.pop(name)))
        with pytest.raises(seamline.ModelFileError, match=name) as caught:
            seamline.plan(edited(shape, tensors=lambda t, name=name: t.update({name: t[name][..., :-2]})))
        for dims in (whole, (*whole[:-1], whole[-1] - 2)):
            assert f"[{','.join(map(str, dims))}]" in str(caught.value).replace(" ", "")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention.head_count": [4, 4]}, r"attention\.head_count is \[4, 4\]"),
        ({"attention.layer_norm_rms_epsilon": None}, r"attention\.layer_norm_rms_epsilon is missing"),
        ({"attention.sliding_window_pattern": [True]}, r"a flag for each of 3 layers"),
        ({"rope.freq_base": 0.0}, r"rope\.freq_base is 0\.0; it must be above 1"),
    ],
)
def test_a_wrong_key_is_named(keys, message, edited):
    with pytest.raises(seamline.ModelFileError, match=message):
        seamline.plan(edited(keys=keys))
