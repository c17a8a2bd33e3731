"""The infill sampler, against llama.cpp's."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import seamline
from seamline.benchmarks import llama_cpp
from seamline.text.sampling.infill_filter import infill_filter


@pytest.mark.programs
@pytest.mark.slow
def test_it_leaves_the_tokens_that_llama_cpp_leaves():
    model = llama_cpp.smollm2_gguf("Q8_0")
    vocabulary, rng = seamline.load_tokenizer(model)._vocabulary, np.random.default_rng(0)
    related = [
        token for token, text in enumerate(vocabulary.tokens) if "Ġreturning".startswith(text) or text in "ĠĠĠĠĠ"
    ]
    pool, ends = [*related, *range(1000, 1012), *vocabulary.end_ids], vocabulary.end_ids
    cases = []
    for _ in range(2000):
        tokens = rng.choice(pool, rng.integers(1, 20), replace=False)
        cases.append((tokens, rng.normal(-4.0 * np.isin(tokens, list(ends)), rng.uniform(0.1, 2))))
    lines = "".join(" ".join(f"{token} {score}" for token, score in zip(*case, strict=True)) + "\n" for case in cases)
    program = llama_cpp.own_program(Path(__file__).with_name("llama_infill.cpp"))
    printed = subprocess.run([program, model], input=lines, capture_output=True, text=True, check=True).stdout

    def guesses(tokens):
        return {"end" if token in ends else token for token in map(int, tokens)}

    wanted = [guesses(line.split()) for line in printed.splitlines()]
    assert [guesses(infill_filter(vocabulary, *case)[0]) for case in cases] == wanted
    assert sum(each == {"end"} for each in wanted) > 50 < sum(len(each) > 1 for each in wanted)
