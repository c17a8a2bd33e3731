"""The ops that models are written in. Computed values are f32 or i32; other types belong to weights and caches."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import GraphError
from . import formulas
from .dtypes import F32, FLOATS, I32
from .expressions import Expression
from .node import Op, require
from .ranges import PROJECTED, UNBOUNDED, WEIGHT, Range, range_of
from .record import record
from .rotary import Rotary
from .types import Dim, Shape, Symbol, TensorType, upper_bound

PAGE_CELLS = 32
"""How many positions one cache page holds."""


def f32(*shape: int | Symbol) -> TensorType:
    return TensorType(F32, shape)


def i32(*shape: int | Symbol) -> TensorType:
    return TensorType(I32, shape)


@record
class Leaf(Op):
    """A tensor that comes from outside the graph, found by `key`."""

    key: str
    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        require(not operands, "it takes no operands")
        bounds, block = self.type.bounds, self.type.dtype.block_values
        if not bounds or min(bounds) < 1:
            raise GraphError(f"{self.type} needs an axis, and none may be empty")
        if bounds[-1] % block:
            raise GraphError(f"rows of {self.type} must be a multiple of {block} long")
        return self.type


@record
class Input(Leaf):
    """Given anew at each step."""

    def infer(self, *operands: TensorType) -> TensorType:
        require(self.type.dtype in (F32, I32), f"an input is f32 or i32, not {self.type.dtype}")
        return super().infer(*operands)


@record
class Weight(Leaf):
    in_file: bool = False
    """It is read where it lies in the mapped file, and takes none of the device's memory."""
    file_type: TensorType | None = None
    """Its type as it was given, if ops read it value by value, and perhaps in another shape."""

    @property
    def dense(self) -> bool:
        """Whether it lies in row-major order. Each back end has its own layouts for the others."""
        return self.file_type is not None or len(self.type.shape) == 1

    def result_range(self, *operands: Range) -> Range:
        return WEIGHT if self.dense and self.type.dtype in FLOATS else UNBOUNDED

    def infer(self, *operands: TensorType) -> TensorType:
        require(self.type.shape == self.type.bounds, "a weight's sizes are numbers")
        return super().infer(*operands)


@record
class Cache(Leaf):
    """The first version of a paged cache: [pages, PAGE_CELLS, heads, head size]. It outlives the step."""

    holds: Literal["keys", "values", "state"]
    window: int | None = None
    """Caches of one window size have one page table."""
    for_snapshots: int = 0
    """How many of its pages or slots it has for snapshots."""

    def infer(self, *operands: TensorType) -> TensorType:
        shape = self.type.shape
        require(len(shape) == 4 and shape[1] == PAGE_CELLS, f"a cache is [pages, {PAGE_CELLS}, heads, head size]")
        return super().infer(*operands)


@record
class Rearrangement(Op):
    """Its result holds values of its first operand, or values that are no larger."""

    def result_range(self, *operands: Range) -> Range:
        return operands[0]

    def passes_range_on(self) -> bool:
        return True


@record
class View(Rearrangement):
    is_view = row_by_row = True

    def with_rows(self, rows: Dim) -> "View":
        """The same view of an operand whose first axis has another size."""
        return self


@record
class Reshape(View):
    shape: Shape

    def with_rows(self, rows: Dim) -> View:
        return Reshape((rows, *self.shape[1:]))

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        result = TensorType(x.dtype, self.shape)
        require(min(result.bounds, default=0) > 0, "every size must be positive")
        require(_between_symbols(x.shape) == _between_symbols(self.shape), f"it cannot be seen as {result}")
        return result


def _between_symbols(shape: Shape) -> list[int | Symbol]:
    """The symbols in order, with the product of the numbers around each. A reshape keeps all of them."""
    parts: list[int | Symbol] = []
    run: list[int] = []
    for dim in shape:
        if isinstance(dim, Symbol):
            parts += [prod(run), dim]
            run = []
        else:
            run.append(dim)
    return [*parts, prod(run)]


