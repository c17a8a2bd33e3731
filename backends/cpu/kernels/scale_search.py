"""Quantizes blocks of 256 values to the K types, whose groups each have an integer scale.

A vector lane is one group, so no search needs a sum across lanes. There are three steps:

1. Each group tries grids that end near its extremes, and fits a real scale to each grid's codes by least squares.
2. The largest scale sets the block's factor, and so the values that a group's scale can take.
3. Each group tries those next to its real scale, and keeps the one with the least error.

Nothing is fused, so every instruction set writes the same bytes.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from ....formats.quants import BlockFormat
from ....graph.dtypes import DType
from ....graph.record import record
from ..dsl import (
    LOWEST,
    Pointer,
    Value,
    Variable,
    f32,
    fold,
    intrinsic,
    join,
    loop,
    maximum,
    minimum,
    narrow_to_f16,
    round_to_int,
    select,
    stack,
    table,
    total,
    u8,
    u16,
    widen_f16,
)
from .fields import write_integers
from .unpack import load_floats

_OVERHANGS = (*product((-0.35, 0.0, 0.35, 0.7), repeat=2), (0, -1), (0, -2))
"""How far a group's two extremes lie beyond the ends of a grid, in steps. The last suit weights of few values."""
_REACHES = tuple(0.25 * n for n in range(-12, 4))
"""The same, for a grid around zero. It has more steps, so it loses less by leaving some unused."""
_NEIGHBOURS = (0, -1, 1)
_SMALLEST_F16 = 2.0**-24
_ROUNDER = 1.5 * 2**23


@record
class _Grid:
    """The values code · scale + offset."""

    scale: Value
    offset: Value | None = None


class _Best:
    """In each lane, the candidate with the least error so far."""

    def __init__(self, *start: Value) -> None:
        self._error = Variable(f32(float("inf"), start[0].lanes))
        self._choice = [Variable(value) for value in start]

    def offer(self, error: Value, *candidate: Value) -> None:
        better = error < self._error.value
        for kept, value in zip((self._error, *self._choice), (error, *candidate), strict=True):
            kept.value = select(better, value, kept.value)

    @property
    def choice(self) -> list[Value]:
        return [kept.value for kept in self._choice]


class _Groups:
    """A block's values, transposed, and how much each one's error counts."""

    def __init__(self, source: Pointer, source_type: DType, form: BlockFormat) -> None:
        self.size, self.lanes = form.group, len(form.codes) // form.group
        self.lowest, self.highest = -form.codes.zero, (1 << form.codes.bits) - 1 - form.codes.zero
        self._values, self._importances = stack(f32, len(form.codes)), stack(f32, len(form.codes))
        for first in loop(0, self.size, self.lanes):
            starts = [source + (first + group * self.size) * source_type.block_bytes for group in range(self.lanes)]
            columns = _transposed([load_floats(start, source_type, self.lanes) for start in starts])
            for index, column in enumerate(columns):
                self._values[(first + index) * self.lanes] = column
        (low, squares), high = self.sums(2), Variable(f32(LOWEST, self.lanes))
        for _, value in self._columns():
            low.value, high.value = minimum(low.value, value), maximum(high.value, value)
            squares.value += value * value
        self.low, self.high = low.value, high.value  # no grid starts above zero, so neither does `low`
        self.poison = total(squares.value) * 0.0
        """NaN if a value is not finite. Added to the block's factor, it keeps the fault from being hidden."""
        # Large weights matter more to a model than their share of the squared error says.
        per_mean_square = inverse(squares.value * (1 / self.size))
        for offset, value in self._columns():
            self._importances[offset] = 1.0 + value * value * per_mean_square

    def sums(self, count: int) -> list[Variable]:
        return [Variable(f32(0, self.lanes)) for _ in range(count)]

    def each(self) -> Iterator[tuple[Value, Value]]:
        """A loop over one value from every group, with its importance."""
        for offset, value in self._columns():
            yield value, (self._importances + offset).load(self.lanes)

    def _columns(self) -> Iterator[tuple[Value, Value]]:
        for offset in loop(0, self.size * self.lanes, self.lanes):
            yield offset, (self._values + offset).load(self.lanes)

    def code(self, value: Value, inverse_scale: Value, offset: Value | None) -> Value:
        return _nearest((value if offset is None else value - offset) * inverse_scale, self.lowest, self.highest)

    def error(self, grid: _Grid) -> Value:
        (error,), inverse_scale = self.sums(1), inverse(grid.scale)
        for value, importance in self.each():
            miss = self.code(value, inverse_scale, grid.offset) * grid.scale - value
            miss = miss if grid.offset is None else miss + grid.offset
            error.value += importance * (miss * miss)
        return error.value


def encode_searched(source: Pointer, source_type: DType, form: BlockFormat, block: Pointer) -> None:
    assert form.group_scales
    groups = _Groups(source, source_type, form)
    grid = _store_with_minimums(groups, form, block) if form.minimum else _store_signed_scales(groups, form, block)
    inverse_scale, codes = inverse(grid.scale), []
    for group in range(groups.lanes):
        values = load_floats(source + source_type.nbytes(group * groups.size), source_type, groups.size)
        code = groups.code(values, inverse_scale[group], None if grid.offset is None else grid.offset[group])
        codes.append(_as_bytes(code, form.codes.zero))
    write_integers(block, (form.codes, join(codes)))


