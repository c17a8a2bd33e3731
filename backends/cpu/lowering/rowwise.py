"""Ops that are one task over rows."""

from typing import cast

from ....graph import ops
from ....graph.dtypes import F32
from ....graph.expressions import operand
from ....graph.types import TensorType
from ...axes import with_trailing_axes
from ..kernels import top_k as top_k_kernels
from ..tasks import Stage, Task
from .call import Call, Context
from .expressions import access, formula, map_tasks, walk
from .matrices import take_rows


def expression(call: Call, context: Context) -> list[Stage]:
    return [map_tasks(cast(ops.Map, call.op).expression, call.operands, call.results[0])]


def copy(call: Call, context: Context) -> list[Stage]:
    (out,), (x,) = call.results, call.operands
    if x.form != "value":
        return take_rows(call, context)
    return [map_tasks(operand(0), [x._replace(type=TensorType(F32, x.type.shape))], out)]  # integers pass as bits


def mask(call: Call, context: Context) -> list[Stage]:
    (out,), (x, *places) = call.results, call.operands
    masked = cast(ops.Mask, call.op).formula(len(call.operands))
    return [map_tasks(masked, [x, *(with_trailing_axes(each, 2) for each in places)], out)]


def top_k(call: Call, context: Context) -> list[Stage]:
    (x,), (indices,) = call.operands, call.results
    rows = walk(x.type.shape, [indices, x])
    arguments = {"extent": rows.extent, "count": indices.width, "indices": rows.sources[0], "x": rows.sources[1]}
    kernel = top_k_kernels.top_k(keys=formula(operand(0), [access(x)], len(rows.axes)))
    return [[Task(kernel, arguments, rows.units, indices.width * x.type.nbytes * 4)]]
