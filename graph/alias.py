"""Where each value lives. The verifier, the splitter and the memory planner all ask here."""

from dataclasses import replace
from typing import NamedTuple

from .node import Node
from .ops import Cache, Permute, Pick, Slice, Transfer, Weight
from .types import TensorType


class Storage(NamedTuple):
    """A block of memory: one result of a node that is neither a view nor a cache write."""

    node: Node
    result: int = 0

    @property
    def type(self) -> TensorType:
        return self.node.types[self.result]


class Alias(NamedTuple):
    """A value as a window on a storage. The offset and strides count values."""

    storage: Storage
    offset: int
    strides: tuple[int, ...]


def own_results(node: Node) -> range:
    """Those that need memory. The others live in an operand's storage."""
    return range(0) if node.op.is_view else range(node.op.caches_written, len(node.types))


def storage_of(node: Node) -> Storage:
    result = 0
    while node.op.is_view or result < node.op.caches_written:
        node, result = node.inputs[result], node.op.index if isinstance(node.op, Pick) else 0
    return Storage(node, result)


def is_cache(node: Node) -> bool:
    """Whether this is some version of a cache."""
    return isinstance(storage_of(node).node.op, Cache)


def weight_of(node: Node) -> Weight | None:
    """The weight that this node is, or brings over from another device."""
    if isinstance(node.op, Weight):
        return node.op
    if isinstance(node.op, Transfer) and isinstance(node.inputs[0].op, Weight):
        return replace(node.inputs[0].op, in_file=False)
    return None


def alias_of(node: Node) -> Alias | None:
    """None for a reshape that no strides can express."""
    views = []
    while node.op.is_view and not isinstance(node.op, Pick):
        views.append(node)
        node = node.inputs[0]
    offset, strides = 0, node.type.strides
    for view in reversed(views):
        match view.op:
            case Permute(axes):
                strides = tuple(strides[axis] for axis in axes)
            case Slice(axis, start):
                offset += start * strides[axis]
            case _:
                reshaped = _reshape_strides(view.inputs[0].type.bounds, strides, view.type.bounds)
                if reshaped is None:
                    return None
                strides = reshaped
    return Alias(storage_of(node), offset, strides)


def _reshape_strides(old: tuple[int, ...], strides: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...] | None:
    # Merge old axes into evenly spaced runs, innermost first. Each new axis must then divide the current run.
    runs: list[tuple[int, int]] = []
    for size, stride in zip(reversed(old), reversed(strides), strict=True):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size > 1:
            runs.append((size, stride))
    result = []
    left, stride = 1, 1
    for size in reversed(new):
        if left == 1 and size > 1:
            left, stride = runs.pop(0)
        if left % size:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(result))
