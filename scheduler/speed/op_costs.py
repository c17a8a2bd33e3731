"""The work that a node has to do in one step, whatever its kernel makes of it."""

from collections.abc import Callable
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...backends.interface import Backend
from ...graph import ops
from ...graph.alias import is_cache, own_results, weight_of
from ...graph.dtypes import I32
from ...graph.fused_ops import Attention
from ...graph.matmuls import ExpertLinear, Matmul
from ...graph.node import Node
from ...graph.record import record
from ...graph.state_ops import Convolve, Recur, Scan
from ...graph.types import Sizes, TensorType
from ...graph.within_ops import AttentionWithin, MaskWithin, Within

Read = Callable[[Node], NDArray[Any]]


@record
class Cost:
    bytes: float = 0
    """Each operand read once and each result written once: of a table only the rows taken, of experts only those
    chosen, of a cache only the cells seen, and of a state only the slots loaded and stored."""
    int8_macs: float = 0
    """Multiply-adds with quantized weights."""
    f32_macs: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.int8_macs + other.int8_macs, self.f32_macs + other.f32_macs)

    def __truediv__(self, count: int) -> "Cost":
        return Cost(self.bytes / count, self.int8_macs / count, self.f32_macs / count)

    @property
    def macs(self) -> float:
        return self.int8_macs + self.f32_macs


def cost_of(node: Node, sizes: Sizes, device: Backend, read: Read) -> Cost:
    """Ask just before the node runs: `read` gives the operands that say which experts and cells it uses."""
    results = [node.types[index] for index in own_results(node)]
    if any(0 in kind.resolve(sizes) for kind in results):
        return Cost()

    def size_of(operand: Node) -> int:
        weight = weight_of(operand)
        return device.stored_size(weight) if weight else _nbytes(operand.type, sizes)

    if isinstance(node.op, ops.Transfer):
        return Cost(size_of(node.inputs[0]) * share_read(node, node.inputs[0], read))
    cost, matrices = Cost(sum(_nbytes(kind, sizes) for kind in results)), node.op.weight_matrices(node.inputs)
    for index, operand in enumerate(node.inputs):
        if index == 0 and isinstance(node.op, Scan):
            cost += _scan(node, sizes, read)
        elif index < node.op.caches_written:
            (tokens,) = _slots(node).type.resolve(sizes)
            cost += Cost(tokens * _cell_bytes(operand))
        elif isinstance(node.op, ops.CacheRead) and is_cache(operand):
            cost += _cache_read(node, node.op, operand, read)
        elif isinstance(node.op, ops.TakeRows) and index == 0:
            cost += Cost(size_of(operand) / operand.type.resolve(sizes)[0] * node.type.resolve(sizes)[0])
        elif operand in matrices:
            share = share_read(node, operand, read)
            cost += Cost(size_of(operand) * share) + _products(operand, prod(node.type.resolve(sizes)[:-1]), sizes)
        else:
            cost += Cost(size_of(operand))
    if isinstance(node.op, Matmul):
        cost += Cost(f32_macs=prod(node.type.resolve(sizes)) * node.inputs[0].type.resolve(sizes)[-1])
    if isinstance(node.op, Within):
        cost += _within(node, read)
    return cost


def share_read(node: Node, weight: Node, read: Read) -> float:
    """Of a stack of experts, a product or a transfer reads only those that were chosen."""
    chooses = isinstance(node.op, ExpertLinear) or (isinstance(node.op, ops.Transfer) and len(node.inputs) > 1)
    return len(np.unique(read(node.inputs[-1]))) / weight.type.bounds[0] if chooses else 1


def _nbytes(kind: TensorType, sizes: Sizes) -> int:
    return kind.dtype.nbytes(prod(kind.resolve(sizes)))


def _cell_bytes(cache: Node) -> int:
    return cache.type.dtype.nbytes(prod(cache.type.bounds[2:]))


def _slots(node: Node) -> Node:
    return next(operand for operand in node.inputs if operand.type.dtype == I32)


def _products(matrix: Node, rows: int, sizes: Sizes) -> Cost:
    macs = rows * prod(matrix.type.resolve(sizes)[-2:])
    return Cost(int8_macs=macs) if matrix.type.dtype.quantized else Cost(f32_macs=macs)


def _scan(node: Node, sizes: Sizes, read: Read) -> Cost:
    state, loads, stores = node.inputs[:3]
    slots, *slot_shape = state.type.bounds
    moved = sum(int(np.isin(read(each), np.arange(slots)).sum()) for each in (loads, stores))
    if isinstance(node.op, Convolve):
        macs = (slot_shape[0] + 1) * slot_shape[1]
    else:  # each value is decayed, added to and read, and for the delta rule read again
        macs = (3 + cast(Recur, node.op).delta) * prod(slot_shape)
    return Cost(moved * state.type.nbytes / slots, f32_macs=macs * loads.type.resolve(sizes)[0])


def _within(node: Node, read: Read) -> Cost:
    (x, *held, positions, lengths), op = node.inputs, node.op
    seen = read(lengths).copy()
    if isinstance(op, AttentionWithin):
        start, stop = MaskWithin(op.window, op.causal).span(read(positions), seen)
        seen = stop - start
    return Cost(f32_macs=int(seen.sum()) * x.type.bounds[1] * sum(each.type.bounds[2] for each in held))


def _cache_read(node: Node, op: ops.CacheRead, cache: Node, read: Read) -> Cost:
    sequences, positions = (read(operand).copy() for operand in node.inputs[3:5])
    seen = np.minimum(positions + 1, op.window) if op.window else positions + 1
    if op.ahead:
        ahead = read(node.inputs[6 if isinstance(op, Attention) else 5])
        positions, seen = positions + ahead, seen + ahead
    cells = 0
    for sequence in np.unique(sequences):
        own = sequences == sequence
        cells += int(positions[own].max() - (positions - seen)[own].min())
    heads, head_size = node.inputs[0].type.bounds[1], cache.type.bounds[3]
    return Cost(cells * _cell_bytes(cache), f32_macs=int(seen.sum()) * heads * head_size)
