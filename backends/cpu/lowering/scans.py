"""Ops on a state."""

from typing import cast

from ....graph.expressions import operand
from ....graph.state_ops import Convolve, Recur
from ...axes import broadcast_strides
from ..kernels import scans
from ..kernels.scans import Tiling
from ..tasks import Count, Stage, Task
from .call import Call, Context, Operand
from .expressions import access, formula, source

_TILE_CHANNELS = 256
"""Of the convolution. Twice as many read faster, where every thread still gets two tiles."""
_TILE_VECTORS = 2
"""Of the recurrence. Its tile then stays in the first cache, and its sums in 16 registers."""


def convolve(call: Call, context: Context) -> list[Stage]:
    op, (state, loads, stores, x, weight, *others), out = cast(Convolve, call.op), call.operands, call.results[1]
    added = others.pop(0) if op.dynamic else None
    roomy = x.width >= 4 * _TILE_CHANNELS * context.threads
    tiling = Tiling(weight.width - 1, x.width, _TILE_CHANNELS * (2 if roomy else 1))
    epilogue = formula(op.epilogue or operand(0), [access(each) for each in others], axes=1, given=1)
    arguments = {
        "slots": _slots(state, loads, stores),
        "x": x.matrix(),
        "weight": weight.dense(),
        "dynamic": (added.address, *added.strides) if added else (0, 0, 0, 0),
        "out": out.matrix(),
        "others": [source(each, broadcast_strides(each, 2)[:1]) for each in others],
    }
    units, cost = [Count(tiling.tiles), Count(x.type.shape[0])], 4 * weight.width * x.type.nbytes
    kernel = scans.convolve(tiling=tiling, epilogue=epilogue, head_size=x.width // added.type.bounds[1] if added else 0)
    return [[Task(kernel, arguments, units, cost)]]


def recur(call: Call, context: Context) -> list[Stage]:
    op, (state, loads, stores, q, k, v, *gates), out = cast(Recur, call.op), call.operands, call.results[1]
    heads, key_heads = v.type.bounds[1], k.type.bounds[1]
    tiling = Tiling(k.width, v.width, _TILE_VECTORS * context.isa.lanes)
    kernel = scans.recur(
        tiling=tiling, delta=op.delta, key_heads=key_heads, group=1 if op.tiled else heads // key_heads
    )
    x = (q.heads(), k.heads(), v.heads(), *((gate.address, *gate.strides) for gate in gates), out.heads())
    units = [Count(heads * tiling.tiles), Count(v.type.shape[0])]
    return [[Task(kernel, {"slots": _slots(state, loads, stores), "x": x}, units, 2 * k.width * v.type.nbytes)]]


def _slots(state: Operand, loads: Operand, stores: Operand) -> tuple[object, ...]:
    return (state.address, state.strides[0]), state.type.bounds[0], loads.dense(), stores.dense(), loads.type.shape[0]
