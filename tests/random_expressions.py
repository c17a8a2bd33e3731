"""A Hypothesis strategy for expressions over random shapes and layouts, each with its value in float64."""

import math
import operator
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from op_cases import Maker

from seamline.graph import Symbol

ROUNDING = 1e-6
"""Every step of the oracle is also run with errors of this size, which shows how much f32 may differ."""
TRIALS = 8


class Float64:
    """The builder's methods, on arrays."""

    abs, exp, log, sqrt, tanh, floor = np.abs, np.exp, np.log, np.sqrt, np.tanh, np.floor
    minimum, maximum, equal = np.minimum, np.maximum, np.equal
    where, clamp = staticmethod(np.where), staticmethod(np.clip)
    erf = staticmethod(np.vectorize(math.erf, otypes=[float]))
    rsqrt = staticmethod(lambda x: 1 / np.sqrt(x))
    sigmoid = staticmethod(lambda x: np.exp(-np.logaddexp(0, -x)))
    softplus = staticmethod(lambda x: np.logaddexp(0, x))
    sum = staticmethod(lambda x: x.sum(-1, keepdims=True))
    mean = staticmethod(lambda x: x.mean(-1, keepdims=True))
    max = staticmethod(lambda x: x.max(-1, keepdims=True))
    column_index = staticmethod(lambda x: np.broadcast_to(np.arange(x.shape[-1]), x.shape))

    @staticmethod
    def take_along(x, indices):
        rows = np.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
        x, indices = (np.broadcast_to(each, (*rows, each.shape[-1])) for each in (x, indices))
        return np.take_along_axis(x, np.clip(np.floor(indices), 0, x.shape[-1] - 1).astype(int), -1)


STEPS = {
    **{
        name: lambda g, x, y, z, n, name=name: getattr(operator, name)(x, y)
        for name in ("add", "sub", "mul", "gt", "le")
    },
    **{
        name: lambda g, x, y, z, n, name=name: getattr(g, name)(x)
        for name in ("abs", "tanh", "floor", "sigmoid", "softplus", "sum", "mean", "max", "column_index")
    },
    **{name: lambda g, x, y, z, n, name=name: getattr(g, name)(x, y) for name in ("minimum", "maximum", "equal")},
    **{name: lambda g, x, y, z, n, name=name: getattr(g, name)(g.abs(x) + 0.01) for name in ("log", "sqrt", "rsqrt")},
    "exp": lambda g, x, y, z, n: g.exp(g.clamp(x, -20, 3)),
    "div": lambda g, x, y, z, n: x / (g.abs(y) + 0.5),
    "numbers": lambda g, x, y, z, n: n - x * n + 1 / (1 + x**2),
    "take": lambda g, x, y, z, n: g.take_along(y, z * 5 + 0.25) + x,
    "neg": lambda g, x, y, z, n: -x,
    "where": lambda g, x, y, z, n: g.where(x > n, y, z),
    "where with numbers": lambda g, x, y, z, n: g.where(n >= x, 2, y),
}


@dataclass
class Drawn:
    graph: object
    maker: Maker
    trials: list
    """The result in float64: exact, and then with errors."""

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"\n{self.graph}\n")

    @property
    def inputs(self):
        return {node.name: self.maker.inputs[node.name] for node in self.graph.nodes if node.op.name == "input"}

    @property
    def weights(self):
        return {node.name: self.maker.weights[node.name] for node in self.graph.nodes if node.op.name == "weight"}

    def check(self, actual):
        exact = self.trials[0]
        allowed = 10 * np.abs(np.array(self.trials) - exact).max(0) + 4 * ROUNDING * np.abs(exact) + 1e-30
        assert actual.shape == exact.shape
        assert (np.abs(actual - exact) <= allowed).all(), np.abs(actual - exact).max()


def _operand(draw, m, shape, whole):
    """A node that broadcasts to `shape`, and its values."""
    if not whole:
        shape = [draw(st.sampled_from([dim, dim, 1])) for dim in shape[draw(st.integers(0, len(shape) - 1)) :]]
    fixed = not any(isinstance(dim, Symbol) for dim in shape)
    kind = draw(st.sampled_from(["input", "transposed", "sliced", "integers", *["f32", "f16"] * fixed]))
    if kind in ("f32", "f16"):
        values = m.rng.standard_normal(shape).astype(np.float16)
        return m.weight(*shape, dtype=kind, values=values), values
    if kind == "integers":
        values = m.rng.integers(-4, 5, m._concrete(shape))
        return m.ints(values, *shape), values
    if kind == "transposed":
        node = m.floats(*shape[::-1])
        return m.g.permute(node, *reversed(range(len(shape)))), m.inputs[node.name].T
    if kind == "sliced" and isinstance(shape[-1], int):
        node = m.floats(*shape[:-1], shape[-1] + 5)
        return m.g.slice(node, 3, 3 + shape[-1]), m.inputs[node.name][..., 3:-2]
    node = m.floats(*shape, scale=3)
    return node, m.inputs[node.name]


@st.composite
def expressions(draw):
    m = Maker()
    sizes = [*draw(st.lists(st.integers(1, 5), max_size=3)), draw(st.sampled_from([1, 3, 16, 37, 64, 131]))]
    shape = [m.symbol(f"N{axis}", n) if draw(st.integers(0, 3)) == 3 else n for axis, n in enumerate(sizes)]
    nodes, arrays = zip(*(_operand(draw, m, shape, n == 0) for n in range(draw(st.integers(1, 4)))), strict=True)
    nodes, trials = list(nodes), [[] for _ in range(TRIALS)]

    def record(compute):
        for number, values in enumerate(trials):
            result = np.asarray(compute(values), np.float64)
            values.append(result * (1 + (number > 0) * ROUNDING * m.rng.standard_normal(result.shape)))

    for array in arrays:
        record(lambda _, array=array: array)
    steps = sorted(STEPS.keys() - (set() if isinstance(shape[-1], int) else {"take"}))
    for name in draw(st.lists(st.sampled_from(steps), min_size=2, max_size=8)):
        picks = [-1, *(draw(st.integers(0, len(nodes) - 1)) for _ in range(2))]
        number = draw(st.sampled_from([0.5, -1.25, 3]))
        nodes.append(STEPS[name](m.g, *(nodes[pick] for pick in picks), number))
        record(lambda values: STEPS[name](Float64, *(values[pick] for pick in picks), number))  # noqa: B023
    if isinstance(shape[-1], int) and draw(st.integers(0, 3)) == 3:
        nodes.append(m.g.concat([nodes[-1] + m.g.mean(nodes[0]), nodes[0]]))
        record(lambda values: np.concatenate([values[-1] + Float64.mean(values[0]), values[0]], -1))
    return Drawn(m.g.finish(y=nodes[-1]), m, [values[-1] for values in trials])
