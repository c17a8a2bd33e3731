"""How the rows of several operands are walked together. The generators of every back end ask here."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from ..graph.expressions import Expression
from ..graph.types import Dim, Shape, TensorType, upper_bound


class Strided(Protocol):
    @property
    def type(self) -> TensorType: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    def _replace(self, *, type: Any = ..., strides: Any = ...) -> Self: ...


StridedT = TypeVar("StridedT", bound=Strided)


class Axis(NamedTuple):
    """Its size is dim · times."""

    dim: Dim
    times: int
    strides: tuple[int, ...]
    """One for each operand."""

    @property
    def bound(self) -> int:
        return upper_bound(self.dim) * self.times


def broadcast_strides(operand: Strided, rank: int) -> tuple[int, ...]:
    """0 along the axes where it repeats."""
    own = (0 if size == 1 else stride for size, stride in zip(operand.type.shape, operand.strides, strict=True))
    return (*[0] * (rank - len(operand.strides)), *own)


def with_trailing_axes(operand: StridedT, count: int) -> StridedT:
    kind = TensorType(operand.type.dtype, (*operand.type.shape, *[1] * count))
    return operand._replace(type=kind, strides=(*operand.strides, *[0] * count))


def leading_axes(shape: Shape, operands: Sequence[Strided], trailing: int = 1) -> list[Axis]:
    """Those of `shape` but the last few. Neighbours are merged where every operand lies evenly along them."""
    strides = [broadcast_strides(operand, len(shape)) for operand in operands]
    axes: list[Axis] = []
    for index, size in enumerate(shape[:-trailing]):
        steps = tuple(each[index] for each in strides)
        if size == 1:
            continue
        if axes and isinstance(size, int) and axes[-1].strides == tuple(step * size for step in steps):
            axes[-1] = Axis(axes[-1].dim, axes[-1].times * size, steps)
        else:
            axes.append(Axis(size, 1, steps))
    return axes or [Axis(1, 1, (0,) * len(operands))]


def pieces_of(expression: Expression, operands: Sequence[Strided]) -> Iterator[tuple[Expression, int, Dim]]:
    """Each part of a concatenation, or else the whole: with its first column and its width."""
    first = 0
    for piece in expression.pieces:
        width = piece.shape([operand.type.shape for operand in operands])[-1]
        yield piece, first, width
        first += upper_bound(width)
