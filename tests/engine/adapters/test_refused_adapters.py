"""What would change the mathematics, and is not applied, is refused by name."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_edits import edited_gguf, exact_logits, rotated_gguf
from safetensors.numpy import load_file, save_file
from tiny_adapters import adapter, random_adapter
from tiny_models import checkpoint

import seamline
from seamline.cli.main import execute

Q = "base_model.model.model.layers.0.self_attn.q_proj"


def edited(folder, tensors=None, source=None, **config):
    shutil.copytree(source or adapter(checkpoint("llama")), folder, dirs_exist_ok=True)
    path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        save_file({name: x for name, x in (load_file(weights) | tensors).items() if x is not None}, weights)
    return folder


def assert_refused(lora, message, model=None):
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.plan(model or checkpoint("llama"), devices="cpu", lora=lora)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "sets 'use_dora' to True"),
        ({"lora_bias": True}, "sets 'lora_bias'"),
        ({"modules_to_save": ["lm_head"]}, r"lm_head\.weight', which is no factor"),
        ({"trainable_token_indices": [1]}, "sets 'trainable_token_indices'"),
    ],
)
def test_variants_that_peft_saves(config, message):
    assert_refused(adapter(checkpoint("llama"), **config), message)


def test_trained_biases():
    assert_refused(adapter(checkpoint("qwen2"), bias="all"), r"\.bias', which is no factor", checkpoint("qwen2"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "IA3"}, "sets 'peft_type' to 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "sets 'init_lora_weights'"),
        ({"alora_invocation_tokens": [3]}, "sets 'alora_invocation_tokens'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets 'layer_replication'"),
        ({"use_next_years_method": True}, "sets 'use_next_years_method'"),
        ({"r": 8}, "no matrix of the rank 8"),
        ({"r": 0}, "no matrix of the rank 0"),
        ({"lora_alpha": "16"}, "lora_alpha has '16', but must be a number"),
        ({"lora_alpha": float("nan")}, "must be a number"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "at most 3 repeats"),
        ({"alpha_pattern": {"[": 1}}, "a regular expression"),
    ],
)
def test_keys_of_the_config(config, message, tmp_path):
    assert_refused(edited(tmp_path, **config), message)


_KEYS = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_parameters", "init_lora_weights"]
_TEXT = st.text(r"q_proj.*()[]|\?+{}1", max_size=8)
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | _TEXT


@settings(max_examples=15)
@given(
    st.sampled_from([*_KEYS, "base_model_name_or_path", "revision", "peft_type", "use_rslora"]),
    _SCALARS | st.lists(_SCALARS, max_size=2) | st.dictionaries(_TEXT, _SCALARS, max_size=2),
)
def test_any_value_in_the_config_is_taken_or_refused(tmp_path_factory, key, value):
    folder = edited(tmp_path_factory.mktemp("config"), **{key: value})
    try:
        seamline.plan(checkpoint("llama"), devices="cpu", lora=folder, context=32)
    except seamline.SeamlineError as error:
        assert str(folder) in str(error)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, r"but not '.*q_proj\.lora_B\.weight'"),
        ({f"{Q}.lora_B.weight": np.ones((8, 5), np.float32)}, "cannot be multiplied"),
        ({f"{Q}.lora_B.weight": np.ones(4, np.float32)}, "matrices of floats"),
        ({f"{Q}.lora_B.weight": np.ones((128, 4), np.int64)}, "matrices of floats"),
    ],
)
def test_damaged_tensors(tensors, message, tmp_path):
    assert_refused(edited(tmp_path, tensors), message)


def test_values_that_are_not_finite_fail_at_load_even_at_scale_0(tmp_path):
    lora = edited(tmp_path, {f"{Q}.lora_A.weight": np.full((4, 64), np.nan, np.float32)})
    with pytest.raises(seamline.NumericsError, match=r"change of blk\.0\.attn_q\.weight is not finite"):
        seamline.load(checkpoint("llama"), devices="cpu", lora=(lora, 0))


@pytest.mark.parametrize(
    ("other", "changes", "tensor"),
    [
        ("llama", {"intermediate_size": 128}, r"layers\.0\.mlp\.down_proj\.lora_A\.weight' does not fit.*\[64, 128\]"),
        ("llama", {"num_hidden_layers": 11}, r"layers\.2\.mlp\.down_proj"),
        ("gpt2", {}, r"h\.0\.attn\.c_attn"),
    ],
)
def test_an_adapter_for_another_model(other, changes, tensor):
    assert_refused(adapter(checkpoint(other, **changes)), f"is no adapter for .*{tensor}")


def test_an_embedding_that_was_trained_or_resized(tmp_path):
    base, name = checkpoint("llama"), "base_model.model.model.embed_tokens.base_layer.weight"
    lora = adapter(base, target_modules=["embed_tokens"])
    table = load_file(lora / "adapter_model.safetensors")[name]
    for changed in (np.concatenate([table, table[:1]]), np.concatenate([table[:-1], table[:1]])):
        with pytest.raises(seamline.UnsupportedError, match=r"its own '.*base_layer\.weight', which differs"):
            exact_logits(base, lora=edited(tmp_path, {name: changed}, lora))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"whole_keys": {"adapter.type": "control_vector"}}, "sets 'adapter.type'"),
        ({"whole_keys": {"adapter.alora.invocation_tokens": [1]}}, "sets 'adapter.alora"),
        ({"architecture": "qwen2"}, "for the architecture 'qwen2', not llama"),
        ({"tensors": lambda t: t.update({"output_norm.weight": np.ones(64, np.float32)})}, "no factor"),
        ({"tensors": lambda t: t.clear()}, "changes none"),
    ],
)
def test_gguf_adapters(changes, message, tiny, tmp_path):
    lora = edited_gguf(random_adapter(tiny, tmp_path / "a.gguf"), tmp_path / "b.gguf", **changes)
    assert_refused(lora, message, tiny)


def test_files_in_the_wrong_place(tiny, tmp_path):
    assert_refused(tiny, "is no adapter. Name a PEFT folder", tiny)
    assert_refused([], "give the adapter with --lora", random_adapter(tiny, tmp_path / "lora.gguf"))
    assert_refused([], "give the adapter with --lora", edited(tmp_path / "a", base_model_name_or_path=None))
    assert_refused([], "another adapter", edited(tmp_path / "b", base_model_name_or_path=str(tmp_path / "b")))
    assert_refused([], "/c is an adapter for .*gone", edited(tmp_path / "c", base_model_name_or_path="/is/now/gone"))
    (tmp_path / "a" / "adapter_model.safetensors").rename(tmp_path / "a" / "adapter_model.bin")
    assert_refused(tmp_path / "a", "never loads PyTorch pickles")


def test_quantize_spares_the_adapter_and_refuses_rotated_weights(tiny, tmp_path, capsys):
    lora, rotated = random_adapter(tiny, tmp_path / "lora.gguf"), rotated_gguf(tiny, tmp_path / "rotated.gguf", 32)
    for model, out, message in [(tiny, lora, "would be lost"), (rotated, tmp_path / "out.gguf", "rotated weights")]:
        assert execute(["quantize", str(model), str(out), "f16", "--lora", str(lora)])
        assert message in " ".join(capsys.readouterr().err.split())