def _store_with_minimums(groups: _Groups, form: BlockFormat, block: Pointer) -> _Grid:
    assert form.minimum and form.group_scales and form.group_minimums
    top = (1 << form.group_scales.bits) - 1
    scales, depths = _fit_scale_and_depth(groups)
    scale_unit = _store_factor(fold(scales, maximum) / top, groups, block + form.factors["scale"].byte)
    depth_unit = _store_factor(fold(depths, maximum) / top, groups, block + form.minimum.byte)
    near = scales / scale_unit
    best = _Best(f32(0, groups.lanes), f32(0, groups.lanes))
    for scale_step, depth_step in _candidates(list(product(_NEIGHBOURS, repeat=2))):
        scale = _nearest(near + scale_step, 0, top)
        # The grid grows or shrinks about its middle, where most values are.
        centred = depths + (scale * scale_unit - scales) * (groups.highest / 2)
        depth = _nearest(centred / depth_unit + depth_step, 0, top)
        best.offer(groups.error(_Grid(scale * scale_unit, -depth * depth_unit)), scale, depth)
    scale, depth = best.choice
    write_integers(block, (form.group_scales, _as_bytes(scale)), (form.group_minimums, _as_bytes(depth)))
    return _Grid(scale * scale_unit, -depth * depth_unit)


def _fit_scale_and_depth(groups: _Groups) -> list[Value]:
    """The depth is how far below zero the grid starts. It cannot be negative."""
    weight, moment = groups.sums(2)
    for value, importance in groups.each():
        weight.value += importance
        moment.value += importance * value
    inverse_weight = inverse(weight.value)
    mean, span = moment.value * inverse_weight, groups.high - groups.low
    best = _Best(span / groups.highest, -groups.low)
    for below, above in _candidates(_OVERHANGS):
        step = span / (below + above + groups.highest)
        inverse_step, start = inverse(step), groups.low + below * step
        codes, squares, products = groups.sums(3)
        for value, importance in groups.each():
            code = groups.code(value, inverse_step, start)
            weighted = importance * code
            codes.value += weighted
            squares.value += weighted * code
            products.value += weighted * value
        mean_code = codes.value * inverse_weight
        variance, covariance = squares.value - mean_code * codes.value, products.value - mean * codes.value
        free_scale = select(variance > weight.value * 1e-3, covariance / variance, 0.0)
        free = free_scale * mean_code > mean
        scale = select(free, free_scale, products.value * inverse(squares.value))
        explained = select(free, scale * covariance + mean * moment.value, scale * products.value)
        best.offer(-explained, scale, select(free, scale * mean_code - mean, 0.0))
    return best.choice


def _store_signed_scales(groups: _Groups, form: BlockFormat, block: Pointer) -> _Grid:
    assert form.group_scales
    zero = form.group_scales.zero
    scales = _fit_signed_scale(groups)
    # Codes and scales both reach one further below zero than above, so the extreme goes there.
    extreme = _extreme(fold(scales, minimum), fold(scales, maximum))
    unit = _store_factor(extreme / -zero, groups, block + form.factors["scale"].byte)
    best = _Best(f32(0, groups.lanes))
    for (step,) in _candidates([(step,) for step in _NEIGHBOURS]):
        scale = _nearest(scales / unit + step, -zero, zero - 1)
        best.offer(groups.error(_Grid(scale * unit)), scale)
    (scale,) = best.choice
    write_integers(block, (form.group_scales, _as_bytes(scale, zero)))
    return _Grid(scale * unit)


def _fit_signed_scale(groups: _Groups) -> Value:
    extreme = _extreme(groups.low, groups.high)
    inverse_extreme, best = inverse(extreme), _Best(extreme / groups.lowest)
    for (reach,) in _candidates([(reach,) for reach in _REACHES]):
        inverse_step = (groups.lowest - reach) * inverse_extreme
        squares, products = groups.sums(2)
        for value, importance in groups.each():
            code = groups.code(value, inverse_step, None)
            weighted = importance * code
            squares.value += weighted * code
            products.value += weighted * value
        scale = products.value * inverse(squares.value)
        best.offer(-scale * products.value, scale)
    return best.choice[0]


def _store_factor(wanted: Value, groups: _Groups, place: Pointer) -> Value:
    """Gives it as it was stored, which is never zero."""
    size = maximum(intrinsic("fabs", wanted), _SMALLEST_F16)
    bits = narrow_to_f16(intrinsic("copysign", size, wanted) + groups.poison)
    place.view(u16).store(bits)
    return widen_f16(bits)


def _candidates(rows: Sequence[Sequence[float]]) -> Iterator[list[Value]]:
    """A loop over constants."""
    columns = [table(f32, column) for column in zip(*rows, strict=True)]
    for index in loop(len(rows)):
        yield [column[index] for column in columns]


def _transposed(rows: list[Value]) -> list[Value]:
    """Of a square. Each round of interleaving moves one bit of the row's number into the lane's."""
    size, half = len(rows), len(rows) // 2
    halves = [[lane + other for lane in range(first, first + half) for other in (0, size)] for first in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[index].shuffle(lanes, rows[index + half]) for index in range(half) for lanes in halves]
    return rows


def inverse(value: Value) -> Value:
    """Zero, for what is too small to invert. Models have unused rows of such values."""
    return select(intrinsic("fabs", value) > 1e-30, 1.0 / value, 0.0)


def _extreme(low: Value, high: Value) -> Value:
    return select(-low > high, low, high)


def _nearest(value: Value, lowest: int, highest: int) -> Value:
    return minimum(maximum(value, lowest), highest) + _ROUNDER - _ROUNDER


def _as_bytes(whole: Value, zero: int = 0) -> Value:
    return (round_to_int(whole) + zero).to(u8)
