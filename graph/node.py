"""Ops, nodes and graphs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

from numpy.typing import NDArray

from ..errors import GraphError
from .lazy import lazy
from .ranges import UNBOUNDED, Range
from .record import record
from .types import Shape, TensorType

if TYPE_CHECKING:
    from .builder import Builder

T = TypeVar("T")


@dataclass(frozen=True)
class Op:
    """An operation's attributes, type rule and traits. Its name is its class's, in snake case.

    Passes ask for the traits. Each default is the answer that is always safe.
    """

    name: ClassVar[str]
    built_in: ClassVar[bool]
    is_view: ClassVar[bool] = False
    """It is another look at its operand's memory, and runs nothing."""
    row_by_row: ClassVar[bool] = False
    """Along a first axis that operands and results share, it treats each row alone."""
    reads_values: ClassVar[bool] = False
    """It reads a weight as it would a computed value, and not in a layout of the back end's own."""
    takes_narrow: ClassVar[bool] = False
    """Its operands may have the range of f16, whatever its result needs."""
    rounds_activations: ClassVar[bool] = False
    caches_written: ClassVar[int] = 0
    """This many of its first results are the next versions of as many first operands, in the same memory."""

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        cls.built_in = cls.__module__.startswith(f"{__package__}.")

    @property
    def cache_operands(self) -> tuple[tuple[int, str], ...]:
        """The position of each, and what it must hold: keys, values, the rows of either, or state."""
        return ()

    def refusable_as(self) -> tuple[str, ...]:
        """The names by which a device can be told to refuse it."""
        return (self.name,)

    def weight_matrices(self, operands: Sequence[T]) -> Sequence[T]:
        """The weights that it multiplies by."""
        return ()

    def result_range(self, *operands: Range) -> Range:
        return UNBOUNDED

    def passes_range_on(self) -> bool:
        """Whether its operands need no more range than its result does."""
        return False

    def infer(self, *operands: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The type of each result. Raises `GraphError` for operands that do not suit."""
        raise NotImplementedError(f"{type(self).__name__} has no type rule: define infer()")

    def evaluate(self, *operands: NDArray[Any]) -> NDArray[Any] | tuple[NDArray[Any], ...]:
        """The op in NumPy, from an array for each operand to one for each result."""
        raise NotImplementedError(f"{type(self).__name__} has no NumPy definition: define evaluate()")


def require(condition: object, rule: str) -> None:
    if not condition:
        raise GraphError(rule)


@record
class Precision:
    """What a back end must honour, or else decline the op."""

    wide: bool
    """The result, or a value inside a fused op, needs the range of f32. Otherwise f16 will do."""
    activation_bits: int = 8
    """The fewest bits that activations may be rounded to on their way into quantized weights."""
    rounds_weights: bool = False
    """Weights and activations may both be rounded to 16 bits, with a scale, whatever the weights' type."""


@record
class Placement:
    device: str
    reason: str
    fell_back: bool = False
    """Another device was meant to run it, and declined."""
    parts: int = 1
    """How many nodes were fused into it."""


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

    def __add__(self, other: Node | float) -> Node:
        return self._building().add(self, other)

    def __radd__(self, other: float) -> Node:
        return self._building().add(other, self)

    def __sub__(self, other: Node | float) -> Node:
        return self._building()._function("sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return self._building()._function("sub", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return self._building().mul(self, other) if isinstance(other, Node) else self._building().scale(self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Node | float) -> Node:
        return self._building()._function("div", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return self._building()._function("div", other, self)

    def __neg__(self) -> Node:
        return self._building()._function("neg", self)

    def __abs__(self) -> Node:
        return self._building().abs(self)

    def __pow__(self, exponent: float) -> Node:
        return self._building()._power(self, exponent)

    def __rpow__(self, base: float) -> Node:
        return self._building()._power(base, self)

    def __matmul__(self, other: Node) -> Node:
        return self._building().matmul(self, other)

    def __gt__(self, other: Node | float) -> Node:
        return self._building()._compare("greater", self, other)

    def __ge__(self, other: Node | float) -> Node:
        return self._building()._compare("greater_equal", self, other)

    def __lt__(self, other: Node | float) -> Node:
        return self._building()._compare("greater", other, self)

    def __le__(self, other: Node | float) -> Node:
        return self._building()._compare("greater_equal", other, self)

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to the node

    def _building(self) -> Builder:
        if self.builder is None:
            raise GraphError(f"{self.name} belongs to no builder: use operators only while building a graph")
        return self.builder

    def __repr__(self) -> str:
        return f"%{self.name}: {', '.join(map(repr, self.types))}"


class Condition(Node):
    """A comparison, as a builder gives it."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise GraphError(
            f"{self.name} has no truth value until the graph runs: in place of `if`, `and`, min() and max(), "
            "use g.where, a product of comparisons, g.minimum and g.maximum"
        )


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

    @lazy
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