@record
class Permute(View):
    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(Counter(self.axes) == Counter(range(len(x.shape))), f"{self.axes} must name each axis once")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.axes))


@record
class Slice(View):
    axis: int
    start: int
    stop: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        size = x.shape[self.axis] if 0 <= self.axis < len(x.shape) else None
        require(
            isinstance(size, int) and 0 <= self.start < self.stop <= size,
            f"{self.start}:{self.stop} must lie inside axis {self.axis}, whose size must be a number",
        )
        return TensorType(x.dtype, (*x.shape[: self.axis], self.stop - self.start, *x.shape[self.axis + 1 :]))


@record
class Pick(View):
    """One result of a node that has several."""

    index: int
    type: TensorType

    def with_rows(self, rows: Dim) -> View:
        return Pick(self.index, TensorType(self.type.dtype, (rows, *self.type.shape[1:])))

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@record
class Copy(Rearrangement):
    """The same values, laid out in row-major order."""

    row_by_row = reads_values = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(I32 if x.dtype == I32 else F32, x.shape)


@record
class Transfer(Op):
    """The same values, on this node's device. Of a stack of experts, only those named by a second operand."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@record
class TakeRows(Rearrangement):
    def infer(self, *operands: TensorType) -> TensorType:
        table, rows = operands
        axes = 1 if table.dtype == I32 else 2
        require(len(table.shape) == axes, "the table must be a matrix of floats, or a vector of i32")
        require(rows.dtype == I32 and len(rows.shape) == 1, "the rows must be a vector of i32")
        return rows if table.dtype == I32 else f32(rows.shape[0], table.shape[1])


@record
class Map(Op):
    """An expression of its operands, which broadcast as in NumPy. Integers count as f32."""

    expression: Expression
    label: str = "map"
    """Its name: that of the builder's method, until a chain is fused."""
    row_by_row = reads_values = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.label)

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == self.expression.arity, f"the expression takes {self.expression.arity} operands")
        require(not any(x.dtype.encoded for x in operands), "a quantized operand must be copied first")
        return f32(*self.expression.shape([x.shape for x in operands]))

    def result_range(self, *operands: Range) -> Range:
        return range_of(self.expression, operands)

    def passes_range_on(self) -> bool:
        return self.expression.pointwise


