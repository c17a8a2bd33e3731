"""Builds a graph, checking each node's types as it is added."""

import traceback
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Literal, get_args

from ..errors import GraphError
from . import ops
from .alias import alias_of
from .dtypes import F32, DType
from .indices import CheckIndices, index_limits, origin
from .node import Graph, Node, Op, result_types
from .rotary import Rotary
from .types import Dim, Symbol, TensorType
from .verifier import verify

_PACKAGE = Path(__file__).resolve().parent.parent


class Builder:
    """Nodes run in the order that they are added. `x + y`, `x * y` and `x * 0.5` add nodes too."""

    def __init__(self) -> None:
        self.layer: int | None = None
        """The repeating layer that new nodes belong to."""
        self._nodes: list[Node] = []
        self._name_counts: dict[str, int] = {}
        self._leaves: dict[str, Node] = {}
        self._latest_caches: dict[str, Node] = {}

    def apply(self, op: Op, *inputs: Node, name: str | None = None) -> Node:
        """Add any op that has one result."""
        (result,) = self.apply_all(op, *inputs, name=name)
        return result

    def apply_all(self, op: Op, *inputs: Node, name: str | None = None) -> tuple[Node, ...]:
        """Add any op, and return each of its results."""
        node = self._add(op, inputs, name or op.name)
        if len(node.types) == 1:
            return (node,)
        return tuple(self._add(ops.Pick(i, kind), (node,), f"{op.name}_result") for i, kind in enumerate(node.types))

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

    def write_rows(self, cache: Node, rows: Node, slots: Node) -> Node:
        written = first = self.apply(ops.WriteRows(), cache, rows, slots)
        while first.inputs:
            first = first.inputs[0]
        self._latest_caches[first.name] = written
        return written

    def reshape(self, x: Node, *shape: Dim) -> Node:
        """A view where strides allow one, else a view of a copy."""
        view = self._view(ops.Reshape(shape), x)
        return view if alias_of(view) else self._view(ops.Reshape(shape), self.copy(x))

    def permute(self, x: Node, *axes: int) -> Node:
        return self._view(ops.Permute(axes), x)

    def slice(self, x: Node, start: int, stop: int, axis: int = -1) -> Node:
        return self._view(ops.Slice(axis + len(x.shape) if axis < 0 else axis, start, stop), x)

    def split(self, x: Node, *sizes: int) -> tuple[Node, ...]:
        """Consecutive slices that make up the last axis."""
        if x.shape[-1] != sum(sizes):
            raise _mistake(f"split of {x!r}: the last axis must be {sum(sizes)} long, to give parts of {sizes}")
        return tuple(self.slice(x, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes)))

    def split_heads(self, x: Node, head_size: int) -> Node:
        return self.reshape(x, *x.shape[:-1], x.type.bounds[-1] // head_size, head_size)

    def merge_heads(self, x: Node) -> Node:
        return self.reshape(x, *x.shape[:-2], x.type.bounds[-2] * x.type.bounds[-1])

    def copy(self, x: Node) -> Node:
        return self.apply(ops.Copy(), x)

    def take_rows(self, table: Node, rows: Node) -> Node:
        return self.apply(ops.TakeRows(), table, rows)

    def linear(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        return self.apply(ops.Linear(), x, weight, *_given(bias), name=_named_after(weight))

    def add(self, a: Node, b: Node) -> Node:
        return self.apply(ops.Add(), *_longer_first(a, b))

    def mul(self, a: Node, b: Node) -> Node:
        return self.apply(ops.Mul(), *_longer_first(a, b))

    def scale(self, x: Node, factor: float) -> Node:
        if not isinstance(factor, Real):
            raise _mistake(f"a node is multiplied by a node or a number, not by {type(factor).__name__}")
        return x if factor == 1 else self.apply(ops.Scale(float(factor)), x)

    def activation(self, x: Node, kind: ops.ActivationKind) -> Node:
        if kind not in get_args(ops.ActivationKind):
            raise _mistake(f"there is no activation {kind!r}: use one of {', '.join(get_args(ops.ActivationKind))}")
        return self.apply(ops.Activation(kind), x, name=kind)

    def soft_cap(self, x: Node, cap: float | None) -> Node:
        return self.apply(ops.SoftCap(float(cap)), x) if cap else x

    def softmax(self, x: Node) -> Node:
        return self.apply(ops.Softmax(), x)

    def rms_norm(self, x: Node, weight: Node, eps: float) -> Node:
        return self.apply(ops.RmsNorm(float(eps)), x, weight, name=_named_after(weight))

    def layer_norm(self, x: Node, weight: Node, bias: Node | None, eps: float) -> Node:
        return self.apply(ops.LayerNorm(float(eps)), x, weight, *_given(bias), name=_named_after(weight))

    def rope(self, x: Node, positions: Node, rotary: Rotary, divisors: Node | None = None) -> Node:
        return self.apply(ops.Rope(rotary), x, positions, *_given(divisors))

    def attend(
        self,
        queries: Node,
        keys: Node,
        values: Node,
        addressing: tuple[Node, Node, Node],
        columns: Symbol,
        *,
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Node:
        """Causal attention over two caches, unfused. `addressing` is the page table, sequences and positions."""
        if not isinstance(columns, Symbol) or (window is not None and window < 1):
            raise _mistake(f"attend needs a Symbol for its columns and a positive window, not {columns} and {window}")
        scores = self.apply(ops.Scores(window, columns), queries, keys, *addressing)
        scores = self.soft_cap(self.scale(scores, scale), soft_cap)
        weights = self.softmax(self.apply(ops.Mask(window), scores, addressing[2]))
        return self.apply(ops.Values(window), weights, values, *addressing)

    def route(self, logits: Node, used: int, *, renormalise: bool = True) -> tuple[Node, Node]:
        """The chosen experts, and their weights."""
        chosen, weights = self.apply_all(ops.Route(used, renormalise), logits)
        return chosen, weights

    def expert_linear(self, x: Node, experts: Node, chosen: Node) -> Node:
        return self.apply(ops.ExpertLinear(), x, experts, chosen, name=_named_after(experts))

    def combine_experts(self, x: Node, weights: Node) -> Node:
        return self.apply(ops.CombineExperts(), x, weights)

    def _view(self, op: ops.View, x: Node) -> Node:
        # Back ends store weights in layouts of their own, which strides cannot describe.
        return self.apply(op, self.copy(x) if isinstance(x.op, ops.Weight) else x)

    def _leaf(self, op: ops.Leaf) -> Node:
        known = self._leaves.get(op.key)
        if known is None:
            known = self._leaves[op.key] = self._add(op, (), op.key)
        elif known.op != op:
            raise _mistake(f"{op.key} is both {known.op.name} {known.type} and {op.name} {op.type}: rename one")
        return known

    def _add(self, op: Op, inputs: tuple[Node, ...], name: str) -> Node:
        for operand in inputs:
            if not isinstance(operand, Node):
                raise _mistake(f"{op.name} takes nodes, and was given {operand!r}")
        try:
            types = result_types(op, inputs)
        except GraphError as error:
            raise _mistake(f"{op.name} of {', '.join(map(repr, inputs)) or name}: {error}") from None
        if not types or not all(isinstance(kind, TensorType) for kind in types):
            raise _mistake(f"the type rule of {type(op).__name__} must give a TensorType for each result, not {types}")
        for position, limit in index_limits(op, inputs, {}).items():
            source = origin(inputs[position])
            if isinstance(source.op, ops.Route) and (choices := source.inputs[0].type.bounds[1]) > limit:
                raise _mistake(f"{source.name} chooses among {choices}, but {op.name} has only {limit}")
            if not source.op.built_in:
                checked = self.apply(CheckIndices(limit), inputs[position])
                inputs = (*inputs[:position], checked, *inputs[position + 1 :])
        layer = None if isinstance(op, ops.Input) else self.layer
        if not isinstance(op, ops.Leaf):
            name = self._unused(name if layer is None or name.startswith("blk.") else f"blk.{layer}.{name}")
        self._name_counts.setdefault(name, 0)
        self._nodes.append(Node(op, inputs, types, name, layer, builder=self))
        return self._nodes[-1]

    def _unused(self, stem: str) -> str:
        name = stem
        while name in self._name_counts:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        return name


def _given(node: Node | None) -> tuple[Node, ...]:
    return () if node is None else (node,)


def _longer_first(a: Node, b: Node) -> tuple[Node, Node]:
    return (b, a) if isinstance(a, Node) and isinstance(b, Node) and len(a.shape) < len(b.shape) else (a, b)


def _named_after(weight: Node) -> str | None:
    is_weight = isinstance(weight, Node) and isinstance(weight.op, ops.Weight) and weight.name.endswith(".weight")
    return weight.name.removesuffix(".weight") if is_weight else None


def _mistake(message: str) -> GraphError:
    """An error that quotes the innermost line of the model's own definition."""
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename).resolve()
        if path.parent != _PACKAGE / "graph" and path != _PACKAGE / "models" / "common" / "layers.py":
            return GraphError(f"{message}\n  at {frame.filename}:{frame.lineno}: {frame.line}")
    return GraphError(message)
