"""The short cuts that sampling takes over a whole row, and the kernels, against plain definitions."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from text_support import CONTROL, byte_tokenizer

from seamline.backends.cpu.isa import runnable_isas
from seamline.backends.cpu.sampling import SamplingKernel
from seamline.errors import NumericsError, OptionError
from seamline.text import Sampler, Sampling, row_logprobs

each_isa = pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0}


def zipf(size, steepness, seed=0):
    return (-steepness * np.log(np.random.default_rng(seed).permutation(size) + 1.0)).astype(np.float32)


@each_isa
@given(
    st.integers(1, 9000),
    st.integers(1, 160),
    st.sampled_from([0, 1, 6]),
    st.sampled_from([0, 0.5, 0.999]),
    st.booleans(),
)
def test_the_kernel_ranks_as_a_full_sort_does(isa, size, k, decimals, banned_share, ascending):
    random = np.random.default_rng(size)
    logits = random.normal(-1, size=size).round(decimals).astype(np.float32)
    logits[random.random(size) < banned_share] = -np.inf
    if ascending:
        logits.sort()
    best = [token for token in np.argsort(-logits, kind="stable")[:k].tolist() if np.isfinite(logits[token])]
    kernel = SamplingKernel(size, size, top_k=k, top_p=1, min_p=0, temperature=1, bans=(), isa=isa)
    tokens, is_finite = kernel.rank(logits, k)
    assert (tokens.tolist(), is_finite) == (best, np.isfinite(logits).all())


@each_isa
@pytest.mark.parametrize("keywords", [{}, {"ignore_eos": True, "top_k": 128, "top_p": 1, "min_p": 0}])
def test_the_kernel_draws_the_same_tokens(isa, keywords):
    rows = [zipf(5003, 1, seed) for seed in range(300)]
    for row in rows:
        row[7] = 0.5
    samplers = [
        Sampler(Sampling(seed=3, **keywords), 5003, [7], [], None, k) for k in (partial(SamplingKernel, isa=isa), None)
    ]
    compiled, plain = (list(map(sampler.sample, rows)) for sampler in samplers)
    assert compiled == plain
    assert len(set(compiled)) > 100
    assert (7 in compiled) == (not keywords)


@given(st.integers(0, 699), st.sampled_from([np.nan, -np.nan, np.inf, -np.inf]), st.sampled_from([{}, {"top_k": 0}]))
def test_one_logit_that_is_not_finite_is_found_anywhere(token, value, keywords):
    logits = zipf(700, 1)
    logits[token] = value
    with pytest.raises(NumericsError, match=f"token {token} is"):
        Sampler(Sampling(**keywords), 700, [], [], None, SamplingKernel).sample(logits)


def test_the_kernel_reads_only_rows_that_it_understands():
    sampler, row = Sampler(Sampling(temperature=0), 300, [], [], None, SamplingKernel), zipf(300, 1)
    unusual = [row.astype(np.float64), row.astype(np.float16), row.astype(">f4"), np.repeat(row, 2)[::2]]
    assert {sampler.sample(each) for each in (row, *unusual)} == {row.argmax()}
    for wrong in (row[:200], row[None], row[:, None], np.array(1, np.float32)):
        with pytest.raises(OptionError, match="one row of 300"):
            sampler.sample(wrong)


@pytest.mark.parametrize("steepness", [0.3, 1.1, 3])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"top_p": 0.6},
        {"top_p": 0.97},
        {"min_p": 0.003},
        {"top_p": 0.7, "min_p": 0.001},
        {"top_k": 900, "top_p": 0.9},
    ],
    ids=str,
)
def test_draws_from_a_whole_row_follow_the_distribution_of_transformers(steepness, keywords):
    logits, settings = zipf(6001, steepness), PLAIN | {"temperature": 2.0} | keywords
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for warper, setting in [
        (transformers.TopKLogitsWarper, settings["top_k"] or len(logits)),
        (transformers.TopPLogitsWarper, settings["top_p"]),
        (transformers.MinPLogitsWarper, settings["min_p"]),
        (transformers.TemperatureLogitsWarper, settings["temperature"]),
    ]:
        scores = warper(setting)(None, scores)
    expected = scores[0].softmax(0).numpy()
    sampler = Sampler(Sampling(**settings), len(logits), [], [], None, SamplingKernel)
    shares = np.bincount([sampler.sample(logits) for _ in range(1000)], minlength=len(logits)) / 1000
    assert not shares[expected == 0].any()
    for order in (np.argsort(-logits), np.arange(len(logits))):
        assert np.abs((shares - expected)[order].cumsum()).max() < 0.055  # Kolmogorov's bound at 0.5%


def test_top_p_is_exact_where_the_sample_of_the_row_misleads():
    logits = np.full(3100, -1, np.float32)
    logits[::31] = -np.arange(100) / 10 + 2
    kept = transformers.TopPLogitsWarper(0.5)(None, torch.tensor(logits)[None])[0].isfinite().sum()
    sampler = Sampler(Sampling(**(PLAIN | {"top_p": 0.5, "temperature": 1e9})), len(logits), [], [])
    ranks = np.argsort(np.argsort(-logits, kind="stable"))[[sampler.sample(logits) for _ in range(1000)]]
    assert 0.99 * kept < ranks.max() < kept


def test_logprobs_are_those_of_the_raw_row_with_each_tokens_bytes():
    tokenizer, logits = byte_tokenizer({"<end>": CONTROL}), zipf(300, 1) + 90
    first, _ = tokenizer.encode("é")
    logits[[256, first, 299]] = [93, 92, 91]
    expected = torch.tensor(logits, dtype=torch.float64).log_softmax(0)
    found = row_logprobs(logits, first, 3, tokenizer)
    assert (found.token, found.bytes, found.text) == (first, b"\xc3", "\ufffd")
    assert [(each.token, each.bytes) for each in found.top] == [(256, b"<end>"), (first, b"\xc3"), (299, b"")]
    for each in (found, *found.top):
        assert each.logprob == pytest.approx(expected[each.token].item(), abs=1e-6)
    assert row_logprobs(logits, 0, 0, tokenizer).top == ()
