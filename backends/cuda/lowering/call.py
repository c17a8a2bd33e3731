"""What lowering is given, and what it makes. Nothing here needs a card, torch or Triton."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from ....graph.node import Op, Precision
from ....graph.types import Dim, Symbol, TensorType
from ...interface import aligned
from ..layout import layout_of
from .tuning import Question, Tuning, from_table

_ELEMENTS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "f8_e4m3": "int8", "i32": "int32"}
_ELEMENT_BYTES = {"float32": 4, "int32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}


class DeclinedError(Exception):
    """There is no kernel for this call. The message says why."""


class Pointer(NamedTuple):
    """All that a kernel may touch through one argument."""

    address: int
    nbytes: int
    element: str


class Count(NamedTuple):
    """A kernel is given the address of this size."""

    dim: Dim


class Table(NamedTuple):
    """A kernel is given the address of these f32 values."""

    content: bytes


class Counters(NamedTuple):
    """A kernel is given the address of so many zeros, and leaves them as zeros. Each length has its own."""

    length: int = 1024


class Generated(NamedTuple):
    """A kernel is given the functions that this source defines."""

    source: str


class Launch(NamedTuple):
    kernel: str
    """As module.function, within the kernels' package."""
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    registers: int = 0
    """The most that a thread may have, if not left to the assembler."""
    overlaps: bool = False
    """Whether it may start before the launch before it ends."""


class LibraryProduct(NamedTuple):
    """result = x · weightᵀ, by cuBLAS. All three are dense, and both operands are f16 and `depth` wide."""

    x: Pointer
    weight: Pointer
    result: Pointer
    depth: int


Work = Launch | LibraryProduct


class Operand(NamedTuple):
    type: TensorType
    strides: tuple[int, ...]
    is_weight: bool = False
    address: int = 0
    is_input: bool = False

    @property
    def pointer(self) -> Pointer:
        if self.type.dtype.quantized:
            return Pointer(self.address, layout_of(self.type).nbytes, "uint8")
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.type.bounds, self.strides, strict=True))
        return Pointer(self.address, self.type.dtype.nbytes(span), _ELEMENTS[self.type.dtype.name])

    @property
    def width(self) -> int:
        return self.type.bounds[-1]

    @property
    def dense(self) -> Pointer:
        if any(n > 1 and a != b for n, a, b in zip(self.type.bounds, self.strides, self.type.strides, strict=True)):
            raise DeclinedError(f"it needs {self.type} in row-major order")
        return self.pointer


class Call(NamedTuple):
    op: Op
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    precision: Precision


@dataclass
class Context:
    capability: int
    bucket: int
    """No first axis is longer than this in the steps that the launches serve."""
    tuning: Tuning = from_table
    plain: bool = False
    """No integer products, and no programs that share a sum: the card got the faster kernels wrong."""
    scratch_address: int = 0
    scratch_bytes: int = field(default=0, init=False)

    def most(self, dim: Dim) -> int:
        return min(dim.bound, self.bucket) if isinstance(dim, Symbol) else dim

    def scratch(self, count: int, element: str) -> Pointer:
        pointer = Pointer(self.scratch_address + self.scratch_bytes, count * _ELEMENT_BYTES[element], element)
        self.scratch_bytes += aligned(pointer.nbytes)
        return pointer

    def tuned(self, kind: str, shape: Mapping[str, Any], **usual: Any) -> tuple[Any, ...]:
        """The usual values in their order, or those that replace them."""
        return tuple((usual | dict(self.tuning(Question(self.capability, kind, shape, usual)))).values())

    def row_tile(self, width: int, widest: int = 2048) -> tuple[int, int]:
        """Rows and columns for a program that works row by row."""
        columns = min(power_of_two(width), widest)
        (rows,) = self.tuned("rows", {"columns": columns, "few": self.bucket <= 4}, rows=max(512 // columns, 1))
        return rows, columns


def power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def leading_symbols(call: Call) -> set[Symbol]:
    return {first for x in (*call.operands, *call.results) if isinstance(first := x.type.shape[0], Symbol)}


def buckets(call: Call) -> list[int]:
    """Those that lower differently."""
    longest = max((symbol.bound for symbol in leading_symbols(call)), default=1)
    return [1 << bits for bits in range(power_of_two(longest).bit_length())]


def row_count(x: Operand) -> dict[str, Any]:
    """Rows count through the first axis, and `inner` more within each step of that."""
    return {"count": Count(x.type.shape[0] if len(x.type.shape) > 1 else 1), "inner": prod(x.type.bounds[1:-1])}


def row_total(x: Operand, context: Context) -> int:
    return context.most(x.type.shape[0]) * prod(x.type.bounds[1:-1]) if len(x.type.shape) > 1 else 1


def fixed_width(x: Operand) -> int:
    if isinstance(x.type.shape[-1], Symbol):
        raise DeclinedError("it needs rows of a fixed length")
    return x.width


def optional(operand: Operand | None) -> Pointer | None:
    return operand.dense if operand else None


def are_settled(*operands: Operand | None) -> bool:
    """No launch writes them, so a kernel may read them while the launch before it still runs."""
    return all(x is None or x.is_weight or x.is_input for x in operands)