@record
class Rope(Rearrangement):
    """Rotates [tokens, heads, head size] by position. An optional third operand divides the frequencies."""

    rotary: Rotary
    row_by_row = True

    def infer(self, *operands: TensorType) -> TensorType:
        x, positions, *divisors = operands
        dims, pairs = self.rotary.dims, (self.rotary.dims // 2,)
        require(x.dtype == F32 and len(x.shape) == 3, "the operand must be f32[tokens, heads, head size]")
        if axes := self.rotary.axes:
            require((len(axes),) == pairs and min(axes) >= 0, f"each of the {pairs[0]} pairs needs an axis")
            given = len(positions.shape) == 2 and positions == i32(x.shape[0], positions.bounds[1])
            require(given and max(axes) < positions.bounds[1], f"the positions must be i32[tokens, {max(axes) + 1}]")
        else:
            require(positions == i32(x.shape[0]), "there must be one i32 position per token")
        require(0 < dims <= x.bounds[2] and dims % 2 == 0, f"the rotary width {dims} must be even and fit a head")
        require(all(d.dtype in FLOATS and d.shape == pairs for d in divisors), f"the divisors must be {list(pairs)}")
        return x


@record
class WriteRows(Op):
    """Consumes one version of a cache and yields the next. A slot is page × PAGE_CELLS + cell."""

    caches_written = 1
    cache_operands = ((0, "rows"),)
    takes_narrow = True

    def infer(self, *operands: TensorType) -> TensorType:
        cache, rows, slots = operands
        require(len(cache.shape) == 4, "the first operand must be a cache")
        require(slots.dtype == I32 and len(slots.shape) == 1, "the slots must be a vector of i32")
        expected = f32(slots.shape[0], *cache.shape[2:])
        require(rows == expected, f"the rows must be {expected}")
        return cache


@dataclass(frozen=True)
class CacheRead(Op):
    """Operands: something per token and head, a cache, the page table, each token's sequence, and its position.

    A token sees its own position and those before it, `window` at most. Column 0 is the first that it sees.
    With `ahead`, a last operand says how many later positions each token sees too.
    """

    window: int | None
    ahead: bool = field(default=False, kw_only=True)
    row_by_row = takes_narrow = True

    def check(self, x: TensorType, cache: TensorType, *addressing: TensorType) -> None:
        table, sequences, positions, *ahead = addressing
        require(x.dtype == F32 and len(x.shape) == 3, "the first operand must be f32[tokens, heads, size]")
        require(len(cache.shape) == 4, "the second operand must be a cache")
        require(x.bounds[1] % cache.bounds[2] == 0, "the heads must be a multiple of the cache's heads")
        require(table.dtype == I32 and len(table.shape) == 2, "the page table must be i32[sequences, pages]")
        require(sequences == positions == i32(x.shape[0]), "each token needs an i32 sequence and position")
        require(ahead == [positions] * self.ahead, "`ahead` must be one i32 per token")


@dataclass(frozen=True)
class Scores(CacheRead):
    """Each query's product with the keys that it sees; zero in the columns beyond."""

    columns: Symbol
    cache_operands = ((1, "keys"),)

    def infer(self, *operands: TensorType) -> TensorType:
        self.check(*operands)
        queries, keys = operands[:2]
        require(queries.shape[2] == keys.shape[3], "queries and keys must have one head size")
        return f32(*queries.shape[:2], self.columns)


@record
class Mask(Op):
    """Sets to -inf the scores of the columns that a token does not see. Operands: scores, positions, any `ahead`."""

    window: int | None
    row_by_row = True

    def formula(self, arity: int) -> Expression:
        """The same as an expression, once each token's integers are given two more axes."""
        return formulas.mask(self.window, ahead=arity > 2)

    def span(self, positions: NDArray[Any], *others: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each token, the first column that it sees, and the one after its last."""
        seen = positions + 1 if self.window is None else np.minimum(positions + 1, self.window)
        return np.zeros_like(seen), sum(others, seen)

    def infer(self, *operands: TensorType) -> TensorType:
        scores, *places = operands
        require(scores.dtype == F32 and len(scores.shape) == 3, "the scores must be f32[tokens, heads, columns]")
        require(set(places) == {i32(scores.shape[0])}, "there must be one i32 position per token")
        return scores


@dataclass(frozen=True)
class Values(CacheRead):
    """The weighted sum of the values that each token sees."""

    latent: int | None = None
    """The cache is one of keys, and this many of each key's first numbers are its value."""

    @property
    def cache_operands(self) -> tuple[tuple[int, str], ...]:
        return ((1, "keys" if self.latent else "values"),)

    def result_range(self, *operands: Range) -> Range:
        return PROJECTED if operands[0].size <= 1 else UNBOUNDED

    def infer(self, *operands: TensorType) -> TensorType:
        self.check(*operands)
        size = operands[1].bounds[3]
        require(self.latent is None or 0 < self.latent <= size, f"a key of {size} holds no value of {self.latent}")
        return f32(*operands[0].shape[:2], self.latent or size)


@record
class TopK(Op):
    """The indices of the largest along the last axis, in falling order.

    The first wins a tie. A NaN ranks above all, so that it reaches whatever is taken by these indices.
    """

    count: int
    row_by_row = reads_values = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        *rows, width = x.shape
        require(x.dtype in FLOATS and isinstance(width, int), "it takes floats, with a last axis of a fixed size")
        within = isinstance(self.count, Integral) and 0 < self.count <= upper_bound(width)
        require(within, f"it cannot choose {self.count} of {width}")
        return i32(*rows, self.count)
