"""Expressions: scalar functions of operands and constants, with reductions over the last axis.

`evaluate` is their definition. Each back end generates its code from them, with a table like `FUNCTIONS`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import GraphError
from .lazy import lazy
from .types import Interned, Shape, broadcast

Array = NDArray[Any]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, np.float32(0)),
    "minimum": np.minimum,
    "maximum": np.maximum,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "equal": np.equal,
    "where": np.where,
}
"""Value by value, in f32. A comparison gives 1 or 0. Arithmetic carries a NaN on, from any argument."""
REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.sum, "mean": np.mean, "max": np.max}
"""Over their argument's last axis, which stays with size 1."""
OPERAND, CONSTANT = "operand", "constant"
COLUMN = "column"
"""The index of each value of its argument, along the last axis."""
TAKE = "take_along"
"""Its first argument, at the columns that its second names. Those are rounded down, and held within the axis."""
CONCAT = "concat"
"""Its arguments side by side along the last axis. It is never an argument itself."""

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "greater": ">", "greater_equal": ">=", "equal": "=="}


@dataclass(frozen=True, eq=False, repr=False)
class Expression(metaclass=Interned):
    """Equal ones are one object, so a term that occurs twice is worked out once."""

    function: str
    arguments: tuple[Expression, ...]
    value: float
    """A constant, or the number of an operand."""

    @lazy
    def terms(self) -> tuple[Expression, ...]:
        """Each once, and after its arguments. The last is this one."""
        return (*dict.fromkeys(term for argument in self.arguments for term in argument.terms), self)

    @lazy
    def arity(self) -> int:
        return max((int(term.value) + 1 for term in self.terms if term.function == OPERAND), default=0)

    @lazy
    def pointwise(self) -> bool:
        """Whether each value can be worked out alone, with no pass over its row."""
        return not any(term.function in REDUCTIONS or term.function == CONCAT for term in self.terms)

    @lazy
    def tables(self) -> frozenset[Expression]:
        """The terms that it reads at other columns than the result's."""
        return frozenset(each for term in self.terms if term.function == TAKE for each in term.arguments[0].terms)

    def suits_registers(self, count: int) -> bool:
        """Whether its first operands may be values that a kernel holds, and has for one column at a time."""
        return self.pointwise and self.tables.isdisjoint(operands(count))

    @property
    def pieces(self) -> tuple[Expression, ...]:
        return self.arguments if self.function == CONCAT else (self,)

    def of(self, *operands: Expression) -> Expression:
        """With these in place of its operands."""
        return _substituted(self, operands)

    def replacing(self, replacements: Mapping[Expression, Expression]) -> Expression:
        new = dict(replacements)
        for term in self.terms:
            if term not in new:
                new[term] = Expression(term.function, tuple([new[each] for each in term.arguments]), term.value)
        return new[self]

    def shape(self, operands: Sequence[Shape]) -> Shape:
        shapes: dict[Expression, Shape] = {}
        for term in self.terms:
            given = [shapes[argument] for argument in term.arguments]
            if term.function == OPERAND:
                shapes[term] = operands[int(term.value)]
            elif term.function in REDUCTIONS:
                shapes[term] = (*given[0][:-1], 1)
            elif term.function == CONCAT:
                shapes[term] = (*broadcast(*(shape[:-1] for shape in given)), sum(map(_fixed_width, given)))
            elif term.function == TAKE:
                _fixed_width(given[0])
                shapes[term] = broadcast((*given[0][:-1], 1), given[1])
            else:
                shapes[term] = broadcast(*given)
        return shapes[self]

    def spans(self, varying: Sequence[bool]) -> dict[Expression, int | None]:
        """For each term, an operand that is as wide, or None if the term has one value for a whole row.

        `varying` says which operands have more than one.
        """
        spans: dict[Expression, int | None] = {}
        for term in self.terms:
            if term.function == OPERAND:
                spans[term] = int(term.value) if varying[int(term.value)] else None
            else:
                sized = term.arguments[1:] if term.function == TAKE else term.arguments
                wide = (spans[each] for each in sized if spans[each] is not None)
                spans[term] = None if term.function in REDUCTIONS else next(wide, None)
        return spans

    def evaluate(self, operands: Sequence[Array]) -> Array:
        values: dict[Expression, Array] = {}
        for term in self.terms:
            given = [values[argument] for argument in term.arguments]
            if term.function == OPERAND:
                result: Any = operands[int(term.value)]
            elif term.function == CONSTANT:
                result = term.value
            elif term.function == COLUMN:
                result = np.broadcast_to(np.arange(given[0].shape[-1]), given[0].shape)
            elif term.function == CONCAT:
                rows = np.broadcast_shapes(*(piece.shape[:-1] for piece in given))
                result = np.concatenate([np.broadcast_to(piece, (*rows, piece.shape[-1])) for piece in given], -1)
            elif term.function == TAKE:
                result = _taken(*given)
            elif term.function in REDUCTIONS:
                result = REDUCTIONS[term.function](given[0], -1, keepdims=True)
            else:
                result = FUNCTIONS[term.function](*given)
            values[term] = np.asarray(result, np.float32)
        return values[self]

    def __add__(self, other: Expression | float) -> Expression:
        return call("add", self, other)

    def __sub__(self, other: Expression | float) -> Expression:
        return call("sub", self, other)

    def __mul__(self, other: Expression | float) -> Expression:
        return call("mul", self, other)

    def __truediv__(self, other: Expression | float) -> Expression:
        return call("div", self, other)

    def __repr__(self) -> str:
        """Exact, as kernels are cached by it. Operands are $0, $1 and so on, and a term that recurs gets a name."""
        uses = Counter(argument for term in self.terms for argument in term.arguments)
        texts: dict[Expression, str] = {}
        named: list[str] = []
        for term in self.terms:
            text = _text(term, [texts[argument] for argument in term.arguments])
            if uses[term] > 1 and term.arguments:
                named.append(f"t{len(named)} = {_bare(text)}")
                text = f"t{len(named) - 1}"
            texts[term] = text
        return f"({'; '.join([*named, _bare(texts[self])])})"


