"""What the cpu back end promises of the convolution and the recurrence, beyond their values."""

from functools import partial

import numpy as np
import pytest
from op_cases import addressing_of
from wide_isas import use_isa

import seamline
from seamline.backends.cpu.isa import HOST, X86, runnable_isas
from seamline.graph import I32, Builder, Symbol
from seamline.graph.state_ops import FROM_ZERO

TOKENS, WIDTH = 40, 2 * 2 * 9 + 4 * 70 + 2 * 4
each_isa = pytest.mark.parametrize("isa", [isa.name for isa in runnable_isas()])


def compiled(bound, threads):
    """All three kinds of scan, side by side on the columns of one input."""
    g, count = Builder(), Symbol("T", bound)
    x, addressing = g.input("x", (count, WIDTH)), tuple(g.input(name, (count,), I32) for name in ("loads", "stores"))
    *parts, log_decay, beta = g.split(x, 18, 18, 280, 4, 4)
    q, k, v = map(g.split_heads, parts, (9, 9, 70))
    recur = partial(g.recur, addressing=addressing, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    graph = g.finish(
        mixed=g.convolve(g.state("taps", (4, 3, WIDTH)), addressing, x, g.weight("w", (WIDTH, 4))),
        plain=recur(g.state("sums", (4, 4, 9, 70))),
        delta=recur(g.state("memories", (4, 4, 9, 70)), delta=True),
    )
    weights = {"w": np.random.default_rng(0).standard_normal((WIDTH, 4))}
    return seamline.compile(graph, weights, devices="cpu", threads=threads, strict=True)


def step(program, x, *runs):
    loads, stores = (np.array(slots, np.int32) for slots in addressing_of(runs))
    results = program(x=x, loads=loads, stores=stores)
    return np.hstack([results[name].reshape(len(x), -1) for name in ("mixed", "plain", "delta")])


@pytest.fixture
def x():
    values = np.random.default_rng(1).normal(0, 0.3, (TOKENS, WIDTH)).astype(np.float32)
    values[:, -8:-4] = -np.abs(values[:, -8:-4]) / 5
    return values


@each_isa
def test_no_bit_depends_on_threads_chunks_snapshots_or_neighbours(x, isa, monkeypatch):
    use_isa(monkeypatch, isa)
    with compiled(TOKENS, threads=1) as program:
        whole = step(program, x, (FROM_ZERO, TOKENS, {}))
    with compiled(1, threads=2) as program:
        one_by_one = [step(program, x[[t]], (t % 3 if t else FROM_ZERO, 1, {0: (t + 1) % 3})) for t in range(TOKENS)]
    assert np.array_equal(np.vstack(one_by_one), whole)
    with compiled(64, threads=5) as program:
        poison = np.full((7, WIDTH), np.nan, np.float32)
        first = step(program, np.vstack([poison, x[:25]]), (FROM_ZERO, 7, {6: 0}), (FROM_ZERO, 25, {12: 1, 24: 2}))
        assert np.array_equal(first[7:], whole[:25])
        second = step(program, np.vstack([x[25:], x[:1], x[13:]]), (2, 15, {0: 2}), (0, 1, {}), (1, 27, {26: 1}))
        assert np.array_equal(second[:15], whole[25:])
        assert np.isnan(second[15]).all()
        assert np.array_equal(second[16:], whole[13:])


@pytest.mark.parametrize("isa", [isa.name for isa in runnable_isas() if HOST == X86])
def test_a_fading_state_never_turns_denormal_and_the_caller_keeps_its_denormals(x, isa, monkeypatch):
    use_isa(monkeypatch, isa)
    x[:, -8:-4], x[1:, -4:] = -3, 0
    with compiled(TOKENS, threads=1) as program:
        sizes = np.abs(step(program, x, (FROM_ZERO, TOKENS, {}))[:, WIDTH:])
    tiny = np.finfo(np.float32).tiny
    assert tiny <= sizes[sizes > 0].min() < 10 * tiny
    assert tiny * np.float32(0.5) > 0
