"""The convolution and the recurrence, which update a state in place."""

from dataclasses import replace
from math import prod
from typing import Any, cast

from ....graph.expressions import operand
from ....graph.record import record
from ....graph.state_ops import Convolve, Recur
from .call import Call, Context, Count, DeclinedError, Launch, Work, fixed_width, power_of_two, tiles
from .expressions import Formula
from .followers import NO_FOLLOWERS
from .tiles import ENOUGH_PROGRAMS, TENSOR_CORES

_MOST_TAPS = 32
_LARGEST_KEY = 512
_LARGEST_CHUNKED_KEY = 128
_CHUNK = 32
_SHORT_STEP = 16
"""Up to here a step is likely to be drafts or several sequences, whose runs are short and want a program each."""
_SHARES = 7
"""Programs that take a step's runs, by the remainder of their start. A prime spreads runs of one length."""


@record
class Convolution:
    slots: int
    channels: int
    taps: int
    padded_taps: int
    length: int
    """The longest run, or `taps` if that is less."""
    rows: int
    columns: int
    x_row: int
    x_column: int
    weight_row: int
    weight_column: int
    head_size: int = 0
    """How many channels share dynamic taps."""
    token_stride: int = 0
    head_stride: int = 0
    tap_stride: int = 0


@record
class Recurrence:
    delta: bool
    slots: int
    heads: int
    key_heads: int
    group: int
    """Neighbouring heads that share a key head."""
    key_size: int
    value_size: int
    strides: tuple[tuple[int, ...], ...]
    shares: int
    rows: int
    columns: int
    chunk: int = 1
    doublings: int = 0
    """From one token to a chunk."""
    depth: int = 0
    """How much of a key `prepare_chunks` takes at a time."""


def _addressing(call: Call) -> dict[str, Any]:
    _, loads, stores, *_ = call.operands
    return {"loads": loads.dense, "stores": stores.dense, "count": Count(loads.type.shape[0])}


def convolve(call: Call, context: Context) -> list[Work]:
    op, (state, _, _, x, weight, *others), (_, y) = cast(Convolve, call.op), call.operands, call.results
    tokens, channels, taps = context.most(x.type.shape[0]), fixed_width(x), weight.width
    if taps > _MOST_TAPS:
        raise DeclinedError(f"it takes at most {_MOST_TAPS} taps, and these are {taps}")
    usual = {"rows": 1 if tokens <= _SHORT_STEP else 8, "columns": 256 if taps <= 8 else 128}
    rows, columns = context.tuned("convolution", {"tokens": tokens, "channels": channels, "taps": taps}, **usual)
    sizes = state.type.bounds[0], channels, taps, power_of_two(taps), min(tokens, taps), rows, columns
    layout, weights = (*x.strides, *weight.strides), [weight.pointer]
    if op.dynamic:
        weights.append((added := others.pop(0)).pointer)
        layout += (channels // added.type.bounds[1], *added.strides)
    shape = Convolution(*sizes, *layout)
    arguments = _addressing(call) | {"state": state.dense, "x": x.pointer, "weights": tuple(weights), "y": y.dense}
    epilogue = Formula(op.epilogue or operand(0), tuple(others), y.type.shape, given=1).slot
    arguments |= {"others": epilogue.operands, "C": shape, "E": epilogue.code, **NO_FOLLOWERS}
    return [Launch("convolution.convolve", (tiles(tokens, rows), tiles(channels, columns)), arguments, 2)]


def recur(call: Call, context: Context) -> list[Work]:
    (state, _, _, *operands), (_, y) = call.operands, call.results
    tokens, shape = context.most(y.type.shape[0]), _token_by_token(call, context)
    arguments = _addressing(call) | {"operands": tuple(x.pointer for x in operands), "prepared": None}
    launches: list[Work] = []
    warps, stages = 1, 1  # within one warp, a token's sums need no shared memory
    may_round = call.precision.activation_bits <= 8 and context.capability >= TENSOR_CORES
    if may_round and tokens > _SHORT_STEP and shape.key_size <= _LARGEST_CHUNKED_KEY:
        shape, warps, stages = _in_chunks(shape), 4, 2
        grid = (tiles(tokens, _CHUNK), shape.heads)
        vectors = [context.scratch(prod(grid) * _CHUNK, "float32") for _ in range(2)]
        matrices = [context.scratch(prod(grid) * _CHUNK**2, "float32") for _ in range(1 + shape.delta)]
        arguments["prepared"] = (*vectors, matrices[0], matrices[-1])
        launches.append(Launch("recurrence.prepare_chunks", grid, arguments | {"R": shape}, 2))
    arguments |= {"state": state.dense, "y": y.dense, "R": shape}
    programs = (tiles(shape.value_size, shape.columns), shape.heads, shape.shares)
    return [*launches, Launch("recurrence.recur", programs, arguments, warps, stages)]


def _token_by_token(call: Call, context: Context) -> Recurrence:
    op, (state, loads, _, *operands) = cast(Recur, call.op), call.operands
    (slots, heads, key_size, value_size), key_heads = state.type.bounds, operands[0].type.bounds[1]
    if key_size > _LARGEST_KEY:
        raise DeclinedError(f"it takes keys of at most {_LARGEST_KEY} values, and these have {key_size}")
    rows = power_of_two(key_size)
    shares, columns = context.tuned("recurrence", {"keys": key_size}, shares=_SHARES, columns=min(1024 // rows, 32))
    return Recurrence(
        op.delta,
        slots,
        heads,
        key_heads,
        1 if op.tiled else heads // key_heads,
        key_size,
        value_size,
        tuple((*x.strides, 0)[:3] for x in operands),
        1 if context.most(loads.type.shape[0]) == 1 else shares,
        rows,
        min(power_of_two(value_size), columns),
    )


def _in_chunks(shape: Recurrence) -> Recurrence:
    """A multiprocessor holds only one or two of these programs, so idle ones would wait in line."""
    rows, columns = max(shape.rows, 16), max(shape.columns, 32)
    shares = min(tiles(ENOUGH_PROGRAMS, shape.heads * tiles(shape.value_size, columns)), shape.shares)
    doublings, depth = _CHUNK.bit_length() - 1, min(rows, 32)
    return replace(shape, shares=shares, rows=rows, columns=columns, chunk=_CHUNK, doublings=doublings, depth=depth)
