"""What is peculiar to Qwen3.5 and Qwen3-Next. The tables of tiny models and variants hold the rest."""

import copy
import warnings
from dataclasses import replace

import gguf
import numpy as np
import pytest
import transformers
from model_edits import edited_checkpoint, edited_gguf, exact_logits, logits_of, written
from tiny_gguf import HYBRID, HYBRID_EXPERTS, with_mtp, write_tiny
from tiny_models import (
    CONFIGS,
    KL_LIMIT,
    TOKENS,
    add_mtp_block,
    checkpoint,
    expected_logits,
    gguf_of,
    worst_kl,
    write_tokenizer,
)

import seamline
from seamline.backends import host_memory
from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.engine.diagnostics.random_checkpoint import random_model
from seamline.formats import open_model
from seamline.graph.state_ops import FROM_ZERO, Recur

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
each_model = pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next"])
REFUSALS = (seamline.UnsupportedError, seamline.ModelFileError)
MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


def arrays_of(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def join(tensors, joins):
    for whole, parts in joins.items():
        for block in range(5):
            names = [f"blk.{block}.{part}.weight" for part in parts]
            if all(name in tensors for name in names):
                tensors[f"blk.{block}.{whole}.weight"] = np.concatenate([tensors.pop(name) for name in names], -2)


@each_model
def test_a_lost_state_would_show_long_after(name, monkeypatch):
    def forgetful(op, state, loads, *operands, evaluate=Recur.evaluate):
        return evaluate(op, state, np.where(np.arange(len(loads)) == 10, FROM_ZERO, loads), *operands)

    monkeypatch.setattr(Recur, "evaluate", forgetful)
    expected, actual = expected_logits(checkpoint(name)), exact_logits(checkpoint(name))
    assert worst_kl(expected[:10], actual[:10]) < KL_LIMIT < worst_kl(expected[50:], actual[50:]) / 10


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(("name", "kind"), [("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe")])
def test_a_multimodal_checkpoint_runs_its_text_part(name, kind, original_format, tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}
    text = copy.deepcopy(CONFIGS[name])
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=text["tie_word_embeddings"]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model = (source := random_model(config.text_config)).model
    model.lm_head = source.lm_head
    model.save_pretrained(tmp_path, save_original_format=original_format)
    add_mtp_block(tmp_path, config.text_config)
    write_tokenizer(tmp_path)
    assert any(".visual." in each for each in open_model(tmp_path).tensors)
    np.testing.assert_allclose(exact_logits(tmp_path), expected_logits(checkpoint(name)), atol=1e-3)
    assert "blk.4.nextn.eh_proj.weight" in open_model(written(tmp_path, tmp_path)).tensors


@pytest.mark.parametrize("devices", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_merged_matrices_give_the_same_logits(name, devices, tmp_path):
    folder = checkpoint(name)
    merged = edited_gguf(written(folder, tmp_path), tmp_path / "a.gguf", tensors=lambda t: join(t, MERGED | FUSED))
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight", "blk.3.attn_qkv.weight"} < {*arrays_of(merged)}
    actual = exact_logits(merged, devices=devices, strict=devices == "cpu")
    np.testing.assert_allclose(actual, expected_logits(folder), atol=1e-3)


def test_ollamas_names_and_keys_are_read_if_its_heads_are_in_llama_cpps_order(tmp_path):
    def unsuffixed(tensors):
        tensors.update({f"blk.{block}.ssm_dt": tensors.pop(f"blk.{block}.ssm_dt.bias") for block in range(3)})

    folder = checkpoint("qwen35moe", mtp_num_hidden_layers=0)
    keys = {"attention.head_count_kv": [0, 0, 0, 2], "feed_forward_length": 0, "ssm.v_head_reordered": True}
    keys |= {"rope.mrope_interleaved": True, "rope.mrope_section": [2, 1, 1], "mrope_sections": [2, 1, 1]}
    path = edited_gguf(written(folder, tmp_path), tmp_path / "a.gguf", keys=keys, tensors=unsuffixed)
    np.testing.assert_allclose(exact_logits(path), expected_logits(folder), atol=1e-3)
    with pytest.raises(seamline.UnsupportedError, match="v_head_reordered is False"):
        seamline.plan(edited_gguf(path, tmp_path / "b.gguf", keys={"ssm.v_head_reordered": False}))


@pytest.mark.parametrize("devices", ["reference", "cpu"])
def test_the_first_files_of_qwen3next_have_the_checkpoints_one_matrix(devices, tmp_path):
    folder = checkpoint("qwen3next")
    stored = open_model(folder).tensors

    def as_stored(tensors):
        for block in range(3):
            del tensors[f"blk.{block}.attn_qkv.weight"], tensors[f"blk.{block}.attn_gate.weight"]
            matrix = stored[f"model.layers.{block}.linear_attn.in_proj_qkvz.weight"]
            tensors[f"blk.{block}.ssm_in.weight"] = matrix.data().view(np.float32).reshape(matrix.type.shape)

    keys = {"full_attention_interval": None, "expert_weights_norm": None}
    older = edited_gguf(written(folder, tmp_path), tmp_path / "a.gguf", keys=keys, tensors=as_stored)
    actual = exact_logits(older, devices=devices, strict=devices == "cpu")
    np.testing.assert_allclose(actual, expected_logits(folder), atol=1e-3)


def test_the_mtp_block_costs_no_memory_and_raises_no_warning(tmp_path):
    pairs = [(checkpoint(name), checkpoint(name, mtp_num_hidden_layers=0)) for name in ("qwen35", "qwen3next")]
    pairs += [
        (write_tiny(tmp_path / "a.gguf", with_mtp(HYBRID_EXPERTS)), write_tiny(tmp_path / "b.gguf", HYBRID_EXPERTS))
    ]
    for pair in pairs:
        assert len(open_model(pair[0]).tensors) > len(open_model(pair[1]).tensors)
        plans = [seamline.plan(model, devices="cpu") for model in pair]
        assert not plans[0].warnings
        sizes = [[plan.to_dict()["devices"][0][kind] for kind in ("weights", "cache", "compute")] for plan in plans]
        assert sizes[0] == sizes[1]


def test_a_config_that_leaves_blocks_out_has_no_mtp_block(tmp_path):
    source = checkpoint("qwen35", full_attention_interval=2)
    folder = edited_checkpoint(source, tmp_path / "short", config=lambda keys: keys.update(num_hidden_layers=3))
    with warnings.catch_warnings(action="ignore"):  # of the layer that is left out
        path = written(folder, tmp_path)
    assert not [name for name in open_model(path).tensors if name.startswith("blk.3.")]
    np.testing.assert_allclose(exact_logits(path), expected_logits(folder), atol=1e-3)


@pytest.mark.programs
@each_model
def test_a_written_file_has_the_converters_tensors_with_the_mtp_blocks(name, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_UPLOAD_VALUES", 1)  # so that pieces cut the heads that are reordered
    paths = written(checkpoint(name), tmp_path), gguf_of(checkpoint(name))
    ours, theirs = map(arrays_of, paths)
    join(ours, MERGED if name == "qwen35" else {})
    assert ours.keys() == theirs.keys() > {"blk.4.nextn.eh_proj.weight", "blk.4.attn_q.weight"}
    for key, array in ours.items():
        np.testing.assert_allclose(array.squeeze(), theirs[key].squeeze(), rtol=1e-6, err_msg=key)
    for path in paths:
        keys = open_model(path).metadata
        assert (keys[f"{name}.block_count"], keys[f"{name}.nextn_predict_layers"]) == (5, 1)


@pytest.mark.programs
@each_model
def test_llama_cpp_runs_a_quantized_file_whose_types_are_those_of_its_own(name, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8, "linear_num_value_heads": 8}
    folder = checkpoint(name, **sizes, shared_expert_intermediate_size=256)
    ours = written(folder, tmp_path, "q4_k_m")
    llama_cpp.quantize(written(folder, tmp_path), tmp_path / "theirs.gguf", "Q4_K_M")
    files = [open_model(path).tensors for path in (ours, tmp_path / "theirs.gguf")]
    our_types, their_types = ({key: tensor.type.dtype.name for key, tensor in file.items()} for file in files)
    assert our_types == their_types
    eight_bits = written(folder, tmp_path, "q8_0")
    errors = abs(llama_cpp_logits.logits(eight_bits, TOKENS) - logits_of(eight_bits))
    assert np.median(errors) < 0.2 * expected_logits(folder).std()  # rounding changes some choices of experts
    assert worst_kl(expected_logits(folder), llama_cpp_logits.logits(tmp_path / "written-f32.gguf", TOKENS)) < KL_LIMIT


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "gelu"),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("layer_types", ["linear_attention"] * 3 + ["sliding_attention"]),
        ("linear_conv_kernel_dim", 1),
        ("linear_num_key_heads", "two"),
    ],
)
def test_a_config_that_is_not_defined_is_refused(key, value, tmp_path):
    folder = edited_checkpoint(checkpoint("qwen35"), tmp_path / "odd", config=lambda keys: keys.update({key: value}))
    with pytest.raises(REFUSALS, match=f"{key} is "):
        seamline.plan(folder, devices="cpu")


