"""GGUF files from llama.cpp's converter, against transformers on the checkpoints that they came from."""

import numpy as np
import pytest
from model_edits import edited_gguf, exact_logits, logits_of
from tiny_models import BUILT_IN, KL_LIMIT, TOKENS, checkpoint, expected_logits, gguf_of, ggufs_of, worst_kl
from variants import IN_BOTH_CONTAINERS, PHIMOE_ROPE, multimodal_mistral, variant

import seamline
from seamline.engine.loading import describe
from seamline.options import Options

pytestmark = [pytest.mark.programs, pytest.mark.filterwarnings("error::seamline.SeamlineWarning")]


@pytest.fixture(scope="module")
def converted():
    """Each name's checkpoint and GGUF."""
    folders = {name: checkpoint(name) for name in (*BUILT_IN, "olmo2")} | {n: variant(n) for n in IN_BOTH_CONTAINERS}
    return dict(zip(folders, zip(folders.values(), ggufs_of(folders.values()), strict=True), strict=True))


@pytest.mark.parametrize("name", [*BUILT_IN, *IN_BOTH_CONTAINERS])
def test_logits_match_transformers(name, converted):
    folder, path = converted[name]
    assert worst_kl(expected_logits(folder), logits_of(path, context=len(TOKENS))) < KL_LIMIT
    np.testing.assert_allclose(exact_logits(path, context=len(TOKENS)), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("name", [*BUILT_IN, "yarn", "longrope", "granite-shared-expert"])
def test_a_checkpoint_yields_the_keys_that_the_converter_writes(name, converted):
    ours, theirs = (describe(model, Options(), download=False).params.values for model in converted[name])
    needed = {key: value for key, value in theirs.items() if key != "vocab_size"}  # llama.cpp counts the tokens
    if needed.get("rope.scaling.finetuned") is False:  # which turns rope off
        del needed["rope.dimension_count"]
    assert len(needed) >= 6
    assert {key: ours.get(key) for key in needed} == {key: pytest.approx(value) for key, value in needed.items()}


def test_the_example_plugin_runs_a_gguf(converted, request):
    folder, path = converted["olmo2"]
    plugin = request.config.rootpath / "examples" / "olmo2.py"
    assert seamline.check_architecture(path, against=folder, plugin=plugin, devices="cpu") < 1e-6


def test_phi_moe_gets_back_the_rope_magnitude_that_the_converter_drops():
    rope = PHIMOE_ROPE | {"original_max_position_embeddings": 4096}
    rope |= dict.fromkeys(("short_mscale", "long_mscale"), 1.243163121016122)
    folder = checkpoint(
        "phimoe", rope_scaling=rope, original_max_position_embeddings=4096, max_position_embeddings=2**17
    )
    np.testing.assert_allclose(exact_logits(gguf_of(folder), context=96), expected_logits(folder), atol=1e-3)


def test_rope_freqs_change_the_logits(converted, tmp_path):
    without = edited_gguf(converted["llama"][1], tmp_path / "a.gguf", tensors=lambda t: t.pop("rope_freqs.weight"))
    plain = expected_logits(checkpoint("llama", rope_scaling=None))
    np.testing.assert_allclose(exact_logits(without), plain, atol=1e-3)
    assert worst_kl(plain, exact_logits(converted["llama"][1])) > 100 * KL_LIMIT


def test_an_older_phi3_file_has_no_window_key(converted, tmp_path):
    older = edited_gguf(converted["phi3"][1], tmp_path / "a.gguf", keys={"attention.sliding_window": None})
    np.testing.assert_allclose(exact_logits(older), expected_logits(checkpoint("phi3", sliding_window=None)), atol=1e-3)


def test_the_older_key_for_linear_scaling(converted, tmp_path):
    folder, path = converted["linear"]
    keys = {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 3.0}
    older = edited_gguf(path, tmp_path / "a.gguf", keys=keys)
    np.testing.assert_allclose(exact_logits(older), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("pattern", [2, [True, False] * 3 + [True]], ids=["period", "flags"])
def test_a_window_pattern_overrides_gemmas(pattern, converted, tmp_path):
    path = edited_gguf(converted["gemma3"][1], tmp_path / "a.gguf", keys={"attention.sliding_window_pattern": pattern})
    expected = expected_logits(checkpoint("gemma3", sliding_window_pattern=2))
    np.testing.assert_allclose(exact_logits(path), expected, atol=1e-3)


def test_granites_scales_are_off_when_absent_or_zero(converted, tmp_path):
    keys = {"embedding_scale": None, "residual_scale": 0.0, "attention.scale": 0.0}
    neutral = checkpoint("granite", embedding_multiplier=1.0, residual_multiplier=1.0, attention_multiplier=0.25)
    path = edited_gguf(converted["granite"][1], tmp_path / "a.gguf", keys=keys)
    np.testing.assert_allclose(exact_logits(path), expected_logits(neutral), atol=1e-3)


def test_granite_can_do_without_rope(converted, tmp_path):
    path = edited_gguf(converted["granite"][1], tmp_path / "a.gguf", keys={"rope.scaling.finetuned": False})
    standing_still = checkpoint("granite", rope_scaling={"rope_type": "linear", "factor": 1e12})
    np.testing.assert_allclose(exact_logits(path), expected_logits(standing_still), atol=1e-3)


def test_qwen3moe_without_the_experts_width_divides_the_dense_one(converted, tmp_path):
    folder, path = converted["qwen3moe"]
    path = edited_gguf(path, tmp_path / "a.gguf", keys={"expert_feed_forward_length": None, "feed_forward_length": 64})
    np.testing.assert_allclose(exact_logits(path), expected_logits(folder), atol=1e-3)


@pytest.mark.parametrize("text", ["mistral3", "mistral"])
def test_the_text_part_of_a_multimodal_mistral(text, tmp_path):
    folder = multimodal_mistral(text, tmp_path)
    assert seamline.check_architecture(gguf_of(folder), against=folder, devices="cpu") < 1e-6


@pytest.mark.parametrize(
    ("name", "keys", "config"),
    [
        ("gpt-oss", ["rope.scaling.yarn_truncate"], {}),
        ("smollm3", ["attention.rope_pattern"], {}),
        (
            "gemma2",
            ["attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"],
            {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096},
        ),
    ],
)
def test_keys_that_older_files_lack_take_the_published_models_values(name, keys, config, converted, tmp_path):
    older = edited_gguf(converted[name][1], tmp_path / "a.gguf", keys=dict.fromkeys(keys))
    np.testing.assert_allclose(exact_logits(older), expected_logits(checkpoint(name, **config)), atol=1e-3)


def test_gate_and_up_in_one_stack_may_have_a_bias(converted, tmp_path):
    def fuse(tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            halves = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
            tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
        assert "blk.1.ffn_gate_up_exps.bias" in tensors

    folder, path = converted["gpt-oss"]
    fused = edited_gguf(path, tmp_path / "a.gguf", tensors=fuse)
    np.testing.assert_allclose(exact_logits(fused), expected_logits(folder), atol=1e-3)
