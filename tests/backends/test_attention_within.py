"""Attention within texts, later cells, positions on axes, and an encoder's products. Right values are float64's."""

import math

import numpy as np
import pytest
from op_cases import Maker, assert_close, attention, ops_of, within

import seamline
from seamline import GraphError, OptionError
from seamline.backends.devices import open_devices
from seamline.graph import Rotary, Symbol
from seamline.passes.pipeline import run_passes
from seamline.passes.target import Target
from seamline.scheduler.speed.op_costs import cost_of

each_device = pytest.mark.parametrize("device", ["reference", "cpu"])


def run(m, y, device="cpu", **options):
    with seamline.compile(m.g.finish(y=y), m.weights, devices=device, strict=True, **options) as program:
        return program(**m.inputs)["y"]


def attended(q, k, v, seen, cap=None):
    """`seen` is [queries, keys]."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("ihd,jhd->hij", q, k) * q.shape[2] ** -0.5
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
    return np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)


@each_device
@pytest.mark.parametrize(
    ("causal", "window", "cap"), [(False, None, None), (True, None, 2.0), (False, 4, None), (True, 4, None)]
)
def test_a_token_sees_only_its_own_text(device, causal, window, cap):
    m, lengths = Maker(), (3, 30, 1, 9)
    y = within(m, lengths, heads=(4, 2), size=8, causal=causal, window=window, soft_cap=cap)
    text, back = np.repeat(range(4), lengths), np.subtract.outer(*[np.arange(43)] * 2)
    seen = np.equal.outer(text, text) & (abs(back) < (window or 99)) & ((back >= 0) | (not causal))
    q, k, v = np.split(m.inputs["x0"].reshape(43, 8, 8), [4, 6], 1)
    assert_close(run(m, y, device), attended(q, k, v, seen, cap), 1e-5)


@each_device
def test_a_window_starts_from_the_token_however_far_ahead_it_sees(device):
    m, position = Maker(), np.arange(40)
    y = attention(m, (40,), (40,), size=8, types=("f32", "f32"), ahead=lambda p: 9 - p % 10, window=6)
    k, v, q = (values for name, values in m.inputs.items() if name.startswith("x"))
    seen = (position > position[:, None] - 6) & (position // 10 <= position[:, None] // 10)
    assert_close(run(m, y, device), attended(q, k, v, seen), 1e-5)


@each_device
def test_each_pair_turns_by_the_position_on_its_axis(device):
    m, positions, axes = Maker(), np.array([[0, 5, 9], [7, 1, 300]]), (2, 0, 1, 1)
    y = m.g.rope(m.floats(2, 1, 8), m.ints(positions, 2, 3), Rotary(8, 100.0, axes=axes))
    x = m.inputs["x0"]
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[:, None, axes] * 100 ** (-np.arange(4) / 4))
    assert_close(run(m, y, device), np.concatenate([turned.real, turned.imag], -1), 1e-5)
    with pytest.raises(GraphError, match=r"positions must be i32\[tokens, 4\]"):
        m.g.rope(y, m.ints(positions, 2, 3), Rotary(8, axes=(0, 1, 2, 3)))


@each_device
def test_the_exact_and_the_quick_gelu(device):
    m = Maker()
    x = m.floats(500, scale=3)
    y, values = m.g.concat([m.g.activation(x, kind) for kind in ("gelu", "gelu_quick")]), m.inputs["x0"].astype(float)
    wanted = [*(v * math.erfc(-v / math.sqrt(2)) / 2 for v in values), *values / (1 + np.exp(-1.702 * values))]
    np.testing.assert_allclose(run(m, y, device), wanted, rtol=1e-6, atol=1e-6)


def encoder(m, most, dtype="f16"):
    """Its inputs are x0, and the places i1 and i2."""
    g, tokens = m.g, m.symbol("T", 1, most)
    x, places = m.floats(tokens, 392), (m.ints([0], tokens), m.ints([1], tokens))
    heads = g.split_heads(g.linear(x, m.weight(64, 392, dtype=dtype)) * 0.05, 32)
    return g.merge_heads(g.attend_within(heads, heads, heads, places, Symbol("S", most), scale=0.2))


def packed(*texts):
    lengths = [len(text) for text in texts]
    positions = np.concatenate([np.arange(length) for length in lengths])
    return {"x0": np.concatenate(texts), "i1": positions, "i2": np.repeat(lengths, lengths)}


def test_a_texts_bits_depend_on_neither_its_neighbours_nor_the_threads():
    m = Maker()
    graph = m.g.finish(y=encoder(m, 600))
    texts = [m.rng.standard_normal((length, 392), np.float32) for length in (5, 230, 1, 26, 200)]
    texts[2][:] = np.nan
    with seamline.compile(graph, m.weights, devices="cpu", threads=1) as program:
        alone = np.concatenate([program(**packed(text))["y"] for text in texts])
    with seamline.compile(graph, m.weights, devices="cpu", threads=3) as program:
        np.testing.assert_array_equal(program(**packed(*texts))["y"], alone)
    assert np.flatnonzero(np.isnan(alone).any(1)).tolist() == [235]


@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 6e-4), ("high", 5e-6)])
def test_an_encoders_products_cannot_overflow_and_are_exact_if_asked(precision, tolerance):
    """Each token is parallel to a row, which gives the largest sums that there can be."""
    m = Maker()
    rows = np.stack([np.ones(800), -np.ones(800), np.eye(800)[7], *m.rng.standard_normal((3, 800))])
    x, sizes = m.floats(6, 800), np.array([[1], [1e30], [1e-20], [1], [1], [1]])
    m.inputs["x0"] = (rows * sizes).astype(np.float32)
    graph = m.g.finish(y=m.g.linear(x, m.weight(6, 800, values=rows)), other=within(m, (2,)))
    with seamline.compile(graph, m.weights, devices="cpu", precision=precision) as program:
        assert ("{w16}" in str(program.plan.phases["run"].graph)) == (precision == "fast")
        actual, lengths = program(**m.inputs)["y"] / sizes, np.linalg.norm(rows, axis=1)
    assert np.abs((actual - rows @ rows.T) / np.outer(lengths, lengths)).max() < tolerance


@pytest.mark.parametrize("device", ["cpu", "cuda@24GiB"])
def test_fused_attention_holds_no_scores(device):
    m = Maker()
    graph, devices = m.g.finish(y=encoder(m, 4096)), {each.name: each for each in open_devices(device, threads=2)}
    first = next(iter(devices))
    nodes = run_passes(graph, Target(devices, head=first)).graph.nodes
    (fused,) = (node for node in nodes if node.op.name == "attention_within")
    assert (fused.device, devices[first].scratch_size(fused)) == (first, 0)
    assert max(node.type.nbytes for node in nodes) == 4096 * 392 * 4


def test_where_it_is_not_fused_its_parts_stay_on_the_device_with_a_warning():
    m = Maker()
    graph = m.g.finish(y=within(m, (5, 3)))
    with pytest.warns(seamline.SeamlineWarning, match="does not fuse attention"):
        program = seamline.compile(graph, devices="sim/no-attention_within")
    with program:
        split = program.plan.phases["run"].graph
        assert {node.device for node in split.nodes if "within" in node.op.name} == {"sim:0"}
        assert {"scores_within", "mask_within", "values_within"} <= set(ops_of(split))


@pytest.mark.parametrize(
    ("positions", "lengths", "message"),
    [
        ([1, 2, 0], [3, 3, 1], "Token 0 has position 1 of 3, but is at 0 of 2"),
        ([0, 1, 2], [4, 4, 4], "Token 0 has position 0 of 4, but is at 0 of 3"),
        ([0, 0, -1], [1, 2, 2], "Token 2 has position -1 of 2"),
        (range(6), [6] * 6, "sees 6 positions, but there are only 5 columns"),
    ],
)
def test_tokens_that_make_no_whole_texts_are_refused(positions, lengths, message):
    m = Maker()
    y = within(m, (3, 3))
    m.inputs = {"x0": m.inputs["x0"][: len(lengths)], "i1": np.array(positions), "i2": np.array(lengths)}
    with pytest.raises(OptionError, match=message):
        run(m, y, "reference")


@pytest.mark.parametrize("ahead", [-1, 30, 2**31 - 1])
def test_a_token_may_not_see_beyond_its_page_table(ahead):
    m = Maker()
    y = attention(m, (3,), (3,), ahead=lambda p: 0)
    m.inputs[y.inputs[5].name][2] = ahead
    with pytest.raises(OptionError, match="stay within the page table's 32 cells"):
        run(m, y, "reference")


def test_its_cost_counts_the_pairs_that_see_each_other():
    m = Maker()
    graph, device = m.g.finish(y=within(m, (3, 5), causal=True)), open_devices("cpu", threads=1)[0]
    fused = run_passes(graph, Target({"cpu": device})).graph.outputs["y"]
    assert cost_of(fused, m.sizes, device, lambda node: m.inputs[node.name]).macs == (6 + 15) * 4 * 2 * 32
