"""Binds an expression to its operands: as a task of its own, or for a slot of another kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from ....graph.dtypes import I32
from ....graph.expressions import COLUMN, CONSTANT, OPERAND, TAKE, Expression
from ....graph.types import Shape
from ...axes import Axis, leading_axes, pieces_of
from ..kernels.expressions import FUNCTIONS, REDUCTIONS, Access, Formula, map_rows
from ..tasks import MOST_FACTORS, Count, Task
from .call import DeclinedError, Operand

_KNOWN = {OPERAND, CONSTANT, COLUMN, TAKE}


class Walk(NamedTuple):
    """The rows of one shape, in several operands at once."""

    axes: Sequence[Axis]
    sources: list[tuple[object, ...]]
    """For each operand."""

    @property
    def units(self) -> list[Count]:
        return [Count(axis.dim, axis.times) for axis in self.axes]

    @property
    def extent(self) -> tuple[Count, ...]:
        return (*self.units[1:], Count(1), Count(1))[:2]


def walk(shape: Shape, operands: Sequence[Operand]) -> Walk:
    axes = leading_axes(shape, operands)
    if len(axes) > MOST_FACTORS:
        raise DeclinedError(f"it takes at most {MOST_FACTORS + 1} axes, besides those that can be merged")
    return Walk(axes, [source(x, [axis.strides[n] for axis in axes]) for n, x in enumerate(operands)])


def source(x: Operand, strides: Sequence[int]) -> tuple[object, ...]:
    if x.form != "value":
        raise DeclinedError("a matrix of weights can only be multiplied by, or have rows taken from it")
    return x.address, *(*strides, 0, 0, 0)[:3], x.strides[-1], x.type.shape[-1]


def access(x: Operand) -> Access:
    return Access(
        "one" if x.type.shape[-1] == 1 else "adjacent" if x.strides[-1] == 1 else "strided", x.type.dtype == I32
    )


def formula(expression: Expression, accesses: Sequence[Access], axes: int, given: int = 0) -> Formula:
    for function in (term.function for term in expression.terms):
        if not (function in FUNCTIONS or function in REDUCTIONS or function in _KNOWN):
            raise DeclinedError(f"it has no code for the function {function}")
    return Formula(expression, tuple(accesses), given, axes)


def map_tasks(expression: Expression, operands: Sequence[Operand], out: Operand) -> list[Task]:
    rows, tasks = walk(out.type.shape, [*operands, out]), []
    for piece, first, width in pieces_of(expression, operands):
        result = (out.address + 4 * first, *rows.sources[-1][1:-1], width)
        arguments = {"extent": rows.extent, "out": result, "operands": rows.sources[:-1]}
        kernel = map_rows(formula=formula(piece, [access(x) for x in operands], len(rows.axes)))
        tasks.append(Task(kernel, arguments, rows.units, 4 * max(x.type.nbytes for x in (*operands, out))))
    return tasks
