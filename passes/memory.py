"""Gives every value an offset in its device's arena, by lifetime, at the symbols' upper bounds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..backends.interface import SMALL_INPUT, Backend, aligned
from ..graph.alias import Storage, own_results, storage_of, weight_of
from ..graph.dtypes import I32
from ..graph.node import Graph, Node
from ..graph.ops import Cache, Input, Weight
from ..graph.record import record
from ..graph.splits import needs_kernel

SCRATCH = -1
"""In place of a result's number: the node's scratch memory."""


@dataclass(slots=True, eq=False)
class Block:
    """It is live from the node at index `first` to the one at `last`, both included."""

    storage: Storage
    size: int
    first: int
    last: int
    offset: int = -1


@record
class Arena:
    size: int
    blocks: Sequence[Block]


def plan_memory(graph: Graph, devices: Mapping[str, Backend], repeatable: Sequence[Node] = ()) -> dict[str, Arena]:
    """`repeatable` nodes may run again after the step, so what they read from the others stays."""
    blocks: dict[Storage, Block] = {}
    for index, node in enumerate(graph.nodes):
        for operand in node.inputs:
            if block := blocks.get(storage_of(operand)):
                block.last = index
        if isinstance(node.op, (Weight, Cache)):
            continue
        for result, size in _sizes(node, devices[node.device]):
            storage = Storage(node, result)
            blocks[storage] = Block(storage, aligned(size), 0 if isinstance(node.op, Input) else index, index)
    repeated = set(repeatable)
    restart = min((index for index, node in enumerate(graph.nodes) if node in repeated), default=len(graph.nodes))
    kept = [x for node in repeatable for x in node.inputs if x not in repeated]
    for node in (*graph.outputs.values(), *kept):
        if block := blocks.get(storage_of(node)):
            block.last = len(graph.nodes)
            if block.storage.node not in repeated:
                block.first = min(block.first, restart)
    by_device = defaultdict(list)
    for block in blocks.values():
        by_device[block.storage.node.device].append(block)
    return {
        device: _pack(own, [] if devices[device].is_host else _small_inputs(own)) for device, own in by_device.items()
    }


def _sizes(node: Node, device: Backend) -> list[tuple[int, int]]:
    if weight := weight_of(node):
        return [(0, device.stored_size(weight))]
    sizes = [(result, node.types[result].nbytes) for result in own_results(node)]
    scratch = device.scratch_size(node) if needs_kernel(node) else 0
    return [*sizes, (SCRATCH, scratch)] if scratch else sizes


def _small_inputs(blocks: list[Block]) -> list[Block]:
    """Or of integers, as page tables are. Activations would fill a copy with the gap up to their bounds."""
    inputs = (block for block in blocks if isinstance(block.storage.node.op, Input))
    small = (block for block in inputs if block.size <= SMALL_INPUT or block.storage.node.type.dtype == I32)
    return sorted(small, key=lambda block: block.size)


def _pack(blocks: list[Block], side_by_side: list[Block]) -> Arena:
    """Largest first, each into the lowest gap among the blocks that it lives beside. Some go first, for one copy."""
    for block, end in zip(side_by_side, accumulate(block.size for block in side_by_side), strict=True):
        block.offset = end - block.size
    beside: dict[Block, list[Block]] = {}
    live: list[Block] = []
    for block in sorted(blocks, key=lambda block: block.first):
        live = [other for other in live if other.last >= block.first]
        beside[block] = live.copy()
        for other in live:
            beside[other].append(block)
        live.append(block)
    for block in sorted((block for block in blocks if block.offset < 0), key=lambda block: -block.size):
        offset = 0
        for start, size in sorted([(other.offset, other.size) for other in beside[block] if other.offset >= 0]):
            if offset + block.size <= start:
                break
            offset = max(offset, start + size)
        block.offset = offset
    return Arena(max(block.offset + block.size for block in blocks), blocks)
