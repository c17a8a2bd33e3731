"""What is peculiar to the Mamba-2 hybrids and LFM2. The tables of tiny models and variants hold the rest."""

import copy
import subprocess

import numpy as np
import pytest
import transformers
from model_edits import edited_checkpoint, edited_gguf, exact_logits, written
from tiny_models import CONFIGS, checkpoint, expected_logits, gguf_of, write_tokenizer
from variants import variant

import seamline
from seamline.benchmarks import llama_cpp
from seamline.engine.diagnostics.random_checkpoint import random_model

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")


def weight_bytes(model):
    return seamline.plan(model, devices="cpu").to_dict()["devices"][0]["weights"]


@pytest.mark.parametrize("text", ["lfm2", "lfm2moe"])
def test_lfm2_vl_runs_its_text_part(text, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Lfm2VlConfig(
        text_config=copy.deepcopy(CONFIGS[text]), vision_config=vision, projector_hidden_size=8
    )
    random_model(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert seamline.plan(tmp_path, devices="cpu").architecture == text
    np.testing.assert_allclose(exact_logits(tmp_path), expected_logits(tmp_path), atol=1e-3)


@pytest.mark.parametrize("section", ["llm_config", "text_config"])
def test_nemotron_omni_runs_its_text_part(section, tmp_path):
    def nest(config):
        text = {key: config.pop(key) for key in list(config)}
        config.update({"model_type": "nemotron_h_omni", section: text})

    def rename(tensors):
        tensors.update({f"language_model.{name}": tensors.pop(name) for name in list(tensors)})
        others = ("vision_model.radio_model.norm.weight", "mlp1.0.weight", "sound_projection.norm.weight")
        tensors.update(dict.fromkeys(others, np.ones(8, np.float32)))

    source = checkpoint("nemotron_h_moe")
    folder = edited_checkpoint(source, tmp_path / "omni", config=nest, tensors=rename)
    np.testing.assert_allclose(exact_logits(folder), expected_logits(source), atol=1e-3)


@pytest.mark.parametrize("container", ["safetensors", pytest.param("gguf", marks=pytest.mark.programs)])
def test_nemotrons_mtp_block_costs_nothing_and_raises_no_warning(container, tmp_path):
    source, model = checkpoint("nemotron_h_moe"), checkpoint("nemotron_h_moe", num_nextn_predict_layers=1)
    model = gguf_of(model) if container == "gguf" else model
    assert not seamline.plan(model, devices="cpu").warnings
    assert weight_bytes(model) == weight_bytes(source)
    np.testing.assert_allclose(exact_logits(model), expected_logits(source), atol=1e-3)


@pytest.mark.programs
def test_a_norm_of_one_group_is_read_after_llama_quantize_has_dropped_that_axis(tmp_path):
    folder, copied = checkpoint("granitehybrid", mamba_n_groups=1), tmp_path / "copied.gguf"
    source = written(folder, tmp_path)
    subprocess.run([llama_cpp.program("llama-quantize"), source, copied, "F32", "1"], check=True, capture_output=True)
    np.testing.assert_allclose(exact_logits(copied), expected_logits(folder), atol=1e-3)
    ours, theirs = (seamline.plan(each, devices="cpu", strict=True).to_dict()["phases"] for each in (source, copied))
    assert theirs == ours


@pytest.mark.parametrize(
    "name", ["granitehybrid-rope", "granitehybrid-step-limits", "nemotron-each-kind", "lfm2moe-scaled"]
)
def test_a_written_file_keeps_what_the_converter_would_drop(name, tmp_path):
    folder = variant(name)
    np.testing.assert_allclose(exact_logits(written(folder, tmp_path)), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granitehybrid", "hidden_act", "gelu"),
        ("granitehybrid", "layer_types", ["mamba", "sliding_attention", "mamba"]),
        ("granitehybrid", "time_step_limit", [2, 1]),
        ("granitehybrid", "time_step_limit", [0, {"__float__": "NaN"}]),
        ("granitehybrid", "time_step_limit", 3),
        ("granitehybrid", "num_local_experts", "many"),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("nemotron_h", "hybrid_override_pattern", "M-*W-"),
        ("nemotron_h", "layers_block_type", [["mamba"]]),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
    ],
)
def test_a_config_that_is_not_defined_is_refused(name, key, value, tmp_path):
    folder = edited_checkpoint(checkpoint(name), tmp_path / "odd", config=lambda keys: keys.update({key: value}))
    with pytest.raises((seamline.UnsupportedError, seamline.ModelFileError), match=f"{key} is "):
        seamline.plan(folder, devices="cpu")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granitehybrid", "ssm.dt_b_c_rms", True),
        ("granitehybrid", "ssm.time_step_rank", 7),
        ("granitehybrid", "attention.sliding_window", 9),
        ("nemotron_h", "attention.scale", 0.5),
        ("nemotron_h_moe", "expert_gating_func", 9),
        ("lfm2moe", "expert_gating_func", 9),
        ("lfm2", "attention.causal", False),
    ],
)
def test_a_gguf_key_that_is_not_applied_is_refused(name, key, value, tmp_path):
    path = edited_gguf(written(checkpoint(name), tmp_path), tmp_path / "odd.gguf", keys={key: value})
    with pytest.raises((seamline.UnsupportedError, seamline.ModelFileError), match=f"{key} is {value}"):
        seamline.plan(path, devices="cpu")


def test_a_dense_nemotron_whose_file_lists_no_widths_is_read_by_its_tensors(tmp_path):
    folder = checkpoint("nemotron_h")
    path = edited_gguf(written(folder, tmp_path), tmp_path / "a.gguf", keys={"feed_forward_length": [0] * 5})
    np.testing.assert_allclose(exact_logits(path), expected_logits(folder), atol=1e-3)
