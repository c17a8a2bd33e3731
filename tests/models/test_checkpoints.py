"""The conventions of safetensors checkpoints, and the errors for those that break them."""

import json

import numpy as np
import pytest
import transformers
from model_edits import edited_checkpoint, exact_logits
from tiny_models import CONFIGS, TOKENS, checkpoint, expected_logits
from variants import VARIANTS, multimodal_mistral, variant

import seamline
from seamline.engine.diagnostics.random_checkpoint import random_model
from seamline.engine.loading import describe
from seamline.options import Options

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_transformers(name):
    folder = variant(name)
    np.testing.assert_allclose(exact_logits(folder, context=len(TOKENS)), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("name", ["yarn", "longrope", "qwen2-late-windows", "gemma-period", "granite-shared-expert"])
def test_freshly_saved_variant_matches_transformers(name):
    folder = variant(name, fresh=True)
    np.testing.assert_allclose(exact_logits(folder, context=len(TOKENS)), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("gpt2", "olmo2", "qwen3", "gemma3")])
def test_keys_that_are_left_out_take_the_defaults_of_transformers(name, tmp_path):
    optional = ("rms_norm_eps", "rope_theta", "sliding_window", "norm_topk_prob", "num_experts_per_tok")
    experts = {"qwen3moe": "num_experts", "inkling2": "n_routed_experts", "inkling2_loop": "n_routed_experts"}
    source = checkpoint(name, **({experts[name]: 10} if name in experts else {}))

    def leave_out(config):
        for key in list(config):
            if key in optional or key.endswith(("_multiplier", "logits_scaling")):
                del config[key]

    folder = edited_checkpoint(source, tmp_path / "bare", config=leave_out)
    np.testing.assert_allclose(exact_logits(folder), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("original_format", [True, False])
def test_multimodal_gemma_runs_its_text_part_with_omitted_defaults(original_format, tmp_path):
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6, "sliding_window": 12, "vocab_size": 384}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    keys = {
        "text_config": text,
        "vision_config": vision | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    }
    published = json.dumps(keys | {"model_type": "gemma3"})
    random_model(transformers.Gemma3Config(**keys)).save_pretrained(tmp_path, save_original_format=original_format)
    if original_format:
        (tmp_path / "config.json").write_text(published)
    np.testing.assert_allclose(exact_logits(tmp_path, context=128), expected_logits(tmp_path), atol=1e-3)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("text", ["mistral3", "mistral"])
def test_multimodal_mistral_runs_its_text_part(text, original_format, tmp_path):
    folder = multimodal_mistral(text, tmp_path, original_format)
    np.testing.assert_allclose(exact_logits(folder), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("kind", ["su", "yarn"])
def test_early_names_of_longrope(kind, tmp_path):
    source = variant("longrope")
    folder = edited_checkpoint(source, tmp_path / "early", config=lambda keys: keys["rope_scaling"].update(type=kind))
    np.testing.assert_allclose(exact_logits(folder, context=128), expected_logits(source), atol=1e-3)


def test_sharded_checkpoint(tmp_path):
    source = checkpoint("mixtral")
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) >= 3
    np.testing.assert_array_equal(exact_logits(tmp_path), exact_logits(source))


def test_head_size_that_is_not_width_over_heads_sizes_the_cache():
    def cache(head_dim):
        plan = seamline.plan(checkpoint("llama", head_dim=head_dim), devices="cpu", context=256)
        return plan.to_dict()["devices"][0]["cache"]

    layers, kv_heads, f16_keys_and_values = 2, 2, 4
    assert [cache(32), cache(16)] == [256 * layers * kv_heads * size * f16_keys_and_values for size in (32, 16)]


def test_learned_positions_limit_the_context():
    with pytest.raises(seamline.OptionError, match=r"context is 129.*only 128 positions"):
        seamline.plan(checkpoint("gpt2"), context=129)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, r"'mamba'.*gemma3_text.*mixtral.*qwen3_moe.*docs/architectures\.md"),
        ("llama", {"hidden_act": "relu"}, r"hidden_act is 'relu'.*'silu'"),
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, r"'spiral' rope scaling"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, r"Use its GGUF"),
        ("mistral3", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, r"is 'mistral4'"),
        ("qwen3", {"is_causal": False}, r"is_causal is False"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, r"per_layer_config is"),
        ("gemma2", {"use_bidirectional_attention": True}, r"use_bidirectional_attention is True"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, r"scale_attn_by_inverse_layer_idx is True"),
    ],
)
def test_unsupported_config_is_refused(name, changes, message, tmp_path):
    folder = edited_checkpoint(checkpoint(name), tmp_path / "other", config=lambda keys: keys.update(changes))
    with pytest.raises(seamline.UnsupportedError, match=message):
        seamline.plan(folder)


@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        "qwen3moe",
        "gemma3",
        "granitemoe",
        "gpt2",
        "longrope",
        "yarn",
        "gemma2",
        "smollm3",
        "mistral3",
        "gpt-oss",
    ],
)
def test_no_value_of_any_key_gives_a_traceback(name, tmp_path):
    source = variant(name) if name in VARIANTS else checkpoint(name)
    folder, config = edited_checkpoint(source, tmp_path / "odd"), json.loads((source / "config.json").read_text())
    refused = 0
    for odd in (None, 0, -1, "text", [], {"a": 1}):
        configs = [config | {key: odd} for key in config]
        for rope in ("rope_scaling", "rope_parameters"):
            configs += [config | {rope: config[rope] | {key: odd}} for key in config.get(rope, ())]
        for each in configs:
            (folder / "config.json").write_text(json.dumps(each))
            try:
                describe(folder, Options(), download=False).graph("decode", 64, 16)
            except seamline.SeamlineError:
                refused += 1
    assert refused > 20


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("qwen2", lambda t: t.pop(UP), r"(?s)lacks the tensor blk\.1\.ffn_up\.weight.*layers\.1\.mlp\.up_proj"),
        ("qwen2", lambda t: t.update({UP: t[UP][:64]}), r"(?s)ffn_up\.weight.*\[64, 64\].*\[96, 64\].*mlp\.up_proj"),
        ("qwen2", lambda t: t.pop("lm_head.weight"), r"lacks the tensor output\.weight.*tie_word_embeddings"),
        (
            "mixtral",
            lambda t: t.pop("model.layers.0.block_sparse_moe.experts.2.w3.weight"),
            r"(?s)ffn_up_exps\.weight.*\[2, 96, 64\].*\[4, 96, 64\].*experts\.N\.w3",
        ),
    ],
)
def test_missing_or_misshapen_tensor_is_named_as_the_checkpoint_has_it(name, edit, message, tmp_path):
    with pytest.raises(seamline.ModelFileError, match=message):
        seamline.plan(edited_checkpoint(checkpoint(name), tmp_path / "damaged", tensors=edit))


def test_only_tensors_that_could_be_weights_are_reported_unused(tmp_path):
    extra = dict.fromkeys(("model.layers.0.self_attn.rotary_emb.inv_freq", "score.weight"), np.ones(16, np.float32))
    folder = edited_checkpoint(checkpoint("llama"), tmp_path / "extra", tensors=lambda t: t.update(extra))
    (warning,) = seamline.plan(folder, devices="cpu").warnings
    assert warning.endswith("does not use these tensors of the file: score.weight")
