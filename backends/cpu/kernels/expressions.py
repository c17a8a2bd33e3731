"""Generates the code of an expression, on its own or in another kernel's slot.

Every function is worked out lane by lane and rounded on its own, and a reduction has one order. So an expression gives
the same bits wherever it is fused, and with any other.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from itertools import islice
from typing import Literal, NamedTuple

from ....graph.expressions import COLUMN, CONSTANT, OPERAND, TAKE, Expression
from ....graph.record import record
from ..dsl import (
    Floats,
    Int,
    Kernel,
    Pointer,
    Size,
    Value,
    Variable,
    Work,
    erf,
    exp,
    f32,
    floor,
    fold,
    i32,
    i64,
    intrinsic,
    log,
    maximum,
    minimum,
    select,
    softplus,
    sqrt,
    tanh,
    target,
    vector_loop,
)
from .rows import Extent

_REDUCTION_LANES = 32  # several registers, so that additions do not wait for each other


def _keeping_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: select(b.equals(b), choose(a, b), b)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": lambda x: intrinsic("fabs", x),
    "floor": floor,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "sigmoid": lambda x: 1.0 / (1.0 + exp(-x)),
    "softplus": softplus,
    "minimum": _keeping_nan(minimum),
    "maximum": _keeping_nan(maximum),
    "greater": lambda a, b: (a > b).to(f32),
    "greater_equal": lambda a, b: (a >= b).to(f32),
    "equal": lambda a, b: a.equals(b).to(f32),
    "where": lambda condition, a, b: select(condition.equals(0), b, a),
}
REDUCTIONS: dict[str, tuple[float, str]] = {"sum": (0, "add"), "mean": (0, "add"), "max": (-math.inf, "maximum")}
"""What each starts from, and the function that takes in a value."""


class Access(NamedTuple):
    """What is fixed about an operand when a kernel is compiled."""

    columns: Literal["one", "adjacent", "strided"]
    integer: bool = False
    by_expert: bool = False
    """It has a row for each matrix of a stack, as their biases do."""


@record
class Formula:
    expression: Expression
    accesses: tuple[Access, ...]
    """Of its last operands. Those before them are in the kernel's registers."""
    given: int = 0
    axes: int = 1
    """How many indices a row has."""

    def sources(self, arguments: Iterator["Source"]) -> list["Source"]:
        return list(islice(arguments, len(self.accesses)))


class Source(NamedTuple):
    """A tensor of up to four axes. A stride of 0 repeats it."""

    data: Floats
    first: Int
    second: Int
    third: Int
    step: Int
    width: Size

    def row(self, index: Sequence[Value]) -> Pointer:
        start = self.data
        for place, stride in zip(index, (self.first, self.second, self.third), strict=False):
            start += place * stride
        return start


@record
class _Columns:
    """Where terms are being worked out: at `lanes` columns from the first, or at one for each lane of `first`."""

    first: Value
    lanes: int | None = None
    mask: Value | None = None
    given: Sequence[Value] = ()
    known: dict[Expression, Value] = field(default_factory=dict)

    @property
    def each(self) -> Value:
        return self.first + i64(range(self.lanes)) if self.lanes else self.first


class Row:
    """An expression along one row. What holds for the whole row, its reductions too, is worked out at the start."""

    def __init__(
        self, formula: Formula, sources: Sequence[Source], index: Sequence[Value], expert: Value | None = None
    ) -> None:
        self._formula, self._sources = formula, sources
        self._starts = [
            source.row([expert] if access.by_expert and expert is not None else index)
            for source, access in zip(sources, formula.accesses, strict=True)
        ]
        self._spans = formula.expression.spans([True] * formula.given + [a.columns != "one" for a in formula.accesses])
        self._uniform: dict[Expression, Value] = {}
        for term in (term for term, span in self._spans.items() if span is None):
            if term.function in REDUCTIONS:
                self._uniform[term] = self._reduced(term.function, term.arguments[0])
            else:
                self._uniform[term] = self._value(term, _Columns(i64(0)))

    def at(self, column: Value, lanes: int | None, mask: Value | None = None, given: Sequence[Value] = ()) -> Value:
        value = self._value(self._formula.expression, _Columns(column, lanes, mask, given))
        return value.broadcast(lanes) if lanes else value

    def _value(self, term: Expression, columns: _Columns) -> Value:
        if term in self._uniform:
            return self._uniform[term]
        if term not in columns.known:
            if term.function == CONSTANT:
                value = f32(term.value)
            elif term.function == COLUMN:
                value = columns.each.to(i32).to(f32)
            elif term.function == OPERAND:
                number = int(term.value) - self._formula.given
                value = columns.given[number] if number < 0 else self._load(number, columns)
            elif term.function == TAKE:
                value = self._taken(term.arguments[0], self._value(term.arguments[1], columns))
            else:
                value = FUNCTIONS[term.function](*(self._value(each, columns) for each in term.arguments))
            columns.known[term] = value
        return columns.known[term]

    def _load(self, number: int, columns: _Columns) -> Value:
        access, start, first = self._formula.accesses[number], self._starts[number], columns.first
        if access.columns != "strided" and not first.lanes:
            values = (start + first).load(columns.lanes, columns.mask)
        else:
            offsets = columns.each * self._sources[number].step if access.columns == "strided" else first
            values = start.gather(offsets, columns.mask) if offsets.lanes else start[offsets]
        return values.view(i32).to(f32) if access.integer else values

    def _width(self, term: Expression) -> Value:
        span = self._spans[term]
        return i64(1) if span is None else self._sources[span - self._formula.given].width

    def _taken(self, table: Expression, index: Value) -> Value:
        within = select(index > 0, minimum(index, 2.0**30), 0.0).to(i32)
        column = minimum(within, (self._width(table) - 1).to(i32)).to(i64)
        return select(index.equals(index), self._value(table, _Columns(column)), index)

    def _reduced(self, reduction: str, term: Expression) -> Value:
        if term in self._uniform:
            return self._uniform[term]
        width, (neutral, function) = self._width(term), REDUCTIONS[reduction]
        running = Variable(f32(neutral, _REDUCTION_LANES))
        for offset, mask in vector_loop(width, _REDUCTION_LANES):
            values = self._value(term, _Columns(offset, _REDUCTION_LANES, mask))
            values = values if mask is None else select(mask, values, neutral)
            running.value = FUNCTIONS[function](running.value, values)
        result = fold(running.value, FUNCTIONS[function])
        return result / width.to(f32) if reduction == "mean" else result


@Kernel
def map_rows(work: Work, extent: Extent, out: Source, operands: Iterator[Source], *, formula: Formula) -> None:
    """A unit is one row."""
    sources = formula.sources(operands)
    for unit in work.units():
        index = extent.indices(unit, formula.axes)
        row, result = Row(formula, sources, index), out.row(index)
        for offset, mask in vector_loop(out.width):
            (result + offset).store(row.at(offset, target().lanes, mask), mask)