@each_model
@pytest.mark.parametrize(
    "key", ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"]
)
@pytest.mark.parametrize("value", [3, 7, 2**31 - 1])
def test_sizes_that_do_not_suit_the_tensors_are_refused(name, key, value, tmp_path):
    folder = edited_checkpoint(checkpoint(name), tmp_path / "odd", config=lambda c: c.update({f"linear_{key}": value}))
    with pytest.raises(seamline.ModelFileError, match=r"tensor|ssm\.inner_size"):
        seamline.plan(folder, devices="cpu")


def test_a_missing_decay_is_named_as_the_checkpoint_has_it(tmp_path):
    name = "model.layers.1.linear_attn.A_log"
    folder = edited_checkpoint(checkpoint("qwen35"), tmp_path / "odd", tensors=lambda tensors: tensors.pop(name))
    with pytest.raises(seamline.ModelFileError, match=r"(?s)blk\.1\.ssm_a.*layers\.1\.linear_attn\.A_log"):
        seamline.plan(folder, devices="cpu")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.scale", 0.5),
        ("attention.sliding_window", 9),
        ("expert_weights_scale", 2.5),
        ("expert_gating_func", 2),
    ],
)
def test_a_gguf_key_that_is_not_applied_is_refused(key, value, tmp_path):
    path = write_tiny(
        tmp_path / "a.gguf", replace(HYBRID_EXPERTS, extra_keys={**HYBRID_EXPERTS.extra_keys, key: value})
    )
    with pytest.raises(seamline.UnsupportedError, match=f"{key} is {value}"):
        seamline.plan(path, devices="cpu")


@pytest.mark.programs
@pytest.mark.parametrize("shape", [HYBRID, with_mtp(HYBRID_EXPERTS)], ids=["dense", "experts"])
def test_both_engines_agree_on_a_tiny_gguf(shape, tmp_path):
    path, tokens = write_tiny(tmp_path / "a.gguf", shape), [token % 256 for token in TOKENS]
    assert worst_kl(llama_cpp_logits.logits(path, tokens), logits_of(path, tokens)) < KL_LIMIT
