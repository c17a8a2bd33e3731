"""deepseek2: its cache, its older files, and the checkpoints that wrap it."""

import json

import gguf
import numpy as np
import pytest
from model_edits import edited_checkpoint, edited_gguf, exact_logits, logits_of, written
from tiny_models import CONFIGS, KL_LIMIT, TOKENS, checkpoint, expected_logits, gguf_of, worst_kl
from variants import variant

import seamline
from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.graph.dtypes import DTYPES

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
V3 = CONFIGS["deepseek2"]
OLDER_KEYS = {
    "attention.head_count_kv": np.uint32(V3["num_attention_heads"]),
    "attention.key_length": np.uint32(V3["qk_nope_head_dim"] + V3["qk_rope_head_dim"]),
    "attention.value_length": np.uint32(V3["v_head_dim"]),
    **dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla"]),
}


def older(source, path, also_split=False):
    """With `attn_kv_b`. ik_llama.cpp's converter also writes its two parts, each as one matrix."""

    def join(tensors):
        for name in [name for name in tensors if "attn_k_b" in name]:
            parts = {each: tensors.pop(each) for each in (name, name.replace("k_b", "v_b"))}
            keys, values = parts.values()
            tensors[name.replace("k_b", "kv_b")] = np.vstack(np.concatenate([keys.swapaxes(1, 2), values], 1))
            tensors |= {each: np.vstack(part) for each, part in parts.items() if also_split}

    return edited_gguf(source, path, keys=OLDER_KEYS, tensors=join)


@pytest.mark.parametrize("cache_type", ["f32", "f16", "q8_0", "q4_0"])
def test_the_cache_holds_the_latent_once_and_steps_change_no_bit(cache_type):
    folder, options = checkpoint("deepseek2"), {"cache_type_k": cache_type, "cache_type_v": cache_type}
    row = DTYPES[cache_type].nbytes(V3["kv_lora_rank"] + V3["qk_rope_head_dim"])
    for devices in ("cpu", "cuda@1GiB"):
        plan = seamline.plan(folder, devices=devices, context=256, strict=True, **options).to_dict()
        assert sum(device["kv_cache"] for device in plan["devices"]) == V3["num_hidden_layers"] * 256 * row
    logits = logits_of(folder, **options)
    np.testing.assert_array_equal(logits_of(folder, batch=1, threads=1, **options), logits)
    first = slice(8)  # further on, a rounding that falls the other way may choose another expert
    assert worst_kl(logits_of(folder, devices="reference", **options)[first], logits[first]) < KL_LIMIT


@pytest.mark.parametrize("also_split", [False, True])
def test_an_older_file_gives_the_same_logits_from_the_same_cache(also_split, tmp_path):
    folder = checkpoint("deepseek2")
    old = older(written(folder, tmp_path), tmp_path / "old.gguf", also_split)
    np.testing.assert_allclose(exact_logits(old), expected_logits(folder), atol=2e-4)
    plans = [seamline.plan(each, devices="cpu@1GiB", strict=True).to_dict() for each in (old, folder)]
    assert plans[0]["devices"] == plans[1]["devices"]


@pytest.mark.programs
@pytest.mark.parametrize("lite", [False, True], ids=["v3", "v2-lite"])
def test_llama_cpp_agrees_on_an_older_file_and_on_what_quantize_makes_of_it(lite, tmp_path):
    folder = variant("deepseek-v2-lite") if lite else checkpoint("deepseek2")
    rank = {"attention.q_lora_rank": np.uint32(0)} if lite else {}  # llama.cpp lets it be absent only with 27 layers
    old = older(edited_gguf(gguf_of(folder), tmp_path / "a.gguf", keys=rank), tmp_path / "old.gguf")
    for path in (old, written(old, tmp_path)):
        assert worst_kl(expected_logits(folder), logits_of(path)) < KL_LIMIT
        by_token = list(map(worst_kl, expected_logits(folder), llama_cpp_logits.logits(path, TOKENS)))
        assert np.quantile(by_token, 0.9) < KL_LIMIT  # it rounds attention to f16, and may then choose another expert


@pytest.mark.programs
def test_a_quantized_older_file_is_split_without_further_loss(tmp_path):
    old = older(gguf_of(checkpoint("deepseek2")), tmp_path / "old.gguf")
    quantized = llama_cpp.quantize(old, tmp_path / "q.gguf", "Q4_0")
    kinds = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(quantized).tensors}
    assert kinds["blk.0.attn_kv_b.weight"].name == "Q4_0"

    def widen(tensors):
        tensors |= {name: gguf.quants.dequantize(tensors[name], kind) for name, kind in kinds.items()}

    widened = edited_gguf(quantized, tmp_path / "f32.gguf", tensors=widen)
    np.testing.assert_allclose(exact_logits(quantized), exact_logits(widened), atol=1e-4)
    assert worst_kl(exact_logits(widened), logits_of(quantized, precision="high", strict=True)) < KL_LIMIT


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm-4.7-flash"])
def test_a_file_that_names_no_gating_gets_its_familys(name, tmp_path):
    folder = variant(name)
    path = edited_gguf(written(folder, tmp_path), tmp_path / "a.gguf", keys={"expert_gating_func": None})
    np.testing.assert_allclose(exact_logits(path), expected_logits(folder), atol=2e-4)


@pytest.mark.parametrize("multimodal", [False, True], ids=["k2", "k2.5"])
def test_kimi_is_deepseek_v3_under_other_names(multimodal, tmp_path):
    def rename(config):
        config["model_type"] = "kimi_k2"
        if multimodal:
            text = json.loads(json.dumps(config))
            config.clear()
            config |= {"model_type": "kimi_k25", "text_config": text, "vision_config": {}}

    def wrap(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}
        tensors |= dict.fromkeys(["vision_tower.norm.weight", "mm_projector.proj.0.bias"], np.ones(4, np.float32))

    folder = checkpoint("deepseek2")
    kimi = edited_checkpoint(folder, tmp_path / "kimi", config=rename, tensors=wrap if multimodal else None)
    np.testing.assert_allclose(exact_logits(kimi), expected_logits(folder), atol=2e-4)
