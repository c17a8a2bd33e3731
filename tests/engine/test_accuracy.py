"""On files made by llama.cpp's own tools, our distance from an exact f32 run against llama.cpp's."""

import pytest

from seamline.benchmarks import accuracy, llama_cpp

pytestmark = pytest.mark.programs


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
@pytest.mark.slow
def test_kl_is_at_most_a_quarter_above_llama_cpps(kind):
    measured = accuracy.measure(llama_cpp.smollm2_gguf(kind), tokens=1100)
    assert measured.tokens >= 1000
    assert measured.ratio <= 1.25


def test_high_precision_is_ten_times_closer():
    assert accuracy.measure(llama_cpp.smollm2_gguf("Q4_K_M"), tokens=1100, precision="high").ratio <= 0.1
