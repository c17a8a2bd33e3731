"""Which operands are indices, and how large they may be. Native kernels trust them, so someone must check."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from ..errors import GraphError
from . import ops
from .matmuls import ExpertLinear
from .node import Graph, Node, Op
from .record import record
from .types import Sizes, Symbol, TensorType


def index_limits(op: Op, inputs: Sequence[Node], sizes: Sizes) -> dict[int, int]:
    """By operand. A symbol that `sizes` lacks counts as its bound."""

    def size(operand: int, axis: int) -> int:
        dim = inputs[operand].shape[axis]
        return sizes.get(dim.name, dim.bound) if isinstance(dim, Symbol) else dim

    match op:
        case ops.TakeRows():
            return {1: size(0, 0)}
        case ExpertLinear():
            return {len(inputs) - 1: op.weight_matrices(inputs)[0].type.bounds[0]}
        case ops.WriteRows():
            return {2: size(0, 0) * ops.PAGE_CELLS}
        case ops.CacheRead():
            positions = size(2, 1) * ops.PAGE_CELLS
            columns = op.columns.bound if isinstance(op, ops.Scores) else inputs[0].type.bounds[2]
            if op.window is None or columns < op.window:
                positions = min(positions, columns)
            return {2: size(1, 0), 3: size(2, 0), 4: positions}
    return {}


def origin(indices: Node) -> Node:
    """The node that makes these values. Views, copies and lookups only pass them on."""
    while isinstance(indices.op, ops.Rearrangement):
        indices = indices.inputs[0]
    return indices


def index_uses(graph: Graph) -> Iterator[tuple[Node, Node, int]]:
    """Each node that takes indices, with their origin and limit."""
    for node in graph.nodes:
        for operand, limit in index_limits(node.op, node.inputs, {}).items():
            yield node, origin(node.inputs[operand]), limit


@record
class CheckIndices(Op):
    """Stands between a plugin's op and a kernel. It runs where and as a plugin's op does."""

    limit: int

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any]:
        (indices,) = operands
        if not 0 <= indices.min() <= indices.max() < self.limit:
            raise GraphError(
                f"a plugin's op gave {indices.min()} to {indices.max()}, where 0 to {self.limit - 1} is allowed"
            )
        return indices


CheckIndices.built_in = False
