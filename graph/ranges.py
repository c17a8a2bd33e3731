"""How large values may get, judged from a graph's structure alone. The precision pass follows these ranges."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .expressions import CONCAT, CONSTANT, FUNCTIONS, OPERAND, TAKE, Expression


class Range(NamedTuple):
    low: float
    high: float

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


UNBOUNDED = Range(-math.inf, math.inf)
UNIT = Range(0, 1)
# What trained models keep to. A projection of a normed value fits f16, and the product of two does not.
WEIGHT, NORMED, PROJECTED = Range(-2, 2), Range(-16, 16), Range(-4096, 4096)
_LARGEST_PROJECTED = 64


def projected(x: Range) -> Range:
    """One projection only: a chain of them can grow without limit."""
    return PROJECTED if x.size <= _LARGEST_PROJECTED else UNBOUNDED


def range_of(expression: Expression, operands: Sequence[Range]) -> Range:
    ranges: dict[Expression, Range] = {}
    for term in expression.terms:
        if term.function == OPERAND:
            found = operands[int(term.value)]
        elif term.function == CONSTANT:
            found = Range(term.value, term.value)
        elif term.function in _RULES:
            found = _normalised(term) or _RULES[term.function](*(ranges[each] for each in term.arguments))
        else:
            found = UNBOUNDED
        ranges[term] = found if found.low <= found.high else UNBOUNDED
    return ranges[expression]


def _normalised(term: Expression) -> Range | None:
    """A norm or a softmax, whose result is bounded whatever it is given."""
    match term:
        case Expression("mul", [x, Expression("rsqrt", [Expression("add", [Expression("mean", [squares]), _])])]):
            return NORMED if squares is x * x else None
        case Expression(
            "div",
            [Expression("exp") as x, Expression("sum", [same]) | Expression("add", [Expression("sum", [same]), _])],
        ):
            return UNIT if same is x else None
    return None


def _hull(*ranges: Range) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return Range(min(corners), max(corners))


def _rising(function: str) -> Callable[..., Range]:
    def rule(*ranges: Range) -> Range:
        with np.errstate(all="ignore"):
            return Range(*(float(FUNCTIONS[function](*ends)) for ends in zip(*ranges, strict=True)))

    return rule


_RISING = ("add", "floor", "sqrt", "exp", "log", "tanh", "erf", "sigmoid", "softplus", "minimum", "maximum")
_RULES: dict[str, Callable[..., Range]] = {
    **{function: _rising(function) for function in _RISING},
    **dict.fromkeys(("greater", "greater_equal", "equal"), lambda *_: UNIT),
    **dict.fromkeys(("mean", "max", CONCAT), _hull),
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "neg": lambda a: Range(-a.high, -a.low),
    "abs": lambda a: Range(0, a.size),
    "mul": _product,
    "div": lambda a, b: _product(a, Range(1 / b.high, 1 / b.low)) if b.low > 0 or b.high < 0 else UNBOUNDED,
    TAKE: lambda table, _: table,
    "where": lambda _, a, b: _hull(a, b),
}
"""The result of a function that has no rule is unbounded, which is always safe."""
