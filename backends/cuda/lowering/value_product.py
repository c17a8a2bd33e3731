"""The product of two computed matrices."""

from dataclasses import dataclass

from ....graph.types import Dim, upper_bound
from ...axes import Axis, broadcast_strides, leading_axes
from .call import Call, Context, Count, DeclinedError, Launch, Work, power_of_two, tiles
from .followers import NO_FOLLOWERS
from .tiles import exact_dot


@dataclass(frozen=True)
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
    outer, inner, *further = *leading_axes(y.type.shape, (a, b, y), trailing=2), Axis(1, 1, (0, 0, 0))
    if len(further) > 1:
        raise DeclinedError("it takes at most four axes, besides those that can be merged")
    if b.strides[-1] != 1 and b.width > 1:
        raise DeclinedError("the second operand's last axis has a stride: copy it first")

    def most(dim: Dim) -> int:
        return context.most(dim) if dim == y.type.shape[0] else upper_bound(dim)

    height, depth = y.type.shape[-2], a.type.shape[-1]
    if height == 1:
        (widest,) = context.tuned("row product", {}, columns=256)
        tile = 1, min(power_of_two(a.width), 16), min(power_of_two(y.width), widest)
    else:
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
    arguments = {"a": a.pointer, "b": b.pointer, "y": y.dense, **sizes, "S": shape, **NO_FOLLOWERS}
    return [Launch("value_product.multiply_values", grid, arguments)]
