import math

import gguf
import numpy as np
import pytest

from seamline.benchmarks import exact, llama_cpp, llama_cpp_logits
from seamline.benchmarks.accuracy import PROSE, Reference, mean_kl
from seamline.benchmarks.processes import BenchmarkError
from seamline.benchmarks.shapes import Shape, write_shape
from seamline.formats import open_model


def test_kl_has_the_right_direction_and_ignores_shifts():
    fair = np.zeros((100, 2), np.float32)
    biased = np.log(np.tile(np.float32([0.9, 0.1]), (100, 1))) + 200
    assert mean_kl(fair, biased) == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1), rel=1e-4)
    assert mean_kl(biased, biased) == 0


def test_logits_that_would_broadcast_are_refused():
    with pytest.raises(BenchmarkError, match="cannot be compared"):
        mean_kl(np.zeros((4, 2), np.float32), np.zeros((1, 2), np.float32))


def test_another_architecture_has_no_exact_run(tmp_path):
    write_shape(Shape("qwen3", 1, 256, 256, 4, 2, 64, 300, 128, 1e4), "F32", tmp_path / "m.gguf")
    with pytest.raises(BenchmarkError, match="no exact run"):
        exact.final_hidden_states(open_model(tmp_path / "m.gguf"), [1])


@pytest.mark.programs
def test_the_prose_is_long_enough():
    assert len(llama_cpp_logits.tokenize(llama_cpp.smollm2_gguf("F32"), PROSE)) > 2048


@pytest.mark.programs
@pytest.mark.parametrize(("kind", "least", "most"), [("F32", 0, 1e-5), ("Q4_K_M", 1e-4, 0.02)])
@pytest.mark.slow
def test_llama_cpp_differs_from_the_exact_run_only_by_its_rounding(kind, least, most):
    # 600 tokens take llama.cpp two batches.
    assert least < Reference(llama_cpp.smollm2_gguf(kind), tokens=600).llama_cpp_divergence() < most


@pytest.mark.programs
def test_the_exact_run_honours_rope_divisors_and_an_untied_head(tmp_path):
    write_shape(Shape("llama", 2, 256, 256, 4, 2, 64, 300, 128, 1e4), "F32", tmp_path / "plain.gguf", fill=True)
    plain = gguf.GGUFReader(tmp_path / "plain.gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for key, field in plain.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in plain.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.add_tensor("rope_freqs.weight", np.linspace(2, 8, 32, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model, ids = open_model(tmp_path / "m.gguf"), list(range(64))
    logits = exact.final_hidden_states(model, ids) @ exact.output_matrix(model).T
    np.testing.assert_allclose(logits, llama_cpp_logits.logits(tmp_path / "m.gguf", ids), atol=5e-3)
