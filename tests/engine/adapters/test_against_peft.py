"""Adapters give PEFT's logits, for every architecture and either container."""

import shutil

import numpy as np
import pytest
from model_edits import edited_gguf, exact_logits, factored_out, logits_of, rotated_gguf, written
from safetensors.numpy import load_file, save_file
from tiny_adapters import adapter, adapter_gguf, peft_logits
from tiny_embedders import TEXTS, embedder, expected_vectors
from tiny_models import BUILT_IN, KL_LIMIT, checkpoint, expected_logits, gguf_of, quick_for, worst_kl

import seamline
from seamline.benchmarks.llama_cpp import SMOLLM2
from seamline.cli.main import execute

EMBEDDINGS = {
    "the table": ["embed_tokens"],
    "the head": ["lm_head"],
    "both": ["embed_tokens", "lm_head", "q_proj"],
}
BEYOND_PEFT = {  # modules that PEFT refuses, cannot run, or does not load again
    **{key: {"target_modules": r".*\.(in|[qkvo]|up|down)_proj"} for key in ["nemotron_h", "nemotron_h_moe"]},
    **{key: {"exclude_modules": ["weight_proj"]} for key in ["inkling2", "inkling2_loop"]},
    "phimoe": {"exclude_modules": ["router"]},
}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def assert_as_peft(logits, base, *adapters, atol=5e-4):
    wanted = peft_logits(base, *(each if isinstance(each, tuple) else (each, 1) for each in adapters))
    assert worst_kl(wanted, expected_logits(base)) > 4 * KL_LIMIT, "the adapter is too weak to show a fault"
    assert worst_kl(wanted, logits) < KL_LIMIT
    if atol:
        np.testing.assert_allclose(logits, wanted, atol=atol)


def merged(base, lora, folder):
    assert not execute(["quantize", str(base), str(folder / "merged.gguf"), "f32", "--lora-scaled", str(lora), "0.5"])
    return folder / "merged.gguf"


@pytest.mark.parametrize("name", quick_for(BUILT_IN, "llama", "gpt2"))
def test_every_linear_layer_of_each_architecture(name, tmp_path):
    base = checkpoint(name)
    lora = adapter(base, **BEYOND_PEFT.get(name, {}))
    assert_as_peft(exact_logits(base, lora=lora), base, lora)
    assert_as_peft(exact_logits(written(base, tmp_path), lora=lora), base, lora)


@pytest.mark.parametrize("name", quick_for(["llama", "gpt2", "qwen35moe"], "llama"))
@pytest.mark.parametrize("devices", ["cpu", "sim"])
def test_two_adapters_through_the_kernels(name, devices):
    base = checkpoint(name)
    both = (adapter(base), 0.5), (adapter(base, seed=1), -0.75)
    assert_as_peft(logits_of(base, lora=both, devices=devices, strict=True), base, *both, atol=None)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", "sim"])
def test_experts_and_heads_through_the_kernels(devices):
    base = checkpoint("deepseek2")
    lora = adapter(base)
    assert_as_peft(logits_of(base, lora=[(lora, 0.25), (lora, 0.75)], devices=devices), base, lora, atol=None)


@pytest.mark.parametrize("name", quick_for(["mixtral", "qwen3moe", "gpt-oss", "gemma4moe", "granitemoe"], "gpt-oss"))
def test_stacks_of_experts(name, tmp_path):
    base = checkpoint(name, fresh=True)
    lora = adapter(base, **STACKS)
    assert_as_peft(exact_logits(base, lora=lora), base, lora)
    assert_as_peft(exact_logits(merged(base, lora, tmp_path)), base, (lora, 0.5))


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, r"^model\.layers\.1\..*_proj": 6}, "alpha_pattern": {"0.mlp.up_proj": 20}},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "lora_alpha": 12},
    ],
    ids=["rsLoRA", "patterns", "some layers"],
)
def test_the_config(config):
    base = checkpoint("llama")
    lora = adapter(base, **config)
    assert_as_peft(exact_logits(base, lora=lora), base, lora)


@pytest.mark.parametrize("name", quick_for(["qwen3", "llama", "gemma3"], "qwen3"))
@pytest.mark.parametrize("targets", EMBEDDINGS)
def test_embeddings_tied_or_not(name, targets, tmp_path):
    base = checkpoint(name)
    lora = adapter(base, target_modules=EMBEDDINGS[targets])
    assert_as_peft(exact_logits(base, lora=lora), base, lora)
    assert_as_peft(exact_logits(merged(base, lora, tmp_path)), base, (lora, 0.5))


