"""Ops that treat each row alone."""

from collections.abc import Sequence
from typing import cast

from ....graph import ops
from ....graph.dtypes import I32
from ....graph.expressions import Expression, operand
from ....graph.types import upper_bound
from ...axes import pieces_of, with_trailing_axes
from .call import Call, Context, Count, DeclinedError, Launch, Operand, Work, power_of_two, row_count, row_total, tiles
from .expressions import WIDEST_REDUCTION, Formula
from .followers import NO_FOLLOWERS

_MOST_COLUMN_TILES = 32
_MOST_CANDIDATES = 4096


def expression(call: Call, context: Context) -> list[Work]:
    return map_launches(cast(ops.Map, call.op).expression, call.operands, call.results[0], context)


def mask(call: Call, context: Context) -> list[Work]:
    (scores, *places), formula = call.operands, cast(ops.Mask, call.op).formula(len(call.operands))
    return map_launches(formula, [scores, *(with_trailing_axes(each, 2) for each in places)], call.results[0], context)


def map_launches(whole: Expression, operands: Sequence[Operand], y: Operand, context: Context) -> list[Work]:
    launches: list[Work] = []
    for piece, first, width in pieces_of(whole, operands):
        slot = Formula(piece, tuple(operands), y.type.shape, bits_only=y.type.dtype == I32).slot
        if piece.pointwise:
            rows, columns = context.row_tile(upper_bound(width), 1024)
        else:
            rows, columns = context.row_tile(max(x.width for x in operands), WIDEST_REDUCTION)
        column_tiles = min(tiles(upper_bound(width), columns), _MOST_COLUMN_TILES) if piece.pointwise else 1
        result = y.dense._replace(address=y.address + 4 * first, nbytes=y.dense.nbytes - 4 * first)
        arguments = {"operands": slot.operands, "y": result, **row_count(y), "width": Count(width), "F": slot.code}
        arguments |= {"STRIDE": y.width, "ROWS": rows, "WIDTH": columns, **NO_FOLLOWERS}
        grid = (tiles(row_total(y, context), rows), column_tiles)
        launches.append(Launch("rowwise.map_rows", grid, arguments, 8 if columns > 1024 else 4))
    return launches


def top_k(call: Call, context: Context) -> list[Work]:
    (x,), (indices,) = call.operands, call.results
    if x.width > _MOST_CANDIDATES:
        raise DeclinedError(f"it chooses among at most {_MOST_CANDIDATES} values")
    keys = Formula(operand(0), (x,), x.type.shape).slot
    (rows,), width = context.tuned("top_k", {}, rows=1), power_of_two(x.width)
    arguments = {"operands": keys.operands, **row_count(x), "indices": indices.dense}
    arguments |= {"KEYS": keys.code, "COLUMNS": x.width, "COUNT": indices.width}
    grid = (tiles(row_total(x, context), rows),)
    return [Launch("rowwise.top_k", grid, arguments | {"ROWS": rows, "WIDTH": width}, 1 if width <= 512 else 4)]
