"""The Triton code that is generated from expressions, and the precision marks."""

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
from hypothesis import HealthCheck, given, settings
from op_cases import Maker, assert_close
from random_expressions import expressions

import seamline
from seamline.backends.cuda.lowering import call_of, lower
from seamline.backends.cuda.lowering import expressions as generator
from seamline.backends.cuda.lowering.call import Context

ONE_CARD_FOR_ALL = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]


@settings(max_examples=120, suppress_health_check=ONE_CARD_FOR_ALL)
@given(expressions())
def test_random_expressions_match_float64(card, case):
    case.check(run(case.graph, case.weights, card, case.inputs)[0])


@pytest.mark.slow
@settings(max_examples=800, suppress_health_check=ONE_CARD_FOR_ALL)
@given(expressions())
def test_many_more_of_them(card, case):
    case.check(run(case.graph, case.weights, card, case.inputs)[0])


@pytest.mark.parametrize("function", ON_EDGES)
def test_each_function_is_right_at_the_edges(function, card):
    check_edges(function, card)


@pytest.mark.parametrize("check", [check_reductions_keep_nans, check_top_k_ranks_nans_first_and_ties_in_order])
def test_a_nan_is_never_lost(check, card):
    check(card)


@pytest.mark.parametrize("formula", [range_norm, bent_mish])
def test_new_mathematics_is_one_native_kernel(formula, card):
    (node,) = check_new_mathematics(formula, card).splits[0].nodes
    assert [launch.kernel for launch in lower(call_of(node), Context(89, 16))] == ["rowwise.map_rows"]


def test_a_function_without_a_row_in_the_table_is_declined(card, monkeypatch):
    monkeypatch.delitem(generator.FUNCTIONS, "softplus")
    m = Maker()
    with pytest.raises(seamline.UnsupportedError, match="declined softplus: it has no code for the function"):
        run(m.g.finish(y=m.g.softplus(m.floats(1013))), {}, card, m.inputs)


@pytest.mark.parametrize("size", [2.0**20, 2.0**-40])
@pytest.mark.parametrize("tokens", [1, 20])
def test_bf16_weights_keep_their_range(tokens, size, card):
    m = Maker()
    weight = m.rng.integers(-100, 100, (40, 96)) * size
    graph = m.g.finish(y=m.g.linear(m.floats(m.symbol("T", tokens), 96), m.weight(40, 96, dtype="bf16", values=weight)))
    assert_close(run(graph, m.weights, card, m.inputs)[0], m.inputs["x0"] @ weight.T, 3e-3)


@pytest.mark.interpreter
@pytest.mark.parametrize("device", ["cuda:0", "cuda:0/sm75"])
def test_a_product_that_is_marked_wide_may_pass_f16(device, interpreter):
    m = Maker()
    weight = m.weight(8, 256, dtype="f16", values=np.full((8, 256), 1024))
    graph = m.g.finish(y=m.g.linear(m.floats(m.symbol("T", 20), 256), weight))
    actual, phase = run(graph, m.weights, device, {"x0": np.ones((20, 256))})
    assert phase.graph.outputs["y"].precision.wide
    assert np.array_equal(actual, np.full((20, 8), 256 * 1024))


def test_the_tokens_of_a_linear_may_be_on_any_axis(card):
    check_a_linear_whose_tokens_are_not_first(card)