def test_an_adapter_that_is_tied_too():
    base = checkpoint("qwen3")
    lora = adapter(base, target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert_as_peft(exact_logits(base, lora=lora), base, lora)


def test_matrices_that_only_the_gguf_joins(tmp_path):
    def join(tensors):
        for layer in range(2):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts)

    base = checkpoint("llama")
    lora = adapter(base, target_modules=["k_proj", "v_proj"])
    joined = edited_gguf(written(base, tmp_path), tmp_path / "joined.gguf", tensors=join)
    assert_as_peft(exact_logits(joined, lora=lora), base, lora)


def test_rotated_and_scaled_weights(tmp_path):
    base = checkpoint("llama")
    lora, plain = adapter(base), written(base, tmp_path)
    scaled = edited_gguf(plain, tmp_path / "scaled.gguf", tensors=factored_out)
    for model in (rotated_gguf(plain, tmp_path / "rotated.gguf", 32), scaled):
        assert_as_peft(exact_logits(model, lora=lora), base, lora)
    assert_as_peft(exact_logits(merged(scaled, lora, tmp_path)), base, (lora, 0.5))


def test_a_plugins_architecture():
    base, plugin = checkpoint("olmo2"), seamline.__path__[0] + "/examples/olmo2.py"
    assert_as_peft(exact_logits(base, lora=adapter(base), plugin=plugin), base, adapter(base))


def test_a_folder_alone_finds_its_base():
    base = checkpoint("llama")
    assert_as_peft(exact_logits(adapter(base)), base, adapter(base))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_an_embedder(name, tmp_path):
    import peft
    from transformers import AutoModel

    base, whole = embedder(name), shutil.copytree(embedder(name), tmp_path / "merged")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModel.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "lora")
    model.merge_and_unload().save_pretrained(whole)
    with seamline.load(tmp_path / "lora", devices="cpu") as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), expected_vectors(whole, normalize_embeddings=True), atol=2e-3)
    assert not np.allclose(expected_vectors(base), expected_vectors(whole), atol=2e-2)


@pytest.mark.slow
def test_a_module_for_each_expert(tmp_path):
    """As PEFT saved them before transformers stacked its experts. Here only one expert has an adapter."""
    base, module, rng = checkpoint("mixtral"), "model.layers.0.block_sparse_moe.experts.1.w3", np.random.default_rng(0)
    rows, columns = load_file(base / "model.safetensors")[f"{module}.weight"].shape
    a, b = rng.normal(0, 0.2, (2, columns)).astype("f"), rng.normal(0, 0.5, (rows, 2)).astype("f")
    factors = {f"base_model.model.{module}.lora_{part}.weight": x for part, x in (("A", a), ("B", b))}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    whole = shutil.copytree(base, tmp_path / "merged")
    tensors = load_file(base / "model.safetensors")
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + 2 * b @ a
    save_file(tensors, whole / "model.safetensors", {"format": "pt"})
    np.testing.assert_allclose(exact_logits(base, lora=tmp_path), expected_logits(whole), atol=5e-4)
    assert worst_kl(expected_logits(whole), expected_logits(base)) > KL_LIMIT


@pytest.mark.programs
@pytest.mark.parametrize("name", quick_for(["llama", "phi3", "qwen2"], "llama"))
def test_llama_cpps_files_in_each_pairing(name):
    base = checkpoint(name)
    lora = adapter(base, target_modules=r".*(_proj|embed_tokens)")
    for model, given in [(gguf_of(base), lora), *((each, adapter_gguf(lora, base)) for each in (base, gguf_of(base)))]:
        assert_as_peft(exact_logits(model, lora=given), base, lora)


@pytest.mark.slow
def test_a_real_model():
    text = "The tide went out at six, and by noon the boats lay on their sides in the mud. Nobody had told the gulls."
    lora = adapter(SMOLLM2, r=16, lora_alpha=32, strength=0.03)
    with seamline.load(lora, devices="cpu", context=64) as llm:
        tokens = tuple(llm.tokenizer.encode(text))
        actual = llm.logits(tokens)
    wanted = peft_logits(SMOLLM2, (lora, 1), tokens=tokens)
    assert worst_kl(wanted, actual) < KL_LIMIT < worst_kl(wanted, expected_logits(SMOLLM2, tokens)) / 100
