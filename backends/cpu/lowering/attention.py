"""Attention."""

from dataclasses import replace
from typing import cast

from ....graph import fused_ops, ops, within_ops
from ...axes import broadcast_strides
from ..dsl.memory import MOST_STACK_BYTES
from ..kernels import attention, unfused_attention, within
from ..kernels.cache_products import Reach
from ..kernels.segments import SEGMENT, TILE_ROWS, AttentionShape
from ..tasks import Count, Stage, Task
from .call import Call, Context, DeclinedError, Operand
from .expressions import access, formula, source
from .heads import cache_shape

_FEW_TOKENS = 8
"""Up to here, threads share each token's positions, as the tokens alone would not keep them busy."""


def unfused(call: Call, context: Context) -> list[Stage]:
    op, (out,), (x, stored, *addressing) = cast(ops.Scores | ops.Values, call.op), call.results, call.operands
    arguments = {
        "x": x.heads(),
        "heads": x.type.bounds[1],
        "cache": stored.address,
        "addressing": _addressing(*addressing),
        "out": out.heads(),
    }
    if isinstance(op, ops.Scores):
        kernel, arguments["columns"] = unfused_attention.scores(shape=cache_shape(stored), reach=_reach(op)), op.columns
    else:
        kernel = unfused_attention.values(shape=cache_shape(stored), reach=_reach(op), latent=op.latent)
    return [[Task(kernel, arguments, out.row_units(), stored.type.nbytes)]]


def fused(call: Call, context: Context) -> list[Stage]:
    op, (out,) = cast(fused_ops.Attention, call.op), call.results
    queries, keys, table, sequences, positions, values, *others = call.operands
    addressing = _addressing(table, sequences, positions, others.pop(0) if op.ahead else None)
    sinks = (others[0].address, *broadcast_strides(others.pop(0), 3)[:2]) if op.sinks else (0, 0, 0)
    modifier = formula(op.modifier, [access(x) for x in others], axes=2, given=1) if op.modifier else None
    tokens, heads, cache_heads = queries.type.shape[0], queries.type.bounds[1], keys.type.bounds[2]
    few = queries.type.bounds[0] <= _FEW_TOKENS
    # Where threads would stand idle, or a tile would overflow, the heads that share a cache head are worked on apart.
    wanted = max(min(context.threads // 2, heads) if few else 0, heads / TILE_ROWS)
    groups = next(n for n in range(cache_heads, heads + 1, cache_heads) if heads % n == 0 and n >= wanted)
    caches = cache_shape(keys), replace(cache_shape(values), head_size=out.width)
    shape = AttentionShape(*caches, heads // groups, groups, _reach(op), modifier, op.sinks, bool(op.latent))
    if shape.most_stack_bytes > MOST_STACK_BYTES:
        raise DeclinedError("its heads are too large for a tile")
    sources = [source(x, broadcast_strides(x, 3)[:2]) for x in others]
    common = {
        "x": (queries.heads(), op.scale, keys.address, values.address, addressing, sinks),
        "tokens": tokens,
        "others": sources,
    }
    cost = queries.type.nbytes * op.columns.bound
    if not few:
        units = [Count(tokens, per=shape.tile_tokens), Count(groups * shape.tile_tokens)]
        return [[Task(attention.attend_tiles(shape=shape), common | {"out": out.heads()}, units, cost)]]
    segments = Count(op.columns, per=SEGMENT, plus=op.window is not None)  # a window starts in mid-segment
    partial_bytes = 4 * queries.type.bounds[0] * segments.bound * heads * shape.partial_size
    partials = {"partials": (context.scratch(partial_bytes), segments.bound)}
    sharing = common | partials | {"columns": op.columns}
    share = Task(attention.attend_segments(shape=shape), sharing, [Count(tokens, groups), segments], cost)
    merging = partials | {"addressing": addressing, "sinks": sinks, "out": out.heads()}
    return [[share], [Task(attention.merge_segments(shape=shape), merging, out.row_units(), partial_bytes // 4)]]


def unfused_within(call: Call, context: Context) -> list[Stage]:
    (out,), (x, held, *places), scoring = call.results, call.operands, isinstance(call.op, within_ops.ScoresWithin)
    arguments = {
        "x": x.heads(),
        "heads": x.type.bounds[1],
        "held": held.heads(),
        "group": x.type.bounds[1] // held.type.bounds[1],
        "size": held.width,
        "places": _places(*places),
        "columns": (out if scoring else x).type.shape[2],
        "out": out.heads(),
    }
    kernel = unfused_attention.scores_within if scoring else unfused_attention.values_within
    return [[Task(kernel(), arguments, out.row_units(), (out if scoring else x).type.nbytes * held.width)]]


def fused_within(call: Call, context: Context) -> list[Stage]:
    op, (out,), (q, k, v, *places) = cast(within_ops.AttentionWithin, call.op), call.results, call.operands
    if max(k.width, v.width) > within.WIDEST_HEAD:
        raise DeclinedError("its heads are too large for a tile")
    heads, modifier = q.type.bounds[1], formula(op.modifier, [], axes=2, given=1) if op.modifier else None
    shape = within.WithinShape(heads, heads // k.type.bounds[1], k.width, v.width, op.window, op.causal, modifier)
    arguments: dict[str, object] = {"q": q.heads(), "k": k.heads(), "v": v.heads(), "out": out.heads()}
    arguments |= {"scale": op.scale, "places": _places(*places)}
    units = [Count(q.type.shape[0], per=shape.tile), Count(heads)]
    return [[Task(within.attend_within(shape=shape), arguments, units, q.type.nbytes * op.columns.bound)]]


def _places(positions: Operand, lengths: Operand) -> tuple[object, ...]:
    return positions.dense(), lengths.dense(), positions.type.shape[0]


def _reach(op: ops.CacheRead) -> Reach:
    return Reach(op.window, op.ahead)


def _addressing(
    table: Operand, sequences: Operand, positions: Operand, ahead: Operand | None = None
) -> tuple[int, ...]:
    return *table.matrix(), sequences.dense(), positions.dense(), ahead.dense() if ahead else 0
