"""Rope and cache writes."""

from typing import cast

from ....graph import fused_ops, ops
from ....graph.dtypes import CACHE_TYPES
from ....graph.expressions import operand
from ....graph.rotary import Rotary
from ...axes import broadcast_strides
from ..kernels import cache
from ..kernels import rope as kernels
from ..kernels.cache import CacheShape
from ..tasks import Count, Stage, Task
from .call import Call, Context, DeclinedError, Operand
from .expressions import access, formula, source

_SCATTERED = 32
"""Keys lie transposed, so each of a token's values is written to a cache line of its own."""


def rope(call: Call, context: Context) -> list[Stage]:
    (out,), (x, *angles) = call.results, call.operands
    turn, positions = _angles(cast(ops.Rope, call.op).rotary, x, *angles)
    arguments = {"x": x.heads(), "heads": x.type.bounds[1], "positions": positions, "out": out.heads()}
    return [[Task(kernels.rope(turn=turn), arguments, [Count(x.type.shape[0])], call.cost)]]


def write_rows(call: Call, context: Context) -> list[Stage]:
    return [[_write(*call.operands)]]


def rotate_and_write(call: Call, context: Context) -> list[Stage]:
    op = cast(fused_ops.RotateAndWrite, call.op)
    keys, values, slots, v, ks, qs, angles = op.unpack(call.operands)
    if not op.rotary:
        return [[_write(keys, ks[0], slots), _write(values, v, slots)]]
    queries = call.results[2]
    if (keys.width, keys.type.bounds[2]) != (queries.width, values.type.bounds[2]):
        raise DeclinedError("its queries, keys and values must have matching heads")
    turn, positions = _angles(op.rotary, queries, *angles)
    prologues = (op.k_prologue, ks), (op.q_prologue, qs)
    formulas = (formula(each or operand(0), [access(x) for x in xs], axes=2) for each, xs in prologues)
    arguments = {
        "caches": (keys.address, values.address, slots.dense()),
        "v": v.heads(),
        "positions": positions,
        "heads": queries.type.bounds[1],
        "queries": queries.heads(),
        "operands": [source(x, broadcast_strides(x, 3)[:2]) for x in (*ks, *qs)],
    }
    kernel = kernels.rotate_and_write(shape=kernels.HeadsShape(turn, cache_shape(keys), cache_shape(values), *formulas))
    cost = 4 * queries.type.nbytes + _SCATTERED * v.type.nbytes
    return [[Task(kernel, arguments, [Count(v.type.shape[0], v.type.bounds[1])], cost)]]


def cache_shape(stored: Operand) -> CacheShape:
    if stored.type.dtype not in CACHE_TYPES:
        raise DeclinedError(f"it keeps no cache in {stored.type.dtype}")
    return CacheShape(stored.type.dtype, stored.type.bounds[2], stored.width)


def _write(stored: Operand, rows: Operand, slots: Operand) -> Task:
    kernel = cache.write_rows(shape=cache_shape(stored), transposed=stored.form == "keys")
    arguments = {"cache": stored.address, "rows": rows.heads(), "slots": slots.dense()}
    return Task(kernel, arguments, [Count(rows.type.shape[0])], 4 * rows.type.nbytes)


def _angles(rotary: Rotary, x: Operand, positions: Operand, *divisors: Operand) -> tuple[kernels.Turn, object]:
    given = positions.dense(), positions.width if rotary.axes else 1, divisors[0].dense() if divisors else 0
    return kernels.Turn(rotary, x.width, bool(divisors)), given
