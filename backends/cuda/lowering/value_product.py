"""The product of two computed matrices."""

from functools import reduce
from operator import add

from ....graph.expressions import operand
from ....graph.record import record
from ....graph.types import Dim, TensorType, upper_bound
from ...axes import Axis, broadcast_strides, leading_axes
from .call import Call, Context, Count, DeclinedError, Launch, Operand, Work, tiles
from .rowwise import map_launches
from .tiles import exact_dot

_MOST_SUMMANDS = 16


@record
class Batched:
    """A tile's size, how many there are, and the strides of both operands and the result."""

    rows: int
    depth: int
    columns: int
    dot: str
    row_tiles: int
    column_tiles: int
    times: int
    inner: int
    a_outer: int
    b_outer: int
    y_outer: int
    a_inner: int
    b_inner: int
    y_inner: int
    a_row: int
    b_row: int
    y_row: int
    a_step: int


def multiply_values(call: Call, context: Context) -> list[Work]:
    (a, b), (y,) = call.operands, call.results
    if y.type.shape[-2] == 1 and isinstance(count := a.type.shape[-1], int) and count <= _MOST_SUMMANDS:
        return _weighted_sum(a, b, y, context)
    outer, inner, *further = *leading_axes(y.type.shape, (a, b, y), trailing=2), Axis(1, 1, (0, 0, 0))
    if len(further) > 1:
        raise DeclinedError("it takes at most four axes, besides those that can be merged")
    if b.strides[-1] != 1 and b.width > 1:
        raise DeclinedError("the second operand's last axis has a stride: copy it first")

    def most(dim: Dim) -> int:
        return context.most(dim) if dim == y.type.shape[0] else upper_bound(dim)

    height, depth = y.type.shape[-2], a.type.shape[-1]
    tile = 16 if most(height) <= 16 else 64, 32, 16 if y.width <= 16 else 64
    counts = tiles(most(height), tile[0]), tiles(y.width, tile[2])
    strides = (*outer.strides, *inner.strides, *(broadcast_strides(x, len(x.strides))[-2] for x in (a, b, y)))
    shape = Batched(*tile, exact_dot(context), *counts, outer.times, inner.bound, *strides, a.strides[-1])  # type: ignore[call-arg]
    sizes = {
        "count": Count(outer.dim),
        "height": Count(height),
        "depth": Count(depth),
        "width": Count(y.type.shape[-1]),
    }
    grid = (most(outer.dim) * outer.times * inner.bound * counts[0] * counts[1],)
    arguments = {"a": a.pointer, "b": b.pointer, "y": y.dense, **sizes, "S": shape}
    return [Launch("value_product.multiply_values", grid, arguments)]


def _weighted_sum(weights: Operand, rows: Operand, y: Operand, context: Context) -> list[Work]:
    """Of a token's experts, say. As an expression it can follow the launch that gives them."""
    count = weights.width
    operands = [_at(x, axis, index) for x, axis in ((weights, -1), (rows, -2)) for index in range(count)]
    total = reduce(add, (operand(index) * operand(count + index) for index in range(count)))
    return map_launches(total, operands, y, context)


def _at(x: Operand, axis: int, index: int) -> Operand:
    """The axis stays, with a length of 1."""
    shape = list(x.type.shape)
    shape[axis] = 1
    address = x.address + x.type.dtype.nbytes(index * x.strides[axis])
    return x._replace(type=TensorType(x.type.dtype, tuple(shape)), address=address)
