"""Weights as back ends take them: row by row, straight from the file or converted on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...backends.host_memory import row_count
from ...backends.interface import WeightData
from ...formats import StoredTensor
from ...formats.codec import decode
from ...graph.dtypes import F32, DType
from ...graph.types import TensorType

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class FileWeight:
    stored: StoredTensor
    mapped: bool = True

    @property
    def type(self) -> TensorType:
        return self.stored.type

    def rows(self, span: slice) -> Bytes:
        return self.stored.data().reshape(row_count(self.type), -1)[span]

    def release(self) -> None:
        self.stored.release()


@dataclass(frozen=True)
class Derived:
    """A weight that is computed from others as its rows are asked for."""

    type: TensorType
    sources: Sequence[WeightData]
    compute: Callable[[int, int], Bytes]
    mapped: bool = False

    def rows(self, span: slice) -> Bytes:
        return self.compute(*span.indices(row_count(self.type))[:2])

    def release(self) -> None:
        for source in self.sources:
            source.release()


def converted(source: WeightData, dtype: DType, convert: Callable[[Bytes, DType, DType], Bytes]) -> WeightData:
    if dtype == source.type.dtype:
        return source
    kind = TensorType(dtype, source.type.shape)
    return Derived(
        kind, [source], lambda start, stop: convert(source.rows(slice(start, stop)), source.type.dtype, dtype)
    )


def shifted(source: WeightData, amount: float) -> WeightData:
    def compute(start: int, stop: int) -> Bytes:
        with np.errstate(invalid="ignore"):  # a NaN is reported later
            return (decode(source.rows(slice(start, stop)), source.type.dtype) + np.float32(amount)).view(np.uint8)

    return Derived(TensorType(F32, source.type.shape), [source], compute)


def transposed(source: WeightData) -> WeightData:
    """Of a matrix of floats."""
    dtype, (height, width) = source.type.dtype, source.type.bounds

    def compute(start: int, stop: int) -> Bytes:
        items = source.rows(slice(None)).view(f"u{dtype.block_bytes}")
        return np.ascontiguousarray(items[:, start:stop].T).view(np.uint8)

    return Derived(TensorType(dtype, (width, height)), [source], compute)


def joined(kind: TensorType, parts: Sequence[tuple[WeightData, int]]) -> WeightData:
    """Matrices of equal height, one after another. Each is a source and its first row there."""
    height = kind.bounds[-2]

    def compute(start: int, stop: int) -> Bytes:
        pieces = []
        for index in range(start // height, -(-stop // height)):
            source, first = parts[index]
            low, high = max(start - index * height, 0), min(stop - index * height, height)
            pieces.append(source.rows(slice(first + low, first + high)))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Derived(kind, list({id(source): source for source, _ in parts}.values()), compute)
