"""What every back end's generated code must do. Right values are float64's."""

import numpy as np
from op_cases import Maker, ops_of
from random_expressions import Float64

import seamline
from seamline.graph import Builder
from seamline.graph.expressions import FUNCTIONS

EDGES = np.array([0, 1e-30, 1e-8, 0.04, 0.3, 0.5, 1, 2.5, 3, 17, 80, 88.5, 89, 200, 2**23 - 0.5, 1e9, 3e38, np.inf])
EDGES = np.concatenate([EDGES, -EDGES[1:], [np.nan]]).astype(np.float32)
ON_EDGES = {
    "add": lambda g, x, y: x + y,
    "sub": lambda g, x, y: x - y,
    "mul": lambda g, x, y: x * y,
    "div": lambda g, x, y: x / y,
    "neg": lambda g, x, y: -x,
    "greater": lambda g, x, y: x > y,
    "greater_equal": lambda g, x, y: x >= y,
    "where": lambda g, x, y: g.where(x, y, 7),
    **{name: lambda g, x, y, name=name: getattr(g, name)(x, y) for name in ("minimum", "maximum", "equal")},
}
ON_EDGES |= {name: lambda g, x, y, name=name: getattr(g, name)(x) for name in FUNCTIONS if name not in ON_EDGES}


def run(graph, weights, devices, inputs, **options):
    with seamline.compile(graph, weights, devices=devices, strict=True, **options) as program:
        return program(**inputs)["y"], program.plan.phases["run"]


def check_edges(function, device):
    """Each pair of edge values, and an even sweep between them."""
    values = np.concatenate([EDGES, np.linspace(-12, 12, 61, dtype=np.float32)])
    g, arrays = Builder(), {"x": values, "y": EDGES[:, None]}
    graph = g.finish(y=ON_EDGES[function](g, *(g.input(name, array.shape) for name, array in arrays.items())))
    actual, _ = run(graph, {}, device, {node.name: arrays[node.name] for node in graph.nodes if not node.inputs})
    with np.errstate(all="ignore"):
        wanted = np.asarray(ON_EDGES[function](Float64, *(x.astype(np.float64) for x in arrays.values())), np.float32)
    np.testing.assert_allclose(actual, wanted, rtol=4e-6, atol=2e-38)


def check_reductions_keep_nans(device):
    x = np.tile(np.linspace(-9, -2, 70, dtype=np.float32), (72, 1))
    x[np.arange(70), np.arange(70)], x[71] = np.nan, -np.inf
    g = Builder()
    node = g.input("x", x.shape)
    actual, _ = run(g.finish(y=g.concat([g.max(node), g.sum(node), g.mean(node)])), {}, device, {"x": x})
    np.testing.assert_allclose(actual, np.stack([x.max(1), x.sum(1), x.mean(1)], 1), rtol=1e-6)


def check_top_k_ranks_nans_first_and_ties_in_order(device):
    x = np.array([[1, 5, -np.inf, 5, np.nan, np.inf], [0, -0.0, 0, -1, -np.inf, -np.inf], [-np.nan] * 6], np.float32)
    g = Builder()
    actual, _ = run(g.finish(y=g.top_k(g.input("x", x.shape), 6)[0]), {}, device, {"x": x})
    assert actual.tolist() == [[4, 5, 1, 3, 0, 2], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]]


def check_a_linear_whose_tokens_are_not_first(device):
    m = Maker()
    x, weights = (
        m.floats(3, m.symbol("T", 5), 96),
        [m.weight(7, 96, values=np.eye(7, 96), dtype=t) for t in ("q8_0", "f32")],
    )
    graph = m.g.finish(y=m.g.concat([m.g.linear(x * 2, weight) + m.floats(x.shape[1], 1) for weight in weights]))
    wanted = np.concatenate([2 * m.inputs["x0"][..., :7] + m.inputs[name] for name in ("x1", "x2")], -1)
    np.testing.assert_allclose(run(graph, m.weights, device, m.inputs)[0], wanted, atol=0.04)


def range_norm(g, x, weight):
    """Centred between its extremes, over its mean absolute deviation from there."""
    centred = x - (g.max(x) - g.max(-x)) / 2
    return centred / (g.mean(g.abs(centred)) + 1e-3) * (1 + weight)


def bent_mish(g, x, weight):
    return g.where(x > 0, x * g.tanh(g.softplus(x)), weight * (g.exp(g.minimum(x, 0)) - 1))


def check_new_mathematics(formula, device):
    """Gives the compiled phase, which is one node."""
    m = Maker()
    graph = m.g.finish(y=formula(m.g, m.floats(m.symbol("T", 9), 200, scale=3), m.weight(200)))
    actual, phase = run(graph, m.weights, device, m.inputs)
    np.testing.assert_allclose(actual, formula(Float64, m.inputs["x0"].astype(float), m.weights["w0"]), 1e-5, 1e-5)
    assert ops_of(phase.graph) == ["map"]
    assert [split.device for split in phase.splits] == [device]
    return phase
