"""The kernels that quantize, against the gguf package and llama-quantize."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import quants
from quant_support import dequantized, ggml_type, rms, tensors_of
from tiny_gguf import EXPERTS, LLAMA, write_tiny

from seamline.backends.cpu.encoder import Encoder
from seamline.backends.cpu.isa import ISA_VARIABLE, runnable_isas
from seamline.benchmarks import llama_cpp
from seamline.engine.loading import describe
from seamline.formats.codec import all_finite, decode
from seamline.graph.dtypes import DTYPES
from seamline.options import Options

K_TYPES = ("q4_k", "q5_k", "q6_k")
WIDE = replace(LLAMA, layers=1, width=256, ffn=256, head_size=64)
rng = np.random.default_rng(0)
GAUSSIAN = rng.normal(0, 0.02, (64, 512)).astype(np.float32)
SAMPLES = {
    "gaussian": GAUSSIAN,
    "heavy tails": rng.standard_t(3, GAUSSIAN.shape),
    "positive": GAUSSIAN + 0.2,
    "negative": GAUSSIAN - 0.2,
    "tiny": GAUSSIAN / 200,
    "sparse": GAUSSIAN * (rng.random(GAUSSIAN.shape) < 0.05),
    "ternary": rng.integers(-1, 2, GAUSSIAN.shape),
    "constant groups": np.repeat(GAUSSIAN[:, :16], 32, axis=1),
}


def encoded(values, name, source="f32", threads=2):
    encoder = Encoder(threads)
    try:
        stored = quants.quantize(np.asarray(values, np.float32), ggml_type(source)).view(np.uint8)
        return encoder.convert(stored, DTYPES[source], DTYPES[name])
    finally:
        encoder.close()


def error_of(values, name):
    return rms(dequantized(encoded(values, name), name) - values)


@pytest.mark.parametrize("name", ["f32", "f16", "bf16", "q8_0", "q4_0", "q5_0", "q5_1"])
def test_simple_types_get_the_bytes_of_the_gguf_package(name):
    values = np.concatenate([*SAMPLES.values(), np.zeros((1, 512))], dtype=np.float32)
    wanted = quants.quantize(values, ggml_type(name)).view(np.uint8)
    assert np.array_equal(dequantized(encoded(values, name), name), dequantized(wanted, name))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_floats_may_have_any_width(name):
    values = GAUSSIAN[:3, :7]
    assert np.array_equal(encoded(values, name), quants.quantize(values, ggml_type(name)).view(np.uint8))


@pytest.mark.parametrize(("name", "group", "levels"), [("q4_k", 32, 16), ("q5_k", 32, 32), ("q6_k", 16, 64)])
def test_the_search_beats_a_grid_between_the_extremes(name, group, levels):
    """Though that grid's scales are exact, and ours have few bits."""
    groups = GAUSSIAN.reshape(-1, group)
    high = np.abs(groups).max(1, keepdims=True) if name == "q6_k" else groups.max(1, keepdims=True)
    low = -high if name == "q6_k" else groups.min(1, keepdims=True)
    step = (high - low) / (levels - 1)
    assert error_of(GAUSSIAN, name) < 0.96 * rms(np.round((groups - low) / step) * step + low - groups)


@pytest.mark.parametrize("name", K_TYPES)
def test_zeros_stay_zeros(name):
    assert error_of(np.zeros((1, 256)), name) == 0


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q5_0", "q5_1", *K_TYPES])
def test_values_down_to_the_smallest_floats_stay_small(name):
    sizes = 10.0 ** np.arange(-45, 4)[:, None]
    values = rng.normal(0, sizes, (len(sizes), 512))
    values[:, 256:288] = 1e-38
    assert (np.abs(dequantized(encoded(values, name), name) - values) < 0.6 * sizes + 1e-5).all()


@pytest.mark.parametrize("name", K_TYPES)
def test_bytes_depend_only_on_the_values(name, monkeypatch):
    values = dequantized(quants.quantize(SAMPLES["heavy tails"].astype(np.float32), ggml_type("bf16")), "bf16")
    wanted = encoded(values, name, threads=1)
    for isa in runnable_isas():
        monkeypatch.setenv(ISA_VARIABLE, isa.name)
        assert np.array_equal(encoded(values, name, source="bf16", threads=3), wanted)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["f16", "bf16", "q8_0", "q4_0", "q5_0", "q5_1", "q1_0", "q2_0", *K_TYPES])
def test_a_value_that_is_not_finite_is_not_hidden(name, fault):
    values = GAUSSIAN[:2].copy()
    values[1, 300] = fault
    stored = encoded(values, name)
    assert np.isfinite(dequantized(stored, name)).all(axis=1).tolist() == [True, False]
    assert [all_finite(row, DTYPES[name]) for row in stored] == [True, False]


def real_weights(model, names):
    weights = describe(model, Options(), download=True).stored_weights
    rows = (decode(weights[name].rows(slice(0, 200)), weights[name].type.dtype) for name in names)
    return {f"{model} {name}": np.resize(values, (256, 256)) for name, values in zip(names, rows, strict=True)}


@pytest.mark.programs
@pytest.mark.parametrize("name", K_TYPES)
def test_weight_error_is_no_more_than_llama_quantizes(name, tmp_path):
    matrices = ["token_embd.weight", "blk.0.attn_output.weight", "blk.3.ffn_up.weight", "blk.11.ffn_down.weight"]
    samples = SAMPLES | real_weights(llama_cpp.SMOLLM2, matrices) | real_weights("openai-community/gpt2", matrices)
    places = {f"blk.{layer}.ffn_up.weight": sample for layer, sample in enumerate(samples)}

    def fill(tensor, data):
        if tensor in places:
            data[:] = np.resize(samples[places[tensor]], data.shape)

    source = write_tiny(tmp_path / "f32.gguf", replace(WIDE, layers=len(samples)), fill)
    originals, theirs = tensors_of(source), tensors_of(llama_cpp.quantize(source, tmp_path / "out.gguf", name))
    for tensor, sample in places.items():
        values = originals[tensor].data
        assert theirs[tensor].tensor_type == ggml_type(name)
        assert error_of(values, name) <= 1.02 * rms(dequantized(theirs[tensor].data, name) - values), sample


@pytest.mark.programs
@pytest.mark.parametrize("label", ["q8_0", "q4_0", "q6_k", "q4_k_m", "q5_k_m"])
@pytest.mark.parametrize(
    "shape",
    [
        replace(WIDE, layers=17, heads=1, kv_heads=1),
        replace(WIDE, layers=9, width=96, head_size=20, tied=True),
        replace(WIDE, layers=80, heads=2, kv_heads=1, ffn=32),
        replace(WIDE, layers=9, architecture="phi3", kv_heads=1, ffn=32),
        replace(WIDE, layers=3, kv_heads=1, ffn=32, extra_keys=EXPERTS.extra_keys),
    ],
    ids=["plain", "odd widths", "80 layers", "fused", "8 experts"],
)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(shape, label, tmp_path):
    source = write_tiny(tmp_path / "f32.gguf", shape)
    theirs = tensors_of(llama_cpp.quantize(source, tmp_path / "out.gguf", label))
    ours = describe(source, Options(quantize=label), download=False).weights
    assert {name: w.type.dtype.name for name, w in ours.items()} == {
        name: tensor.tensor_type.name.lower() for name, tensor in theirs.items()
    }
