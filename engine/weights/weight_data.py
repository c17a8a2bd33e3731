"""Weights as back ends take them: row by row, straight from the file or converted on the way."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from ...backends.host_memory import ArrayWeight, row_count
from ...backends.interface import WeightData
from ...formats import StoredTensor
from ...formats.codec import decode
from ...graph.dtypes import F8_E4M3, F32, NVFP4, DType
from ...graph.record import record
from ...graph.types import TensorType
from ...models.common.checkpoint import Indices, Values
from ...passes.weight_scales import is_scale_of

Bytes = NDArray[np.uint8]


@record
class FileWeight:
    stored: StoredTensor

    @property
    def type(self) -> TensorType:
        return self.stored.type

    def window(self) -> Bytes:
        return self.stored.data()

    def rows(self, span: slice) -> Bytes:
        return self.stored.data().reshape(row_count(self.type), -1)[span]

    def release(self) -> None:
        self.stored.release()


@record
class Derived:
    """A weight that is computed from others as its rows are asked for."""

    type: TensorType
    sources: Sequence[WeightData]
    compute: Callable[[int, int], Bytes]
    window: Callable[[], Bytes] | None = None

    def rows(self, span: slice) -> Bytes:
        return self.compute(*span.indices(row_count(self.type))[:2])

    def release(self) -> None:
        for source in self.sources:
            source.release()


def array_weights(arrays: Mapping[str, Values]) -> dict[str, WeightData]:
    floats = {name: array.astype(np.float32) for name, array in arrays.items()}
    return {name: ArrayWeight(TensorType(F32, array.shape), array.view(np.uint8)) for name, array in floats.items()}


def converted(source: WeightData, dtype: DType, convert: Callable[[Bytes, DType, DType], Bytes]) -> WeightData:
    if dtype == source.type.dtype:
        return source
    kind = TensorType(dtype, source.type.shape)
    return Derived(
        kind, [source], lambda start, stop: convert(source.rows(slice(start, stop)), source.type.dtype, dtype)
    )


def value_by_value(source: WeightData, function: Callable[[Values], Values]) -> WeightData:
    def compute(start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):  # what is not finite is reported later
            values = function(decode(source.rows(slice(start, stop)), source.type.dtype))
            return np.ascontiguousarray(values, np.float32).view(np.uint8)

    return Derived(TensorType(F32, source.type.shape), [source], compute)


def scaled(source: WeightData, scales: WeightData) -> WeightData:
    """Each matrix times its own number, in f32. A vector's values have one each."""
    height = row_count(source.type) // prod(source.type.bounds[:-2])

    def compute(start: int, stop: int) -> Bytes:
        factors = decode(scales.rows(slice(None)), scales.type.dtype).reshape(-1)
        if len(source.type.shape) > 1:
            factors = factors[np.arange(start, stop) // height, None]
        with np.errstate(all="ignore"):  # what is not finite is reported later
            return (decode(source.rows(slice(start, stop)), source.type.dtype) * factors).view(np.uint8)

    return Derived(TensorType(F32, source.type.shape), [source, scales], compute)


def with_scales_folded(weights: Mapping[str, WeightData]) -> dict[str, WeightData]:
    """For converting to another type, which has no need of the scale that FP8 and NVFP4 keep apart."""
    folded = dict(weights)
    for name, weight in weights.items():
        scale = name.removesuffix("weight") + "scale"
        if weight.type.dtype in (F8_E4M3, NVFP4) and scale in folded and is_scale_of(weight.type, folded[scale].type):
            folded[name] = scaled(weight, folded.pop(scale))
    return folded


@record
class _Transposed(Derived):
    """Known by its class, so that transposing it again gives back the source."""


def transposed(source: WeightData) -> WeightData:
    """Of each matrix. Blocks run along rows, so a quantized one becomes f32."""
    if isinstance(source, _Transposed):
        return source.sources[0]
    stored, (*stack, height, width) = source.type.dtype, source.type.bounds
    dtype = F32 if stored.quantized else stored

    def columns(matrix: int, low: int, high: int) -> Bytes:
        rows = source.rows(slice(matrix * height, (matrix + 1) * height))
        items = decode(rows, stored) if stored.quantized else rows.view(f"u{dtype.block_bytes}")
        return np.ascontiguousarray(items[:, low:high].T).view(np.uint8)

    return _Transposed(TensorType(dtype, (*stack, width, height)), [source], _matrix_by_matrix(width, columns))


def stacked(parts: Sequence[WeightData]) -> WeightData:
    """Of matrices or vectors of one type."""
    kind = parts[0].type
    compute = _matrix_by_matrix(row_count(kind), lambda part, low, high: parts[part].rows(slice(low, high)))
    return Derived(TensorType(kind.dtype, (len(parts), *kind.shape)), parts, compute)


def some_rows(source: WeightData, chosen: range) -> WeightData:
    """Of each matrix."""
    *stack, height, width = source.type.bounds

    def rows(matrix: int, low: int, high: int) -> Bytes:
        span = slice(matrix * height + chosen[low], matrix * height + chosen[high - 1] + 1)
        return np.ascontiguousarray(source.rows(span)[:: chosen.step])

    kind = TensorType(source.type.dtype, (*stack, len(chosen), width))
    whole, part = source.window, slice(chosen.start, chosen.stop, chosen.step)
    window = (lambda: whole()[..., part, :]) if whole else None
    return Derived(kind, [source], _matrix_by_matrix(len(chosen), rows), window)


def rows_in_order(source: WeightData, order: Indices) -> WeightData:
    """Of each matrix. Of a vector, its values."""
    if len(source.type.shape) == 1:
        return some_columns(source, order)
    *stack, height, width = source.type.bounds

    def rows(matrix: int, low: int, high: int) -> Bytes:
        wanted = matrix * height + order[low:high]
        first = int(wanted.min())
        return source.rows(slice(first, int(wanted.max()) + 1))[wanted - first]

    kind = TensorType(source.type.dtype, (*stack, len(order), width))
    return Derived(kind, [source], _matrix_by_matrix(len(order), rows))


def some_columns(source: WeightData, chosen: range | Indices) -> WeightData:
    """Blocks run along rows, so a quantized weight becomes f32, unless whole blocks are chosen."""
    size = source.type.dtype.block_values
    blocks = np.asarray(chosen)[::size] // size
    if not np.array_equal(chosen, (blocks[:, None] * size + np.arange(size)).ravel()):
        return some_columns(value_by_value(source, np.asarray), chosen)
    dtype = source.type.dtype

    def compute(start: int, stop: int) -> Bytes:
        taken: Bytes = source.rows(slice(start, stop)).view(f"V{dtype.block_bytes}").take(blocks, -1).view(np.uint8)
        return taken

    return Derived(TensorType(dtype, (*source.type.shape[:-1], len(chosen))), [source], compute)


def reshaped(source: WeightData, kind: TensorType) -> WeightData:
    old, new = (each.nbytes // row_count(each) for each in (source.type, kind))

    def compute(start: int, stop: int) -> Bytes:
        first, skipped = divmod(start * new, old)
        covering = source.rows(slice(first, -(-stop * new // old))).reshape(-1)
        return covering[skipped : skipped + (stop - start) * new].reshape(-1, new)

    return Derived(kind, [source], compute)


def _matrix_by_matrix(height: int, rows_of: Callable[[int, int, int], Bytes]) -> Callable[[int, int], Bytes]:
    """`rows_of` takes a matrix's number, and a span of rows within it."""

    def compute(start: int, stop: int) -> Bytes:
        pieces = [
            rows_of(matrix, max(start - matrix * height, 0), min(stop - matrix * height, height))
            for matrix in range(start // height, -(-stop // height))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return compute
