"""A change of one weight, as two thin factors. No value is read until a back end asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ....backends.host_memory import row_count
from ....backends.interface import WeightData
from ....errors import ModelFileError
from ....formats import ModelFile
from ....formats.codec import decode
from ....formats.diagnosis import quoted
from ....graph.dtypes import DTYPES, I32
from ....graph.record import record
from ....graph.types import TensorType
from ....models.common.checkpoint import Indices, Values
from ..weight_data import Bytes, Derived, FileWeight

Factors = tuple[Values, Values]


@record
class LowRank:
    """left · right, of [..., rows, rank] and [..., rank, columns]."""

    origin: str
    """A tensor of the adapter, for messages."""
    shape: tuple[int, ...]
    rank: int
    read: Callable[[], Factors]
    looked_up: bool = False
    """It changes an embedding. Otherwise it changes a product, even where the two share a matrix."""

    def changed(self, shape: Sequence[int], change: Callable[[Values, Values], Factors]) -> "LowRank":
        return replace(self, shape=tuple(shape), read=lambda: change(*self.read()))

    def times(self, factor: float) -> "LowRank":
        return self.changed(self.shape, lambda left, right: (left * factor, right))

    def transposed(self) -> "LowRank":
        *stack, rows, columns = self.shape
        return self.changed((*stack, columns, rows), lambda left, right: (flipped(right), flipped(left)))

    def rows(self, order: Indices) -> "LowRank":
        *stack, _, columns = self.shape
        return self.changed((*stack, len(order), columns), lambda left, right: (left[..., order, :], right))

    def columns(self, order: Indices) -> "LowRank":
        return self.transposed().rows(order).transposed()

    def between_zeros(self, above: int, below: int) -> "LowRank":
        *stack, rows, columns = self.shape
        widths = [*[(0, 0)] * len(stack), (above, below), (0, 0)]
        return self.changed((*stack, above + rows + below, columns), lambda left, right: (np.pad(left, widths), right))

    def as_stack(self, count: int) -> "LowRank":
        """Of a matrix, cut into so many one above the other."""
        (rows, columns), rank = self.shape, self.rank
        return self.changed(
            (count, rows // count, columns),
            lambda left, right: (left.reshape(count, -1, rank), np.broadcast_to(right, (count, rank, columns))),
        )


def flipped(matrices: Values) -> Values:
    return matrices.swapaxes(-1, -2)


def summed(parts: Sequence[LowRank]) -> LowRank:
    """Of one shape. Their ranks follow each other."""

    def read() -> Factors:
        lefts, rights = zip(*(part.read() for part in parts), strict=True)
        return np.concatenate(lefts, -1), np.concatenate(rights, -2)

    return replace(parts[0], rank=sum(part.rank for part in parts), read=read)


def stack_of(parts: dict[int, LowRank], count: int) -> LowRank:
    """Of matrices of one shape, by their numbers. The others are zero."""
    first, rank = next(iter(parts.values())), max(part.rank for part in parts.values())
    rows, columns = first.shape

    def read() -> Factors:
        left, right = np.zeros((count, rows, rank), np.float32), np.zeros((count, rank, columns), np.float32)
        for number, part in parts.items():
            left[number, :, : part.rank], right[number, : part.rank] = part.read()
        return left, right

    return replace(first, shape=(count, rows, columns), rank=rank, read=read)


def pair_in(file: ModelFile, left: str, right: str, *, right_flipped: bool = False) -> LowRank:
    """Two of an adapter's tensors."""
    for name, other in ((left, right), (right, left)):
        if name not in file.tensors:
            raise ModelFileError(f"{file.name} has {quoted(other)} but not {quoted(name)}. Save the adapter again.")
        kind = file.tensors[name].type
        if len(kind.shape) < 2 or not all(kind.shape) or kind.dtype == I32 or kind.dtype.name not in DTYPES:
            raise ModelFileError(f"In {file.name}, {quoted(name)} is {kind}. A LoRA has matrices of floats.")
    (*stack, rows, rank), (*own, inner, columns) = file.tensors[left].type.bounds, file.tensors[right].type.bounds
    inner, columns = (columns, inner) if right_flipped else (inner, columns)
    if inner != rank or (own != stack and (set(own) - {1} or len(own) > len(stack))):
        raise ModelFileError(
            f"In {file.name}, {quoted(left)} is {file.tensors[left].type} and {quoted(right)} is "
            f"{file.tensors[right].type}, which cannot be multiplied. Save the adapter again."
        )

    def read() -> Factors:
        first, second = (values_of(FileWeight(file.tensors[name])) for name in (left, right))
        return first, np.broadcast_to(flipped(second) if right_flipped else second, (*stack, rank, columns))

    return LowRank(right, (*stack, rows, columns), rank, read)


def values_of(weight: WeightData) -> Values:
    values = np.array(decode(weight.rows(slice(None)), weight.type.dtype)).reshape(weight.type.bounds)
    weight.release()
    return values


def worked_out(kind: TensorType, compute: Callable[[], Bytes]) -> WeightData:
    """All at once when its first rows are asked for, and kept until its last ones are."""
    kept: list[Bytes] = []

    def rows(start: int, stop: int) -> Bytes:
        whole = kept.pop() if kept else compute().reshape(row_count(kind), -1)
        kept.extend([whole] * (stop < len(whole)))
        return whole[start:stop]

    return Derived(kind, [], rows)
