import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_support import CONTROL, NORMAL, byte_tokenizer

from seamline.backends.cpu import sampling as cpu_sampling
from seamline.backends.cpu.sampling import SamplingKernel
from seamline.engine.batching.samplers import new_sampler
from seamline.errors import NumericsError, OptionError
from seamline.text import Sampler, Sampling
from seamline.text.sampling import candidates

PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0}
PROBABILITIES = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


def draw(count, logits=LOGITS, history=(), end_ids=(), **keywords):
    """With kernels and without, which must agree."""
    logits = np.array(logits, np.float32)
    logits.flags.writeable = False
    sampling = Sampling(**(PLAIN | keywords))
    samplers = [Sampler(sampling, len(logits), end_ids, history, None, each) for each in (SamplingKernel, None)]
    compiled, plain = ([sampler.sample(logits) for _ in range(count)] for sampler in samplers)
    assert compiled == plain or sampling.seed is None
    return compiled


@pytest.mark.parametrize(
    ("keywords", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 2}, PROBABILITIES**0.5),
        ({"temperature": 0}, [1, 0, 0, 0, 0]),
        ({"temperature": 5e-324}, [1, 0, 0, 0, 0]),
        ({"top_k": 2}, [4, 3, 0, 0, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.8}, [40, 30, 15, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.2}, [40, 30, 15, 10, 0]),
        ({"min_p": 1}, [1, 0, 0, 0, 0]),
        # The entropy is 1.39, and the surprises are 0.92, 1.20, 1.90, 2.30 and 3.00.
        ({"typical_p": 0.25}, [0, 1, 0, 0, 0]),
        ({"typical_p": 0.25, "temperature": 0}, [0, 1, 0, 0, 0]),
        ({"typical_p": 0.75}, [40, 30, 15, 0, 0]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [0, 0, 15, 10, 5]),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, [0, 30, 15, 10, 5]),
        ({"xtc_probability": 1, "xtc_threshold": 0.35}, PROBABILITIES),
        ({"xtc_probability": 0.25, "xtc_threshold": 0.2}, 0.75 * PROBABILITIES + np.array([0, 30, 15, 10, 5]) / 240),
        ({"logit_bias": {4: math.log(8), 0: -math.inf}}, [0, 30, 15, 10, 40]),
        ({"logit_bias": [[0, False], [4, math.log(8)]]}, [0, 30, 15, 10, 40]),
        # The logits' standard deviation is 0.749, and they lie 0, 0.29, 0.98, 1.39 and 2.08 under the best.
        ({"top_n_sigma": 1.4}, [40, 30, 15, 0, 0]),
        ({"top_n_sigma": 1.2}, [4, 3, 0, 0, 0]),
        ({"min_keep": 3, "top_p": 0.1}, [40, 30, 15, 0, 0]),
        ({"min_keep": 2, "min_p": 1}, [4, 3, 0, 0, 0]),
        ({"min_keep": 2, "typical_p": 0.1}, [4, 3, 0, 0, 0]),
        ({"min_keep": 4, "xtc_probability": 1, "xtc_threshold": 0.12}, PROBABILITIES),
        # The entropy is 0.865 of the most.
        ({"dynatemp_range": 1}, PROBABILITIES ** (1 / (2 * 0.865))),
        ({"dynatemp_range": 1, "dynatemp_exponent": 10}, PROBABILITIES ** (1 / (2 * 0.865**10))),
        ({"ignore_eos": True}, [40, 0, 15, 10, 5]),
        ({"ignore_eos": True, "logit_bias": {1: 100}}, [40, 0, 15, 10, 5]),
        # The order of the chain: each of these would keep other tokens if its two steps were swapped.
        ({"logit_bias": {4: 9}, "top_k": 1}, [0, 0, 0, 0, 1]),
        ({"top_k": 2, "typical_p": 0.25}, [1, 0, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [1, 0, 0, 0, 0]),
        ({"typical_p": 0.25, "top_p": 0.1}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.55, "min_p": 0.5}, [4, 3, 0, 0, 0]),
        ({"min_p": 0.5, "xtc_probability": 1, "xtc_threshold": 0.12}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.5, "temperature": 1000}, [1, 1, 0, 0, 0]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("top_k", [0, 40])
def test_each_option_gives_its_distribution(keywords, weights, top_k):
    counts = Counter(draw(1500, end_ids={1, 77}, **({"top_k": top_k} | keywords)))
    assert set(counts) == set(np.flatnonzero(weights))
    assert [counts[token] / 1500 for token in range(5)] == pytest.approx(weights / np.sum(weights), abs=0.04)


