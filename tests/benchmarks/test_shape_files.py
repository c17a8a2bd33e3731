from dataclasses import replace
from math import prod

import numpy as np
import pytest
from tiny_gguf import relative_error

import seamline
from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.benchmarks.processes import BenchmarkError
from seamline.benchmarks.shapes import MIXES, SHAPES, Shape, write_shape
from seamline.formats import open_model
from seamline.formats.codec import decode
from seamline.formats.gguf_header import TENSOR_TYPES


def small(model: str, layers: int = 1) -> Shape:
    keys = {key: 256 if "feed_forward" in key else value for key, value in SHAPES[model].extra_keys.items()}
    sizes = {"width": 256, "ffn": 256, "heads": 4, "kv_heads": 2, "head_size": 64, "vocab": 300}
    if "ssm.inner_size" in keys:
        keys |= {"ssm.inner_size": 512, "ssm.time_step_rank": 4, "ssm.group_count": 2}
        keys |= {"expert_count": 16} if "expert_count" in keys else {}
        layers = max(layers, 6)  # so that one of them attends
    if "attention.kv_lora_rank" in keys:  # the experts' rows are no whole blocks of a K type, as in DeepSeek-V2-Lite
        keys |= {"expert_count": 12, "expert_feed_forward_length": 96}
        sizes, layers = sizes | {"kv_heads": 1}, max(layers, 2)
    if "attention.shared_kv_layers" in keys:
        keys |= {"attention.sliding_window_pattern": 2, "attention.shared_kv_layers": 2 * ("expert_count" not in keys)}
        layers = max(layers, 4)
    layers = max(layers, SHAPES[model].count("loop.end"))
    return replace(SHAPES[model], layers=layers, extra_keys=keys, **sizes)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("llama-3.2-1b", 1.24),
        ("phi-3-mini", 3.82),
        ("qwq-32b", 32.76),
        ("qwen3.5-0.8b", 0.75),
        ("qwen3.5-4b", 4.21),
        ("qwen3.5-35b-a3b", 34.66),
        ("granite-4.0-h-1b", 1.46),
        ("deepseek-v2-lite", 15.71),
        ("glm-4.7-flash", 29.94),
        ("gemma-4-e2b", 4.63),
        ("gemma-4-26b-a4b", 25.23),
    ],
)
def test_a_shape_has_its_models_parameter_count(tmp_path, model, billions):
    write_shape(model, "Q4_K_M", tmp_path / "m.gguf")
    tensors = open_model(tmp_path / "m.gguf").tensors.values()
    assert round(sum(prod(tensor.type.shape) for tensor in tensors) / 1e9, 2) == billions


@pytest.mark.parametrize("mix", MIXES)
def test_random_weights_have_the_spread_of_trained_ones(tmp_path, mix):
    write_shape(small("phi-3-mini"), mix, tmp_path / "m.gguf", fill=True)
    tensors = open_model(tmp_path / "m.gguf").tensors
    assert TENSOR_TYPES[MIXES[mix]] in {tensor.type.dtype for tensor in tensors.values()}
    for name in (name for name in tensors if not name.endswith(".scale")):
        values = decode(tensors[name].data(), tensors[name].type.dtype)
        mean, deviation = (1, 0) if "norm" in name else (0, 0.02)
        assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.005), name


def test_gpt_oss_has_the_published_files_size_and_types(tmp_path):
    write_shape(replace(SHAPES["gpt-oss-20b-8l"], layers=24), "MXFP4", tmp_path / "m.gguf")
    tensors = open_model(tmp_path / "m.gguf").tensors
    assert round(sum(prod(tensor.type.shape) for tensor in tensors.values()) / 1e9, 2) == 20.91
    types = {
        "ffn_up_exps.weight": "mxfp4",
        "attn_q.weight": "q8_0",
        "ffn_up_exps.bias": "f32",
        "attn_sinks.weight": "f32",
    }
    assert {name: tensors[f"blk.0.{name}"].type.dtype.name for name in types} == types
    with pytest.raises(BenchmarkError, match="not whole Q8_0 blocks"):
        write_shape(replace(SHAPES["gpt-oss-20b-8l"], width=2896), "Q8_0", tmp_path / "m.gguf")


@pytest.mark.programs
def test_both_engines_agree_on_gpt_oss_in_mxfp4(tmp_path):
    write_shape(small("gpt-oss-20b-8l", layers=2), "MXFP4", tmp_path / "m.gguf", fill=True)
    with seamline.load(tmp_path / "m.gguf", devices="cpu", context=64, strict=True) as llm:
        assert not llm.plan.warnings
        assert relative_error(llm.logits([1, 2, 3]), llama_cpp_logits.logits(tmp_path / "m.gguf", [1, 2, 3])) < 0.05


def test_an_unknown_shape_or_mix_lists_the_known_ones(tmp_path):
    with pytest.raises(BenchmarkError, match="qwq-32b"):
        write_shape("gpt-9", "Q8_0", tmp_path / "m.gguf")
    with pytest.raises(BenchmarkError, match="Q4_K_M"):
        write_shape("qwq-32b", "Q9", tmp_path / "m.gguf")


@pytest.mark.programs
@pytest.mark.parametrize("model", SHAPES)
def test_llama_cpp_runs_each_architecture(tmp_path, model):
    write_shape(small(model), "Q4_K_M", tmp_path / "m.gguf", fill=True)
    logits = llama_cpp_logits.logits(tmp_path / "m.gguf", [1, 2, 3])
    assert logits.shape == (3, 300)
    assert np.isfinite(logits).all()
    assert logits.std() > 0


@pytest.mark.programs
@pytest.mark.parametrize(
    "model",
    [
        "llama-3.2-1b",
        "qwen3.5-4b",
        "granite-4.0-h-1b",
        "deepseek-v2-lite",
        "gemma-4-e2b",
        "gemma-4-26b-a4b",
        "inkling-2-mini-8l",
    ],
)
@pytest.mark.slow
def test_the_mix_is_the_one_that_llama_quantize_makes(tmp_path, model):
    for mix in ("BF16", "Q4_K_M"):
        write_shape(small(model, layers=16), mix, tmp_path / f"{mix}.gguf", fill=True)
    llama_cpp.quantize(tmp_path / "BF16.gguf", tmp_path / "theirs.gguf", "Q4_K_M")
    ours, theirs = (open_model(tmp_path / name).tensors for name in ("Q4_K_M.gguf", "theirs.gguf"))
    assert {name: each.type for name, each in ours.items()} == {name: each.type for name, each in theirs.items()}
