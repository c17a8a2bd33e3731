"""What lowering knows of one node, and the shapes of argument that kernels take."""

from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Literal, NamedTuple

from ....graph.node import Op, Precision
from ....graph.types import Symbol, TensorType
from ...interface import aligned
from ..isa import Isa
from ..tasks import Count


class DeclinedError(Exception):
    """No kernel takes this op with these operands. The message is the reason."""


class Operand(NamedTuple):
    type: TensorType
    strides: tuple[int, ...]
    form: Literal["value", "bands", "file", "keys", "values", "state"] = "value"
    """`bands` is a repacked matrix, and `file` one in GGUF's layout. The last three are caches."""
    address: int = 0
    file_steps: tuple[int, int] = (0, 0)
    """In the form `file`, the bytes from one matrix to the next, and from one row to the next."""

    @property
    def width(self) -> int:
        size = self.type.shape[-1]
        if isinstance(size, Symbol):
            raise DeclinedError(f"the last axis of {self.type} must have a fixed size")
        return size

    def contiguous_rows(self) -> "Operand":
        if self.form != "value":
            raise DeclinedError("a matrix of weights can only be multiplied by, or have rows taken from it")
        if self.strides[-1] != 1 and self.type.bounds[-1] != 1:
            raise DeclinedError("an operand's last axis has a stride: copy it first")
        return self

    def dense(self) -> int:
        """The address of an operand that must have no gaps."""
        self.contiguous_rows()
        axes = zip(self.type.bounds, self.strides, self.type.strides, strict=True)
        if (
            any(size > 1 and stride != plain for size, stride, plain in axes)
            or self.type.shape[1:] != self.type.bounds[1:]
        ):
            raise DeclinedError("an operand has gaps: copy it first")
        return self.address

    def row_units(self) -> list[Count]:
        return [Count(dim) for dim in self.type.shape[:-1]]

    def heads(self) -> tuple[int, ...]:
        if self.type.shape[1] != self.type.bounds[1]:
            raise DeclinedError("the number of heads must be fixed")
        return self.contiguous_rows().address, *self.strides[:2]

    def matrix(self) -> tuple[int, int]:
        """The address and row stride, with all leading axes seen as one."""
        self.contiguous_rows()
        shape, bounds = self.type.shape[:-1], self.type.bounds[:-1]
        axes = [(size, stride) for size, stride in zip(bounds, self.strides, strict=False) if size > 1]
        even = all(outer[1] == inner[0] * inner[1] for outer, inner in pairwise(axes))
        if not even or shape[1:] != bounds[1:]:
            raise DeclinedError("an operand's rows are not evenly spaced: copy it first")
        return self.address, axes[-1][1] if axes else 0

    def row_count(self, per: int = 1) -> Count:
        """Of `matrix`."""
        leading = self.type.shape[:-1]
        return Count(leading[0] if leading else 1, prod(self.type.bounds[1:-1]), per)


class Call(NamedTuple):
    op: Op
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    precision: Precision
    """Every value here has the range of f32, so only the bits of rounded activations need care."""

    @property
    def cost(self) -> int:
        """Of an op that is about as dear as a few passes over its result."""
        return 4 * self.results[0].type.nbytes


@dataclass
class Context:
    """Hands out a node's scratch memory, and so finds out how much that is."""

    isa: Isa
    threads: int
    scratch_address: int = 0
    scratch_bytes: int = 0

    def scratch(self, nbytes: int) -> int:
        address = self.scratch_address + self.scratch_bytes
        self.scratch_bytes += aligned(nbytes)
        return address
