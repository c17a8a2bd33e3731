"""The builder's bookkeeping: it adds, checks and names nodes, and knows the leaves."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from ...errors import GraphError
from .. import ops
from ..alias import storage_of
from ..dtypes import F32, DType
from ..indices import CheckIndices, index_limits, origin
from ..node import Graph, Node, Op, result_types
from ..state_ops import State
from ..types import Dim, TensorType
from ..verifier import verify

if TYPE_CHECKING:
    from .builder import Builder

_PACKAGE = Path(__file__).resolve().parents[2]
_NOT_AUTHORS = (_PACKAGE / "graph", _PACKAGE / "models" / "common")


class NodeList:
    def __init__(self) -> None:
        self.layer: int | None = None
        """The repeating layer that new nodes belong to."""
        self._nodes: list[Node] = []
        self._name_counts: dict[str, int] = {}
        self._leaves: dict[str | ops.Weight, Node] = {}
        self._latest_caches: dict[str, Node] = {}

    def apply(self, op: Op, *inputs: Node, name: str | None = None) -> Node:
        """Add any op that has one result."""
        (result,) = self.apply_all(op, *inputs, name=name)
        return result

    def apply_all(self, op: Op, *inputs: Node, name: str | None = None) -> tuple[Node, ...]:
        """Add any op, and return each of its results."""
        node = self._add(op, inputs, name or op.name)
        results = (node,) if len(node.types) == 1 else self._picks(node)
        for version in results[: op.caches_written]:
            self._latest_caches[storage_of(version).node.name] = version
        return results

    def finish(self, **outputs: Node) -> Graph:
        """The verified graph. The last version of each cache becomes an output too."""
        for name, node in outputs.items():
            if not isinstance(node, Node):
                raise GraphError(f"the output {name} must be a node, not {type(node).__name__}")
        graph = Graph.pruned(self._nodes, outputs | self._latest_caches)
        verify(graph)
        return graph

    def input(self, name: str, shape: Sequence[Dim], dtype: DType = F32) -> Node:
        return self._leaf(ops.Input(name, TensorType(dtype, tuple(shape))))

    def weight(self, name: str, shape: Sequence[Dim], dtype: DType = F32) -> Node:
        return self._leaf(ops.Weight(name, TensorType(dtype, tuple(shape))))

    def cache(self, name: str, holds: Literal["keys", "values"], shape: Sequence[int], dtype: DType) -> Node:
        return self._leaf(ops.Cache(name, TensorType(dtype, tuple(shape)), holds))

    def state(self, name: str, shape: Sequence[int]) -> Node:
        """f32[slots, …], for `convolve` or `recur`."""
        return self._leaf(State(name, TensorType(F32, tuple(shape))))

    def write_rows(self, cache: Node, rows: Node, slots: Node) -> Node:
        return self.apply(ops.WriteRows(), cache, rows, slots)

    def copy(self, x: Node) -> Node:
        return self.apply(ops.Copy(), x)

    def _picks(self, node: Node) -> tuple[Node, ...]:
        name = f"{node.op.name}_result"
        return tuple(self._add(ops.Pick(index, kind), (node,), name) for index, kind in enumerate(node.types))

    def _forget_caches(self) -> None:
        """Those that were written so far are no outputs."""
        self._latest_caches.clear()

    def _forget_nodes(self) -> None:
        """Nodes know their builder, so until this a graph is freed only by the cycle collector."""
        self._nodes, self._leaves, self._latest_caches = [], {}, {}

    def _reserve_names(self, graph: Graph) -> None:
        self._name_counts |= dict.fromkeys((node.name for node in graph.nodes), 0)

    def _adopt(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        """A node of another graph, on new operands. Those that are added next join its layer."""
        self.layer = node.layer
        if isinstance(node.op, ops.Leaf):
            return self._leaf(node.op)
        inputs = self._with_checked_indices(node.op, inputs)
        self._nodes.append(Node(node.op, inputs, node.types, node.name, node.layer, builder=cast("Builder", self)))
        return self._nodes[-1]

    def _leaf(self, op: ops.Leaf) -> Node:
        key = op if isinstance(op, ops.Weight) and op.file_type else op.key
        known = self._leaves.get(key)
        if known is None:
            known = self._leaves[key] = self._add(op, (), op.key)
        elif known.op != op:
            raise mistake(f"{op.key} is both {known.op.name} {known.type} and {op.name} {op.type}: rename one")
        return known

    def _as_values(self, x: Node) -> Node:
        """A weight that is read value by value lies in row-major order, in the shape that it is read in."""
        source = x
        while isinstance(source.op, (ops.Reshape, ops.Copy)) and not source.inputs[0].type.dtype.encoded:
            source = source.inputs[0]
        if not isinstance(source.op, ops.Weight) or source.type.dtype.encoded or (source is x and source.op.dense):
            return x
        stored = source.op.file_type or source.type
        return self._leaf(ops.Weight(source.op.key, TensorType(stored.dtype, x.shape), file_type=stored))

    def _add(self, op: Op, inputs: tuple[Node, ...], name: str, kind: type[Node] = Node) -> Node:
        require_nodes(op.name, *inputs)
        if op.reads_values:
            decoded = [self.copy(x) if x.type.dtype.encoded and not isinstance(op, ops.Copy) else x for x in inputs]
            inputs = tuple([self._as_values(x) for x in decoded])
        try:
            types = result_types(op, inputs)
        except GraphError as error:
            raise mistake(f"{op.name} of {', '.join(map(repr, inputs)) or name}: {error}") from None
        if not types or not all(isinstance(each, TensorType) for each in types):
            raise mistake(f"the type rule of {type(op).__name__} must give a TensorType for each result, not {types}")
        inputs = self._with_checked_indices(op, inputs)
        layer = None if isinstance(op, ops.Input) else self.layer
        if not isinstance(op, ops.Leaf):
            name = self._unused(name if layer is None or name.startswith("blk.") else f"blk.{layer}.{name}")
        self._name_counts.setdefault(name, 0)
        self._nodes.append(kind(op, inputs, types, name, layer, builder=cast("Builder", self)))
        return self._nodes[-1]

    def _with_checked_indices(self, op: Op, inputs: tuple[Node, ...]) -> tuple[Node, ...]:
        for position, limit in index_limits(op, inputs, {}).items():
            source = origin(inputs[position])
            if isinstance(source.op, ops.TopK) and (choices := source.inputs[0].type.bounds[-1]) > limit:
                raise mistake(f"{source.name} chooses among {choices}, but {op.name} has only {limit}")
            if not source.op.built_in and source.op != CheckIndices(limit):
                checked = self.apply(CheckIndices(limit), inputs[position])
                inputs = (*inputs[:position], checked, *inputs[position + 1 :])
        return inputs

    def _unused(self, stem: str) -> str:
        name = stem
        while name in self._name_counts:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        return name


def given(*nodes: Node | None) -> tuple[Node, ...]:
    return tuple(node for node in nodes if node is not None)


def named_after(weight: Node | None) -> str | None:
    if isinstance(weight, Node) and isinstance(weight.op, ops.Weight) and weight.name.endswith(".weight"):
        return weight.name.removesuffix(".weight")
    return None


def require_nodes(what: str, *operands: object) -> None:
    for operand in operands:
        if not isinstance(operand, Node):
            raise mistake(f"{what} takes nodes, and was given {operand!r}")


def mistake(message: str) -> GraphError:
    """An error that quotes the innermost line of the model's own definition."""
    for frame in reversed(traceback.extract_stack()):
        if not any(map(Path(frame.filename).resolve().is_relative_to, _NOT_AUTHORS)):
            return GraphError(f"{message}\n  at {frame.filename}:{frame.lineno}: {frame.line}")
    return GraphError(message)
