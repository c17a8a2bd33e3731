"""A tensor, key or file that changes the mathematics is applied or refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
from guide import MYARCH
from model_edits import edited_checkpoint, edited_gguf, exact_logits
from safetensors.numpy import load_file, save_file
from tiny_gguf import EXPERTS, LLAMA, WINDOWED, some_tokens, write_tiny
from tiny_models import checkpoint, expected_logits
from variants import variant

import seamline

pytestmark = pytest.mark.filterwarnings("ignore:.*does not use these")
TOKENS = some_tokens(12)
ONES = np.ones(4, np.float32)


@pytest.fixture
def edited(tmp_path):
    def make(shape=LLAMA, added=(), **changes):
        number = len(list(tmp_path.iterdir()))
        changes.setdefault("tensors", lambda t: t.update(dict.fromkeys(added, ONES)))
        return edited_gguf(write_tiny(tmp_path / f"source{number}", shape), tmp_path / f"m{number}.gguf", **changes)

    return make


def warnings_of(model, **options):
    return " ".join(seamline.plan(model, devices="cpu", **options).warnings)


@pytest.mark.parametrize(
    "name",
    [
        "blk.0.attn_q.scale",
        "blk.1.ffn_side.input_scale",
        "output.scale",
        "blk.2.attn_sinks.weight",
        "blk.0.attn_norm.bias",
        "blk.0.attn_q_norm.weight",
        "blk.0.attn_q.weight.lora_a",
        "blk.0.exp_probs_b.bias",
        "blk.3.attn_norm.weight",
    ],
)
def test_an_unread_tensor_of_a_gguf_is_refused(name, edited):
    with pytest.raises(seamline.UnsupportedError, match=name):
        seamline.plan(edited(added=[name]))


@pytest.mark.parametrize("name", ["self_attn.q_proj.weight_scale", "self_attn.q_norm.weight", "input_layernorm.bias"])
def test_an_unread_tensor_of_a_checkpoint_is_refused(name, tmp_path):
    added = {f"model.layers.0.{name}": ONES}
    folder = edited_checkpoint(checkpoint("mistral"), tmp_path / "m", tensors=lambda t: t.update(added))
    with pytest.raises(seamline.UnsupportedError, match=name.rpartition(".")[2]):
        seamline.plan(folder)


def test_a_tensor_that_the_index_leaves_out_counts(tmp_path):
    folder = edited_checkpoint(checkpoint("mistral"), tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file(tensors | {"lm_head.weight_scale": ONES}, folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(seamline.UnsupportedError, match="weight_scale"):
        seamline.plan(folder)


def test_harmless_tensors_only_get_a_warning(edited):
    names = ["v.blk.0.attn_q.weight", "v.blk.0.attn_q.input_scale", "mm.0.weight", "a.conv1d.1.bias"]
    names += ["cls.output.weight", "blk.0.attn_rot_embd.weight", "blk.3.nextn.enorm.weight", "blk.3.attn_norm.weight"]
    model = edited(added=names, keys={"block_count": 4, "nextn_predict_layers": 1})
    assert "v.blk.0.attn_q.weight" in warnings_of(model)
    np.testing.assert_array_equal(exact_logits(model, TOKENS), exact_logits(edited(), TOKENS))


def test_a_checkpoint_may_hold_more_than_its_config_runs(tmp_path):
    names = ["mtp.fc.weight", "score.weight", "visual.merger.weight", "model.layers.0.self_attn.k_scale"]
    folder = edited_checkpoint(
        checkpoint("mistral"),
        tmp_path / "m",
        config=lambda c: c.update(num_hidden_layers=1),
        tensors=lambda t: t.update(dict.fromkeys([*names, "model.rotary_emb.cos_cached"], ONES)),
    )
    np.testing.assert_allclose(exact_logits(folder), expected_logits(folder), atol=1e-3)


def test_what_a_plugin_leaves_gets_a_warning_unless_it_scales_a_matrix(edited, plugin):
    shape, path = replace(LLAMA, architecture="myarch"), plugin(MYARCH)
    model = edited(shape, ["blk.0.attn_sinks.weight", "blk.0.attn_norm.scale"], keys={"logit_scale": 2.0})
    assert all(name in warnings_of(model, plugin=path) for name in ("attn_sinks", "attn_norm.scale", "logit_scale"))
    with pytest.raises(seamline.UnsupportedError, match="scales beside its weights"):
        seamline.plan(edited(shape, ["blk.0.attn_q.scale"]), plugin=path)


@pytest.mark.parametrize(
    ("shape", "key", "value"),
    [
        (LLAMA, "final_logit_softcapping", 30.0),
        (LLAMA, "attention.scale", 1.0),
        (LLAMA, "attention.causal", False),
        (LLAMA, "attention.max_alibi_bias", 8.0),
        (LLAMA, "attention.clamp_kqv", 8.0),
        (LLAMA, "embedding_scale", 12.0),
        (LLAMA, "hidden_activation", "gelu"),
        (LLAMA, "num_loops", 2),
        (EXPERTS, "expert_gating_func", 2),
        (EXPERTS, "expert_weights_scale", 2.5),
        (EXPERTS, "expert_weights_norm", False),
        (WINDOWED, "attn_logit_softcapping", 50.0),
        (WINDOWED, "hidden_activation", "silu"),
        (WINDOWED, "rope.dimension_count_swa", 8),
        (replace(WINDOWED, architecture="llama"), "rope.freq_base_swa", 500.0),
    ],
)
def test_an_unread_key_is_refused(shape, key, value, edited):
    with pytest.raises(seamline.UnsupportedError, match=f"{key} is {value!r}"):
        seamline.plan(edited(shape, keys={key: value}))


@pytest.mark.parametrize("shape", [LLAMA, replace(WINDOWED, architecture="llama")])
def test_keys_of_no_effect_pass_in_silence(shape, edited):
    keys = {"logit_scale": 1.0, "attention.causal": True, "attention.clamp_kqv": 0.0, "expert_weights_scale": 2.0}
    keys |= {"pooling_type": 1, "vision.block_count": 2, "rope.freq_base": None, "rope.freq_base_swa": 1e4}
    assert not warnings_of(edited(shape, keys=keys | {"rope.scaling.finetuned": True, "use_parallel_residual": False}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prism.shuffle": 1}, r"prism\.shuffle is 1: its weights need a transform"),
        ({"general.type": "adapter"}, "no model but an adapter"),
        ({"adapter.type": "lora"}, "no model but an adapter"),
        ({"general.type": "mmproj"}, "no model but a projector"),
    ],
)
def test_other_contents_are_refused_by_name(keys, message, edited):
    with pytest.raises(seamline.UnsupportedError, match=message):
        seamline.plan(edited(whole_keys=keys))


@pytest.mark.parametrize("with_weights", [True, False])
def test_an_adapter_that_names_no_base_is_refused_but_its_tokenizer_serves(with_weights, tmp_path):
    folder = edited_checkpoint(checkpoint("mistral"), tmp_path / "m")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    save_file({"base_model.model.lm_head.lora_A.weight": ONES}, folder / "adapter_model.safetensors")
    if not with_weights:
        (folder / "model.safetensors").unlink()
        (folder / "config.json").unlink()
    with pytest.raises(seamline.UnsupportedError, match="no model but an adapter"):
        seamline.load(folder)
    assert seamline.load_tokenizer(folder).encode("a b") == seamline.load_tokenizer(checkpoint("mistral")).encode("a b")


def test_a_config_may_name_its_weights(tmp_path):
    named = {"transformers_weights": "other.safetensors"}
    folder = edited_checkpoint(checkpoint("mistral"), tmp_path / "m", config=lambda c: c.update(named))
    save_file(
        {name: -array for name, array in load_file(folder / "model.safetensors").items()}, folder / "other.safetensors"
    )
    np.testing.assert_allclose(exact_logits(folder), expected_logits(folder), atol=1e-3)


def test_dynamic_rope_is_refused_where_it_would_act():
    assert not warnings_of(variant("dynamic"), context=256)
    with pytest.raises(seamline.OptionError, match=r"beyond 256 tokens .* dynamic rope scaling"):
        seamline.plan(variant("dynamic"), devices="cpu", context=257)
