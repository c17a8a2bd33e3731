"""The code that the cpu back end generates from expressions, and their NumPy definition."""

import numpy as np
import pytest
from expression_checks import (
    ON_EDGES,
    bent_mish,
    check_a_linear_whose_tokens_are_not_first,
    check_edges,
    check_new_mathematics,
    check_reductions_keep_nans,
    check_top_k_ranks_nans_first_and_ties_in_order,
    range_norm,
    run,
)
from hypothesis import given, settings
from op_cases import CASES, Maker, ops_of
from random_expressions import expressions
from wide_isas import OWN_ISAS, use_isa

import seamline
from seamline.backends.cpu import backend
from seamline.backends.cpu.kernels import expressions as generator
from seamline.backends.devices import open_devices
from seamline.graph.node import Precision
from seamline.passes.pipeline import run_passes
from seamline.passes.target import Target


def holds(case):
    actual, _ = run(case.graph, case.weights, "cpu", case.inputs, threads=3)
    case.check(actual)
    case.check(run(case.graph, case.weights, "reference", case.inputs)[0])
    apart, _ = run(case.graph, case.weights, "cpu", case.inputs, threads=1, skip_passes=["fuse"])
    assert np.array_equal(actual, apart)


@settings(max_examples=120)
@given(expressions())
def test_random_expressions_match_float64_and_have_the_same_bits_unfused(case):
    holds(case)


@pytest.mark.slow
@settings(max_examples=1200)
@given(expressions())
def test_many_more_of_them(case):
    holds(case)


@pytest.mark.parametrize("isa", OWN_ISAS)
@pytest.mark.parametrize("function", ON_EDGES)
def test_each_function_is_right_at_the_edges(function, isa, monkeypatch):
    use_isa(monkeypatch, isa)
    check_edges(function, "cpu")


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("check", [check_reductions_keep_nans, check_top_k_ranks_nans_first_and_ties_in_order])
def test_a_nan_is_never_lost(check, device):
    check(device)


@pytest.mark.parametrize("formula", [range_norm, bent_mish])
def test_new_mathematics_is_one_native_kernel(formula, monkeypatch):
    tables, make = [], backend.TaskTable
    monkeypatch.setattr(backend, "TaskTable", lambda stages, *rest: tables.append(stages) or make(stages, *rest))
    check_new_mathematics(formula, "cpu")
    assert [[[task.kernel.kernel for task in stage] for stage in table] for table in tables] == [[[generator.map_rows]]]


@pytest.mark.parametrize("dtype", ["q4_k", "f16"])
def test_a_rows_bits_depend_on_no_slot_thread_or_neighbour(dtype):
    def result(rows, bound, **options):
        m = Maker()
        g, x, weight = m.g, m.floats(m.symbol("T", 150, bound), 256), m.weight(256)
        normed = range_norm(g, x, weight)
        gate, up = (g.linear(normed, m.weight(256, 256, dtype=dtype), m.weight(256)) for _ in range(2))
        graph = g.finish(y=range_norm(g, bent_mish(g, gate, weight) * up + x, weight))
        values, phase = run(graph, m.weights, "cpu", {"x0": m.inputs["x0"][rows]}, **options)
        return values, ops_of(phase.graph)

    whole, fused = result(slice(150), 150, threads=3)
    assert fused == ["linear prologue", "map"]
    assert np.array_equal(result(slice(150), 150, threads=1, skip_passes=["fuse"])[0], whole)
    assert np.array_equal(result(slice(70, 71), 1, threads=2)[0], whole[70:71])
    assert np.array_equal(result(slice(60, 67), 9, threads=5)[0], whole[60:67])


@pytest.mark.parametrize("case", [c for c in CASES if c.runs and "attention" not in c.name], ids=lambda case: case.name)
def test_filling_a_slot_changes_no_bit(case):
    graph, maker = case.make()
    results = []
    for skipped in ([], ["fuse"]):
        with seamline.compile(graph, maker.weights, devices="cpu", skip_passes=skipped) as program:
            results.append(program(**maker.inputs))
    assert all(np.array_equal(results[0][name], results[1][name]) for name in results[0])


def test_a_function_without_a_row_in_the_table_is_declined(monkeypatch):
    monkeypatch.delitem(generator.FUNCTIONS, "softplus")
    m = Maker()
    with pytest.raises(seamline.UnsupportedError, match="cpu declined softplus: it has no code for the function"):
        run(m.g.finish(y=m.g.softplus(m.floats(3))), {}, "cpu", m.inputs)


def test_a_mark_that_cannot_be_honoured_is_declined():
    m = Maker()
    graph = m.g.finish(y=m.g.linear(m.floats(2, 32), m.weight(4, 32, dtype="q8_0")))
    devices = {device.name: device for device in open_devices("cpu", threads=1)}
    for bits, device in ((16, "cpu"), (24, "reference")):
        node = run_passes(graph, Target(devices, activation_bits=bits)).graph.outputs["y"]
        assert (node.device, node.precision) == (device, Precision(True, bits))


def test_the_tokens_of_a_linear_may_be_on_any_axis():
    check_a_linear_whose_tokens_are_not_first("cpu")
