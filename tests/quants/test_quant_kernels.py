"""Every type of weights, on the cpu back end."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter
from quant_support import DECODABLE, dequantized, ggml_type, random_blocks, rms
from tiny_gguf import LLAMA, relative_error, some_tokens, write_tiny

import seamline
from seamline.backends import host_probe
from seamline.backends.cpu.isa import ISA_VARIABLE, runnable_isas
from seamline.benchmarks import llama_cpp
from seamline.graph import Builder
from seamline.graph.dtypes import DTYPES, I32
from seamline.graph.types import Symbol

WIDTH, ROWS, EXPERTS, TOKENS = 512, 205, 3, 70
ISAS = [isa.name for isa in runnable_isas()]
WIDE = replace(LLAMA, layers=4, width=256, ffn=512, head_size=64, tied=True)
rng = np.random.default_rng(0)


def exact_in_int8(*shape):
    """Whole numbers with 127 in each slab, so that rounding activations hides no error of the weights."""
    x = rng.integers(-127, 128, shape).astype(np.float32)
    x[..., 5::32] = 127
    return x


def assert_close(actual, wanted, tolerance=1e-5):
    assert np.abs(actual - wanted).max() <= tolerance * np.abs(wanted).max()


def check_every_op(name, tokens, tolerance=1e-5, **options):
    stored = {"matrix": random_blocks(name, ROWS, WIDTH), "experts": random_blocks(name, EXPERTS, ROWS, WIDTH)}
    g, count = Builder(), Symbol("T", tokens)
    x, matrix = g.input("x", (count, WIDTH)), g.weight("matrix", (ROWS, WIDTH), DTYPES[name])
    experts = g.weight("experts", (EXPERTS, ROWS, WIDTH), DTYPES[name])
    graph = g.finish(
        product=g.linear(x, matrix),
        routed=g.expert_linear(x, experts, g.input("chosen", (count, 2), I32)),
        taken=g.take_rows(matrix, g.input("rows", (count,), I32)),
    )
    values, rows = exact_in_int8(tokens, WIDTH), (np.arange(tokens) + ROWS - 1) % ROWS
    chosen = np.array([rng.permutation(EXPERTS)[:2] for _ in range(tokens)])
    # One thread takes several bands at a time, as it does in a matrix of real size.
    with seamline.compile(graph, stored, threads=min(tokens, 2), **options) as program:
        result = program(x=values, chosen=chosen, rows=rows)
    matrix, experts = (dequantized(each, name) for each in stored.values())
    assert_close(result["product"], values @ matrix.T, tolerance)
    assert_close(result["routed"], np.einsum("tc,turc->tur", values, experts[chosen]), tolerance)
    assert_close(result["taken"], matrix[rows], 1e-6)


@pytest.mark.parametrize("name", DECODABLE)
def test_ops_agree_with_gguf(name):
    check_every_op(name, 1, devices="cpu")
    check_every_op(name, TOKENS, devices="cpu")


@pytest.mark.parametrize("isa", ISAS[1:])
@pytest.mark.parametrize("name", ["iq1_m", "iq2_xxs", "iq3_s", "tq1_0", "nvfp4", "q1_0", "f8_e4m3"])
@pytest.mark.slow
def test_each_way_of_decoding_on_the_other_instruction_sets(name, isa, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    check_every_op(name, TOKENS if name == "f8_e4m3" else 1, devices="cpu")  # FP8 has its own loop for many


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fast", "high"])
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", DECODABLE)
def test_every_type_on_every_instruction_set(name, isa, precision, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    tolerance = 1e-5 if precision == "fast" else 1e-4
    check_every_op(name, 1, tolerance, devices="cpu", precision=precision)
    check_every_op(name, TOKENS, tolerance, devices="cpu", precision=precision)


def linear_program(name, rows, **options):
    g = Builder()
    product = g.linear(g.input("x", (TOKENS, WIDTH)), g.weight("w", (rows, WIDTH), DTYPES[name]))
    stored = random_blocks(name, rows, WIDTH)
    return seamline.compile(g.finish(y=product), {"w": stored}, **options), stored


@pytest.mark.parametrize("name", DECODABLE)
def test_weights_stay_about_as_large_as_in_the_file(name):
    program, stored = linear_program(name, 64, devices="cpu")
    with program:
        assert program.memory()["cpu"]["weights"] <= 1.04 * stored.nbytes


@pytest.mark.parametrize("name", DECODABLE)
def test_host_weights_stream_through_an_accelerator(name):
    program, stored = linear_program(name, ROWS, devices="sim,cpu", gpu_layers=0)
    with program:
        x = rng.normal(0, 0.01, (TOKENS, WIDTH))
        assert_close(program(x=x)["y"], x @ dequantized(stored, name).T, 2e-3)
        assert "sim:0" in [split["device"] for split in program.plan.to_dict()["phases"]["run"]["splits"]]
        assert program.memory()["sim:0"]["weights"] == 0


def model_of_type(folder, name):
    """Every matrix has that type. The norms undo the blocks' size."""
    reader = GGUFReader(write_tiny(folder / "f32.gguf", WIDE))
    writer = GGUFWriter(folder / f"{name}.gguf", "llama")
    for field in reader.fields.values():
        if field.name.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(field.name, field.contents(), field.types[0])
    size = 16 * rms(dequantized(random_blocks(name, 4, 256), name))
    for tensor in reader.tensors:
        if tensor.data.ndim == 1:
            writer.add_tensor(tensor.name, (tensor.data / size).astype(np.float32))
        else:
            # As int8, the writer takes the shape as it is given, and needs to know nothing of the type.
            shape = tensor.data.shape
            writer.add_tensor(tensor.name, random_blocks(name, *shape).view(np.int8), shape, ggml_type(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / f"{name}.gguf"


def logits_of(path, **options):
    with seamline.load(path, context=32, **options) as llm:
        return llm.logits(some_tokens(20)), llm.plan.to_dict()["devices"][-1]


@pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")
@pytest.mark.parametrize(
    "name", [name if name in ("iq2_s", "q3_k") else pytest.param(name, marks=pytest.mark.slow) for name in DECODABLE]
)
def test_a_model_runs_from_its_file_as_from_memory(name, tmp_path, monkeypatch):
    path = model_of_type(tmp_path, name)
    resident, host = logits_of(path, devices="cpu", threads=1)
    assert relative_error(resident, logits_of(path, devices="reference")[0]) < 0.05
    free = host["weights"] // 2 + host["cache"] + host["compute"]
    monkeypatch.setattr(host_probe, "free_memory", lambda: free)
    mapped, host = logits_of(path, devices="cpu", threads=1)
    assert host["mapped"] > 0
    assert np.array_equal(mapped, resident)


@pytest.mark.programs
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_1", "Q5_1", "IQ3_S", "IQ4_XS", "TQ1_0", "Q1_0", "Q2_0"])
def test_files_of_llama_quantize_run(kind, tmp_path):
    path = llama_cpp.quantize(write_tiny(tmp_path / "f32.gguf", WIDE), tmp_path / "quantized.gguf", kind)
    wanted = logits_of(path, devices="reference")[0]
    assert relative_error(logits_of(path, devices="cpu", precision="high")[0], wanted) < 2e-3
