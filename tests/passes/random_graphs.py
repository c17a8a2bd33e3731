"""A Hypothesis strategy for graphs with views, fan-out, cache writes and mixed types, and one for devices."""

import numpy as np
from hypothesis import strategies as st
from op_cases import Maker

from seamline.graph import DTYPES, Rotary, Symbol

WIDTH = 64
REFUSABLE = [
    "linear",
    "add",
    "mul",
    "rms_norm",
    "rope",
    "softmax",
    "attention",
    "scores",
    "attention_within",
    "values_within",
    "write_rows",
    "copy",
    "route",
    "activation",
    "prologue",
    "epilogue",
    "map",
    "sigmoid",
    "matmul",
    "expert_linear",
    "take_rows",
]


class Grower:
    """Each step makes one more value of [tokens, WIDTH], of about unit size, from earlier ones."""

    def __init__(self, draw):
        self.draw, self.m = draw, Maker()
        self.g = self.m.g
        self.count = draw(st.sampled_from([1, 5, 33]))
        self.tokens = self.m.symbol("T", self.count)
        self.values = [self.m.floats(self.tokens, WIDTH)]
        self.positions = self.m.ints(range(self.count), self.tokens)
        self.caches = None

    def earlier(self):
        return self.draw(st.sampled_from(self.values[-4:] + self.values[:1]))

    def matrix(self, *shape):
        dtype = self.draw(st.sampled_from(["f32", "f16", "q8_0", "q4_0"]))
        return self.m.weight(*shape, dtype=dtype, values=self.m.rng.normal(0, shape[-1] ** -0.5, shape))

    def normed(self):
        return self.g.rms_norm(self.earlier(), self.m.weight(WIDTH, values=np.ones(WIDTH)), 1e-5)

    def add(self):
        return (self.earlier() + self.earlier()) * 0.7

    def residual(self):
        return self.earlier() + self.g.linear(self.normed(), self.matrix(WIDTH, WIDTH), self.m.weight(WIDTH)) * 0.5

    def gated(self):
        x = self.normed()
        return self.g.activation(self.g.linear(x, self.matrix(WIDTH, WIDTH)), "silu") * self.g.linear(
            x, self.matrix(WIDTH, WIDTH)
        )

    def expression(self):
        x, y = self.earlier(), self.earlier()
        self.values.append(gate := self.g.sigmoid(x - self.g.mean(y)))
        return self.g.concat(self.g.split(gate * y + self.m.weight(1, WIDTH) * 0.3, 40, WIDTH - 40)[::-1])

    def per_head(self):
        heads = self.g.split_heads(self.normed(), 32)
        return self.g.merge_heads(self.g.tanh(self.g.linear(heads, self.matrix(2, 32, 32), self.m.weight(2, 32))))

    def sliced(self):
        a, b = self.g.split(self.g.linear(self.normed(), self.matrix(2 * WIDTH, WIDTH)), WIDTH, WIDTH)
        self.values.append(a)
        return b

    def permuted(self):
        swapped = self.g.permute(self.g.split_heads(self.earlier(), 8), 0, 2, 1)
        return self.g.merge_heads(self.g.softmax(swapped) * 4.0 if self.draw(st.booleans()) else swapped)

    def shared_weight(self):
        self.m.weights["shared"] = np.eye(WIDTH)[::-1]
        return self.g.linear(self.earlier(), self.g.weight("shared", [WIDTH, WIDTH], DTYPES["f16"]))

    def experts(self):
        # Routed by an input, since rounding could flip a close choice.
        chosen, weights = self.g.route(self.m.floats(self.tokens, 4), 2)
        return self.g.combine_experts(
            self.g.expert_linear(self.normed(), self.matrix(4, WIDTH, WIDTH), chosen), weights
        )

    def attention(self):
        g, m = self.g, self.m
        if self.caches is None or self.draw(st.booleans()):
            dtype, name = DTYPES[self.draw(st.sampled_from(["f16", "f32", "q8_0"]))], len(self.values)
            self.caches = [g.cache(f"{holds}{name}", holds, (2, 32, 2, 32), dtype) for holds in ("keys", "values")]
        q, k, v = (g.split_heads(self.normed(), 32) for _ in range(3))
        k = g.rope(k, self.positions, Rotary(32))
        self.caches = [
            g.write_rows(cache, rows, self.positions) for cache, rows in zip(self.caches, (k, v), strict=True)
        ]
        addressing = (m.ints([[0, 1]], 1, 2), m.ints([0] * self.count, self.tokens), self.positions)
        window = self.draw(st.sampled_from([None, 7]))
        return g.merge_heads(
            g.attend(q, *self.caches, addressing, Symbol(f"S{window}", window or 64), scale=0.1, window=window)
        )

    def within(self):
        g, lengths = self.g, [length for length in (self.count // 3, self.count - self.count // 3) if length]
        places = [np.concatenate([np.arange(length) for length in lengths]), np.repeat(lengths, lengths)]
        q, k, v = (g.split_heads(self.normed(), 32) for _ in range(3))
        reach = {"causal": self.draw(st.booleans()), "window": self.draw(st.sampled_from([None, 7]))}
        at = tuple(self.m.ints(each, self.tokens) for each in places)
        return g.merge_heads(g.attend_within(q, k, v, at, Symbol("L", 32), scale=0.1, **reach))


STEPS = [
    "within",
    "add",
    "residual",
    "gated",
    "sliced",
    "permuted",
    "shared_weight",
    "experts",
    "attention",
    "expression",
    "per_head",
]


class Drawn(tuple):
    """A graph, and the Maker that holds its inputs and weights."""

    def _repr_pretty_(self, printer, cycle):
        printer.text(f"\n{self[0]}\n")


@st.composite
def graphs(draw):
    grower = Grower(draw)
    g = grower.g
    for layer in range(draw(st.integers(1, 4))):
        g.layer = layer
        for step in draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3)):
            grower.values.append(getattr(grower, step)())
    g.layer = None
    last = grower.values[-1]
    if draw(st.booleans()):
        last = g.take_rows(last, grower.m.ints([grower.count - 1], grower.m.symbol("R", 1)))
    others = draw(st.lists(st.sampled_from(grower.values), max_size=2))
    grower.m.weights["head"] = grower.m.rng.standard_normal((9, WIDTH))
    head = g.linear(last, g.weight("head", [9, WIDTH]))
    return Drawn((g.finish(y=head, **{f"z{n}": x for n, x in enumerate(others)}), grower.m))


@st.composite
def device_options(draw):
    def refusals():
        return "".join(f"/no-{op}" for op in draw(st.lists(st.sampled_from(REFUSABLE), max_size=2, unique=True)))

    budgets = draw(st.lists(st.sampled_from(["", "", "@0", "@40KiB", "@100KiB", "@250KiB"]), max_size=3))
    cards = [f"sim{budget}{refusals()}" for budget in budgets]
    host = draw(st.sampled_from(["cpu", "cpu", "reference", "cpu" + refusals()]))
    options = {"devices": ",".join([*cards, host]), "precision": "high", "kv_offload": draw(st.booleans())}
    if cards and draw(st.booleans()):
        options["tensor_split"] = [1] * len(cards)
    if cards and draw(st.booleans()):
        options["gpu_layers"] = draw(st.integers(0, 5))
    if draw(st.booleans()):
        device = draw(st.sampled_from(["CPU", "SIM0"] if cards else ["CPU"]))
        options["override_tensor"] = f"{draw(st.sampled_from(['[02468]$', '[13579]$']))}|shared|head={device}"
    return options