@cache
def operand(index: int) -> Expression:
    return Expression(OPERAND, (), index)


def operands(count: int, first: int = 0) -> list[Expression]:
    return [operand(index) for index in range(first, first + count)]


def constant(value: float) -> Expression:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    if np.isinf(rounded) and rounded != value:
        raise GraphError(f"the number {value:g} is beyond the range of f32")
    return Expression(CONSTANT, (), rounded + 0.0)  # interning cannot tell -0 from 0


def call(function: str, *arguments: Expression | float) -> Expression:
    return Expression(function, tuple([a if isinstance(a, Expression) else constant(a) for a in arguments]), 0)


@lru_cache(maxsize=1024)
def _substituted(expression: Expression, given: tuple[Expression, ...]) -> Expression:
    return expression.replacing(dict(zip(operands(len(given)), given, strict=True)))


def _fixed_width(shape: Shape) -> int:
    if not isinstance(shape[-1], int):
        raise GraphError(f"the last axis must have a fixed size, not {shape[-1]}")
    return shape[-1]


def _taken(table: Array, columns: Array) -> Array:
    shape = np.broadcast_shapes((*table.shape[:-1], 1), columns.shape)
    within = np.broadcast_to(np.clip(np.nan_to_num(columns), 0, table.shape[-1] - 1).astype(np.intp), shape)
    values = np.take_along_axis(np.broadcast_to(table, (*shape[:-1], table.shape[-1])), within, -1)
    return np.where(np.isnan(columns), columns, values)


def _text(term: Expression, arguments: Sequence[str]) -> str:
    if not arguments:
        return f"${term.value}" if term.function == OPERAND else str(np.float32(term.value)).removesuffix(".0")
    if term.function in _SIGNS:
        return f"({arguments[0]} {_SIGNS[term.function]} {arguments[1]})"
    return f"{term.function}({', '.join(map(_bare, arguments))})"


def _bare(text: str) -> str:
    return text[1:-1] if text[0] == "(" else text