@pytest.mark.parametrize(
    ("logits", "history", "keywords", "expected"),
    [
        ([3, 2, 1], [0], {}, [0, 0, 0]),
        ([3, 2, 1.2], [], {"repeat_penalty": 3}, [0, 1, 2, 0]),
        ([-1, -2, -5], [], {"repeat_penalty": 3}, [0, 1, 0]),
        ([3, 2, 0], [], {"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ([3, 2.1, 0], [], {"frequency_penalty": 0.5}, [0, 0, 1, 0, 1]),
        ([3, 2, 1], [2], {"presence_penalty": -5}, [2, 2]),
        ([3, 2, 1], [0, 1], {"presence_penalty": 9, "repeat_last_n": 1}, [0, 1, 0]),
        ([3, 2, 1], [0, 1], {"presence_penalty": 9, "repeat_last_n": 2}, [2, 0, 1]),
        ([3, 2, 1], [0], {"presence_penalty": 9, "repeat_last_n": 0}, [0, 0]),
        ([3, 2, 1], [0] + [2] * 64, {"presence_penalty": 9}, [0]),
        ([3, 2, 1], [0] + [2] * 64, {"presence_penalty": 9, "repeat_last_n": -1}, [1]),
        ([0, 3], [0], {"logit_bias": {0: 4}, "repeat_penalty": 2}, [1]),  # the bias is penalised too
        ([3, 2], [0], {"presence_penalty": 9, "top_k": 1, "temperature": 1}, [1]),
        ([1e20, 2e20], [0], {"repeat_penalty": 1e-30, "temperature": 1}, [0]),
    ],
)
def test_penalties_count_the_prompt_and_the_reply(logits, history, keywords, expected):
    assert draw(len(expected), logits, history, **({"temperature": 0} | keywords)) == expected


def test_only_a_seed_repeats_a_reply():
    assert draw(60, seed=1) == draw(60, seed=1)
    assert draw(60, seed=1) != draw(60, seed=2)
    assert draw(60, seed=None) != draw(60, seed=None)


@given(st.integers(1, 9000), st.integers(0, 200), st.sampled_from([0, 1, 6]), st.sampled_from([0, 0.5, 0.999]))
def test_top_k_equals_a_full_sort(size, k, decimals, banned_share):
    random = np.random.default_rng(size)
    logits = random.normal(size=size).round(decimals).astype(np.float32)
    logits[random.random(size) < banned_share] = -np.inf
    best = np.argsort(-logits, kind="stable")[: k or None]
    assert candidates.top_k(logits, k).tolist() == sorted(best[np.isfinite(logits[best])])


@pytest.mark.parametrize("mass", [0.1, 0.5, 0.9, 0.99])
def test_filters_keep_the_tokens_that_transformers_keeps(mass):
    import torch
    import transformers

    scores = np.random.default_rng(1).normal(0, 3, 5000)
    for ours, warper in [
        (candidates.top_p, transformers.TopPLogitsWarper),
        (candidates.typical, transformers.TypicalLogitsWarper),
        (candidates.min_p, transformers.MinPLogitsWarper),
    ]:
        expected = warper(mass)(None, torch.tensor(scores)[None])[0].numpy()
        assert sorted(ours(scores, mass)) == np.flatnonzero(np.isfinite(expected)).tolist()


@pytest.mark.parametrize("logits", [[1, math.nan, 2], [1, math.inf, 2], [1, -math.inf, 2], [-math.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_never_become_a_token(logits, temperature):
    with pytest.raises(NumericsError, match="logit of token"):
        draw(1, logits, temperature=temperature)


def test_impossible_biases_are_refused():
    with pytest.raises(OptionError, match=r"token 5.*0 to 4"):
        draw(1, logit_bias={5: 1})
    with pytest.raises(OptionError, match="ban every token"):
        draw(1, [1, 2], end_ids=[0], ignore_eos=True, logit_bias={1: -math.inf})


@pytest.mark.parametrize(
    ("keywords", "released"),
    [
        ({"top_k": 40}, [1858, 2483, 0, 0, 197, 1019]),
        ({"top_k": 40, "repeat_penalty": 1.5}, [1858, 2483, 0, 0, 2162, 501]),
        ({}, [1863, 0, 2505, 1965, 1766, 2307]),
        ({"top_p": 0.9}, [1934, 579, 0, 0, 2483, 2680]),
        ({"top_p": 0.3}, [1965, 0, 0, 0, 929, 411]),
        ({"min_p": 0.07}, [1447, 0, 0, 0, 2376, 822]),
        ({"min_p": 0.001}, [1936, 567, 0, 0, 2483, 2680]),
        ({"top_k": 500}, [1941, 501, 0, 0, 2483, 2680]),
        ({"top_k": 40, "typical_p": 0.8}, [1233, 1965, 929, 929, 0, 0]),
        ({"top_k": 40, "xtc_probability": 0.5, "xtc_threshold": 0.05}, [2483, 1447, 1019, 2787, 2466, 0]),
        ({"top_n_sigma": 3}, [1965, 0, 0, 0, 2483, 2483]),
    ],
    ids=str,
)
def test_a_seed_gives_the_tokens_that_it_gave_in_the_last_release(keywords, released):
    assert draw(6, -np.log(np.arange(3001) * 1234 % 3001 + 1.0), **keywords) == released


@pytest.mark.parametrize("top_k", [0, 40, 200])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.9},
        {"min_p": 0.01},
        {"typical_p": 0.5},
        {"top_n_sigma": 1},
        {"min_keep": 400, "top_p": 0.1},
        {"repeat_penalty": 2},
        {"logit_bias": {259: 100, 399: 100}},
        {"grammar": "root ::= !<[0]>*"},
    ],
    ids=str,
)
def test_padding_is_never_drawn(keywords, top_k):
    markers = {"<end>": CONTROL, "other": NORMAL, "last": NORMAL}
    sampling = Sampling(**(PLAIN | keywords | {"top_k": top_k}))
    sampler = new_sampler(sampling, byte_tokenizer(markers, eos_token_id=256), 400, [])
    logits = np.arange(400, dtype=np.float32)
    drawn = {sampler.sample(logits) for _ in range(30)}
    assert max(drawn) == 258


def test_the_kernel_is_compiled_by_the_thread_that_samples(monkeypatch):
    compiled, real = [], cpu_sampling._function
    monkeypatch.setattr(cpu_sampling, "_function", lambda isa: compiled.append(isa) or real(isa))
    sampler = new_sampler(Sampling(temperature=0), byte_tokenizer(), 5, [])
    assert not compiled
    assert [sampler.sample(LOGITS), sampler.sample(-LOGITS), len(compiled)] == [0, 4, 1]
