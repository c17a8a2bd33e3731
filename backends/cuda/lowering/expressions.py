"""Generates Triton functions from an expression, for a slot of a kernel. They know their operands' strides.

A kernel is given the functions as one constant, and the operands as one tuple. `row` counts through all leading axes.
`present` and `inside` mask the rows and the columns.

    statistics(operands, row, present)                              the row's reductions
    values(given, operands, row, present, column, inside, expert)   from those, or from what the kernel has in registers
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import count
from operator import mul
from textwrap import indent
from typing import NamedTuple

from ....graph.expressions import COLUMN, CONSTANT, OPERAND, TAKE, Expression, constant
from ....graph.types import Shape, Symbol
from ...axes import leading_axes
from .call import Count, DeclinedError, Generated, Operand, Pointer, power_of_two

FUNCTIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn({0}, {1})",  # the quick division may leave a whole quotient just below itself
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "tanh": "tanh({0})",
    "erf": "tl.erf({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "softplus": "softplus({0})",
    "minimum": "tl.where({1} == {1}, tl.where({0} > {1}, {1}, {0}), {1})",
    "maximum": "tl.where({1} == {1}, tl.where({0} < {1}, {1}, {0}), {1})",
    "greater": "({0} > {1}).to(tl.float32)",
    "greater_equal": "({0} >= {1}).to(tl.float32)",
    "equal": "({0} == {1}).to(tl.float32)",
    "where": "tl.where({0} == 0, {2}, {1})",
}
REDUCTIONS = {
    "sum": (0.0, "add", "tl.sum({0}, 1)"),
    "mean": (0.0, "add", "tl.sum({0}, 1) / {1}"),
    "max": (-math.inf, "maximum", "tl.max({0}, 1) + tl.sum(tl.where({0} == {0}, 0.0, {0}), 1)"),  # tl.max drops a NaN
}
"""What each starts from, the function that takes in a value, and the last step, from the columns and their number."""
WIDEST_REDUCTION = 4096
_CHEAP = {OPERAND, CONSTANT, "add", "sub", "mul", "neg"}


class Slot(NamedTuple):
    code: Generated
    operands: tuple[Pointer | Count, ...]


class Formula(NamedTuple):
    expression: Expression
    operands: tuple[Operand, ...]
    """Its last ones. Those before them are `given`."""
    shape: Shape
    """Whose rows `row` counts."""
    given: int = 0
    by_expert: int = 0
    """How many of the first operands have a row for each matrix of a stack, as their biases do."""
    bits_only: bool = False
    """Values keep their type, as in a copy of integers."""

    @property
    def slot(self) -> Slot:
        return Slot(_general(self._unbound), self._arguments)

    @property
    def deferring_slot(self) -> Slot | None:
        """For a kernel that reads a row once, and can scale its results afterwards. None unless that is cheap.

        terms(operands, row, column, inside)   the values but for a factor, and the terms of a sum; 0 outside
        factor(total, operands, row)           from that sum
        """
        code = _deferring(self._unbound)
        return code and Slot(code, self._arguments)

    @property
    def _unbound(self) -> "Formula":
        return self._replace(operands=tuple(x._replace(address=0) for x in self.operands))

    @property
    def _arguments(self) -> tuple[Pointer | Count, ...]:
        return (*(x.pointer for x in self.operands), *map(Count, _symbolic_widths(self)))


def _symbolic_widths(formula: Formula) -> list[Symbol]:
    widths = () if formula.expression.pointwise else (x.type.shape[-1] for x in formula.operands)
    return list(dict.fromkeys(width for width in widths if isinstance(width, Symbol)))


class _Writer:
    def __init__(self, formula: Formula, *, masks_rows: bool) -> None:
        self._formula, self._masks_rows, self._numbers = formula, masks_rows, count()
        self._axes = leading_axes(formula.shape, formula.operands[formula.by_expert :])
        self.spans = formula.expression.spans(
            [True] * formula.given + [x.type.shape[-1] != 1 for x in formula.operands]
        )
        self.reductions = [term for term in formula.expression.terms if term.function in REDUCTIONS]

    def assign(self, lines: list[str], text: str) -> str:
        lines.append(f"{(name := f'v{next(self._numbers)}')} = {text}")
        return name

    def value(self, term: Expression, known: dict[Expression, str], lines: list[str], column: str = "column") -> str:
        """`inside` masks the usual columns. Any others are known to exist."""
        if term in known:
            return known[term]
        if term.function == CONSTANT:
            text = f"tl.full((), {_literal(term.value)}, tl.float32)"
        elif term.function == COLUMN:
            text = "tl.full((), 0.0, tl.float32)" if self.spans[term] is None else f"{column}.to(tl.float32)"
        elif term.function == OPERAND:
            number = int(term.value) - self._formula.given
            text = f"given[{term.value}]" if number < 0 else self._load(number, column)
        elif term.function == TAKE:
            table, index = term.arguments[0], self.value(term.arguments[1], known, lines, column)
            last = x.width - 1 if (x := self.spanning(table)) else 0
            within = self.assign(lines, f"tl.where({index} > 0, tl.minimum({index}, {last}.0), 0.0).to(tl.int32)")
            uniform = {each: name for each, name in known.items() if self.spans.get(each) is None}
            text = f"tl.where({index} == {index}, {self.value(table, uniform, lines, within)}, {index})"
        elif term.function in FUNCTIONS:
            text = FUNCTIONS[term.function].format(*(self.value(each, known, lines, column) for each in term.arguments))
        else:
            raise DeclinedError(f"it has no code for the function {term.function}")
        known[term] = self.assign(lines, text)
        return known[term]

    def _load(self, number: int, column: str) -> str:
        formula, x = self._formula, self._formula.operands[number]
        if number < formula.by_expert:
            offsets, masks = [f"expert.to(tl.int64) * {x.strides[0]}"], []
        else:
            offsets = list(self._row_offsets(number - formula.by_expert))
            masks = ["present"] if offsets and self._masks_rows else []
        if x.type.shape[-1] != 1:
            offsets.append(column if x.strides[-1] == 1 else f"{column}.to(tl.int64) * {x.strides[-1]}")
            masks += ["inside"] * (column == "column")
        mask = f", {' & '.join(masks)}, 0" if masks else ""
        address = " + ".join([f"operands[{number}]", *offsets])
        return f"tl.load({address}{mask})" + ("" if formula.bits_only else ".to(tl.float32)")

    def _row_offsets(self, number: int) -> Iterator[str]:
        for place, axis in enumerate(self._axes):
            inner = math.prod(each.bound for each in self._axes[place + 1 :])
            index = "row" + f" // {inner}" * (inner > 1) + f" % {axis.bound}" * (place > 0)
            if axis.strides[number]:
                yield f"({index}).to(tl.int64) * {axis.strides[number]}"

    def spanning(self, term: Expression) -> Operand | None:
        span = self.spans[term]
        return None if span is None else self._formula.operands[span - self._formula.given]

    def reduced(self, term: Expression, known: Mapping[Expression, str], lines: list[str]) -> str:
        (argument,), (neutral, function, last_step) = term.arguments, REDUCTIONS[term.function]
        if (x := self.spanning(argument)) is None:
            return self.value(argument, dict(known), lines)
        width = stop = str(x.width)
        if isinstance(symbol := x.type.shape[-1], Symbol):
            place = len(self._formula.operands) + _symbolic_widths(self._formula).index(symbol)
            stop = f"loop_bound({(width := self.assign(lines, f'tl.load(operands[{place}])'))})"
        tile = min(power_of_two(x.width), WIDEST_REDUCTION)
        running = self.assign(lines, f"tl.full((row.shape[0], {tile}), {_literal(neutral)}, tl.float32)")
        body = [f"column = start + tl.arange(0, {tile})[None, :]", f"inside = column < {width}"]
        values = self.assign(body, f"tl.where(inside, {self.value(argument, dict(known), body)}, {_literal(neutral)})")
        body.append(f"{running} = {FUNCTIONS[function].format(running, values)}")
        lines += [f"for start in range(0, {stop}, {tile}):", *(f"    {line}" for line in body)]
        return self.assign(lines, f"({last_step.format(running, width)})[:, None]")


@lru_cache(maxsize=1024)
def _general(formula: Formula) -> Generated:
    writer, known = _Writer(formula, masks_rows=True), dict[Expression, str]()
    reducing: list[str] = []
    for term in writer.reductions:
        known[term] = writer.reduced(term, known, reducing)
    reducing.append(f"return ({', '.join(known.values()) or 'row'},)")
    lines: list[str] = []
    value = writer.value(formula.expression, {term: f"given[{n}]" for n, term in enumerate(known)}, lines)
    values = "values(given, operands, row, present, column, inside, expert)"
    return _module({"statistics(operands, row, present)": reducing, values: [*lines, f"return {value}"]})


@lru_cache(maxsize=1024)
def _deferring(formula: Formula) -> Generated | None:
    writer = _Writer(formula, masks_rows=False)
    factors = list(_factors(formula.expression))
    inner, outer = ([each for each in factors if each.pointwise == wanted] for wanted in (True, False))
    uniform = all(writer.spans[each] is None for each in outer)
    if not (inner and uniform) or len(writer.reductions) > 1:
        return None
    totals = {}
    values = summand = reduce(mul, inner)
    for term in writer.reductions:
        summand, x = term.arguments[0], writer.spanning(term.arguments[0])
        if term.function == "max" or x is None or x.type.shape[-1] != formula.shape[-1]:
            return None
        totals[term] = "total" if term.function == "sum" else f"(total / {x.width})"
    if any(term.function not in _CHEAP for term in (*values.terms, *summand.terms)):
        return None
    lines, known, results = list[str](), dict[Expression, str](), []
    for expression in (values, summand):
        # A product of loads is 0 already where they are masked.
        loaded = formula.shape[-1] != 1 and all(term.function in (OPERAND, "mul") for term in expression.terms)
        value = writer.value(expression, known, lines)
        results.append(value if loaded else f"tl.where(inside, {value}, 0.0)")
    scaling: list[str] = []
    scaling.append(f"return {writer.value(reduce(mul, outer) if outer else constant(1), totals, scaling)}")
    terms = [*lines, f"return {', '.join(results)}"]
    return _module({"terms(operands, row, column, inside)": terms, "factor(total, operands, row)": scaling})


def _factors(expression: Expression) -> Iterator[Expression]:
    if expression.function == "mul" and not expression.pointwise:
        for argument in expression.arguments:
            yield from _factors(argument)
    else:
        yield expression


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _module(functions: Mapping[str, Sequence[str]]) -> Generated:
    texts = (f"@triton.jit\ndef {head}:\n" + indent("\n".join(body), "    ") for head, body in functions.items())
    return Generated("\n\n\n".join(texts) + "\n")
