"""Ops, nodes and graphs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from ..errors import GraphError
from .types import Shape, TensorType

if TYPE_CHECKING:
    from .builder import Builder


@dataclass(frozen=True)
class Op:
    """An operation's attributes and type rule. Its name is its class's, in snake case."""

    name: ClassVar[str]
    built_in: ClassVar[bool]
    caches_written: ClassVar[int] = 0
    """This many of its first results are the next versions of as many first operands, in the same memory."""

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        cls.built_in = cls.__module__.startswith(f"{__package__}.")

    def infer(self, *operands: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The type of each result. Raises `GraphError` for operands that do not suit."""
        raise NotImplementedError(f"{type(self).__name__} has no type rule: define infer()")

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any] | tuple[NDArray[Any], ...]:
        """A plugin's op in NumPy, from an array for each operand to one for each result."""
        raise NotImplementedError(f"{type(self).__name__} has no NumPy definition: define evaluate()")


def require(condition: object, rule: str) -> None:
    if not condition:
        raise GraphError(rule)


@dataclass(frozen=True)
class Precision:
    """What a back end must honour, or else decline the op."""

    wide: bool
    """The result, or a value inside a fused op, needs the range of f32. Otherwise f16 will do."""
    activation_bits: int = 8
    """The fewest bits that activations may be rounded to on their way into quantized weights."""


@dataclass(frozen=True)
class Placement:
    device: str
    reason: str
    fell_back: bool = False
    """Another device was meant to run it, and declined."""


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One application of an op. Nodes compare by identity."""

    op: Op
    inputs: tuple[Node, ...]
    types: tuple[TensorType, ...]
    name: str
    layer: int | None = None
    precision: Precision | None = None
    placement: Placement | None = None
    builder: Builder | None = field(default=None, kw_only=True)

    @property
    def type(self) -> TensorType:
        return self.types[0]

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    @property
    def device(self) -> str:
        if self.placement is None:
            raise GraphError(f"{self.name} has no device yet: run the place pass first")
        return self.placement.device

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        return Node(self.op, inputs, self.types, self.name, self.layer, self.precision, self.placement)

    def placed(self, placement: Placement, inputs: tuple[Node, ...] | None = None) -> Node:
        return Node(self.op, inputs or self.inputs, self.types, self.name, self.layer, self.precision, placement)

    def __add__(self, other: Node) -> Node:
        return self._building().add(self, other)

    def __mul__(self, other: Node | float) -> Node:
        return self._building().mul(self, other) if isinstance(other, Node) else self._building().scale(self, other)

    __rmul__ = __mul__

    def _building(self) -> Builder:
        if self.builder is None:
            raise GraphError(f"{self.name} belongs to no builder: use + and * only while building a graph")
        return self.builder

    def __repr__(self) -> str:
        return f"%{self.name}: {', '.join(map(repr, self.types))}"


def result_types(op: Op, inputs: Iterable[Node]) -> tuple[TensorType, ...]:
    operands = [node.types[0] for node in inputs]
    # Layers repeat, so most questions have been asked before. A plugin's op need not be hashable.
    return _remembered_types(op, *operands) if operands and op.built_in else _infer(op, *operands)


def _infer(op: Op, *operands: TensorType) -> tuple[TensorType, ...]:
    types = op.infer(*operands)
    return types if isinstance(types, tuple) else (types,)


_remembered_types = lru_cache(maxsize=1024)(_infer)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    """In the order that they run."""
    outputs: Mapping[str, Node]

    @classmethod
    def pruned(cls, nodes: Iterable[Node], outputs: Mapping[str, Node]) -> Graph:
        """The graph of those `nodes` that an output depends on."""
        live = set(outputs.values())
        kept = []
        for node in reversed(list(nodes)):
            if node in live:
                live.update(node.inputs)
                kept.append(node)
        return cls(tuple(reversed(kept)), dict(outputs))

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        """The nodes that read each node, once per operand."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        return users

    def __str__(self) -> str:
        from .printer import format_graph

        return format_graph(self)
