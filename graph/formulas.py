"""Norms, activations and the like, as expressions. No back end knows any of them."""

import math
from functools import cache, partial, reduce
from operator import add
from typing import Literal

from .expressions import COLUMN, Expression, call, operands

X, Y, Z = operands(3)

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "gelu_quick", "relu"]
ACTIVATIONS: dict[ActivationKind, Expression] = {
    "silu": X * call("sigmoid", X),
    "gelu": X * (call("erf", X * math.sqrt(0.5)) * 0.5 + 0.5),
    # ½(1 + tanh y) is the sigmoid of 2y.
    "gelu_tanh": X * call("sigmoid", X * (X * X * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi))),
    "gelu_quick": X * call("sigmoid", X * 1.702),
    "relu": call("maximum", X, 0),
}


def _softmax(sink: Expression | None) -> Expression:
    peak = call("max", X) if sink is None else call("maximum", call("max", X), sink)
    powers = call("exp", X - peak)
    return powers / (call("sum", powers) if sink is None else call("sum", powers) + call("exp", sink - peak))


SOFTMAX = _softmax(None)
SOFTMAX_WITH_SINK = _softmax(Y)
"""The sink is one more logit, whose share goes to nobody."""
GATINGS = {"softmax": SOFTMAX, "sigmoid": call("sigmoid", X)}
SHARES = X / (call("sum", X) + 1e-20)
"""Scores that are all 0 stay so."""


def soft_cap(cap: float) -> Expression:
    return call("tanh", X * (1 / cap)) * cap


@cache
def norm(eps: float, *, centred: bool, weighted: bool, biased: bool) -> Expression:
    """Its operands are the values, then any weight, then any bias."""
    x = X - call("mean", X) if centred else X
    normed = x * call("rsqrt", call("mean", x * x) + eps)
    normed = normed * Y if weighted else normed
    return normed + (Z if weighted else Y) if biased else normed


@cache
def softmax_mix(count: int, scale: float) -> Expression:
    """Its operands are the query, then the values."""
    values = operands(count, first=1)
    scores = [call("sum", value * X) * scale for value in values]
    peak = reduce(partial(call, "maximum"), scores)
    powers = [call("exp", score - peak) for score in scores]
    total = reduce(add, (value * power for value, power in zip(values, powers, strict=True)))
    return total * call("div", 1, reduce(add, powers))


@cache
def distance(window: int | None) -> Expression:
    """How far back each column of the scores X lies from its token's position Y."""
    return (Y if window is None else call("minimum", Y, window - 1)) - call(COLUMN, X)


def mask(window: int | None, *, ahead: bool) -> Expression:
    """With `ahead`, Z is how many later positions a token sees."""
    return _kept(call("greater_equal", distance(window) + Z if ahead else distance(window), 0))


def mask_within(window: int | None, causal: bool) -> Expression:
    """Y is a token's position, and Z the length of its text."""
    column = call(COLUMN, X)
    inside = call("greater_equal", Y, column) if causal else call("greater", Z, column)
    return _kept(inside if window is None else inside * call("greater", window, call("abs", Y - column)))


def _kept(seen: Expression) -> Expression:
    return call("where", seen, X, -math.inf)
