"""The part of a back end whose buffers lie in this process's memory."""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DoesNotFitError
from ..graph.record import record
from ..graph.types import Sizes, TensorType
from .host_pages import zero_pages
from .interface import Backend, Buffer, BufferKind, Tensor, WeightData

_UPLOAD_VALUES = 1 << 23
_UPLOAD_ROWS = 256  # a multiple of every layout's tile


@record
class ArrayWeight:
    """A weight whose stored bytes are already in memory."""

    type: TensorType
    stored: NDArray[np.uint8]
    window: Callable[[], NDArray[np.uint8]] | None = None

    def rows(self, span: slice) -> NDArray[np.uint8]:
        count = row_count(self.type)
        if self.stored.ndim > 2 and not self.stored.flags.c_contiguous:  # reshaping would copy all of it
            return self.stored[np.unravel_index(range(count)[span], self.stored.shape[:-1])]
        return self.stored.reshape(count, -1)[span]

    def release(self) -> None:
        return


def row_count(type: TensorType) -> int:
    return prod(type.bounds[:-1])


def upload_spans(type: TensorType, experts: Iterable[int] | None) -> Iterator[tuple[int, int, slice]]:
    """Pieces small enough to pass through memory unnoticed: a matrix, a row within it, and the rows overall."""
    *stack, height, width = (1, *type.bounds)
    step = max(_UPLOAD_VALUES // width // _UPLOAD_ROWS, 1) * _UPLOAD_ROWS
    for matrix in range(prod(stack)) if experts is None else experts:
        for first in range(0, height, step):
            yield matrix, first, slice(matrix * height + first, matrix * height + min(first + step, height))


class HostMemoryBackend(Backend):
    def allocate(self, kind: BufferKind, nbytes: int) -> Buffer:
        try:
            # Huge pages would commit a cache in steps of 2 MiB for each layer, and so delay the first token.
            self.buffers.append(Buffer(kind, zero_pages(nbytes, huge=kind != "cache")))
        except (OSError, MemoryError, OverflowError) as error:
            raise DoesNotFitError(
                f"the system refused {nbytes / 2**20:,.0f} MiB of {kind} memory for {self.name} ({error}). "
                "Lower the context or the batch, or use a smaller model."
            ) from None
        return self.buffers[-1]

    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> None:
        stored = tensor.bytes(tensor.type.nbytes).reshape(row_count(tensor.type), -1)
        for _, _, span in upload_spans(tensor.type, experts):
            stored[span] = data.rows(span)
            data.release()

    def download_weight(self, tensor: Tensor) -> WeightData:
        return ArrayWeight(tensor.type, tensor.bytes(tensor.type.nbytes))

    def upload(self, tensor: Tensor, values: NDArray[Any], sizes: Sizes) -> None:
        tensor.array(sizes)[...] = values

    def download(self, tensor: Tensor, sizes: Sizes) -> NDArray[Any]:
        return tensor.array(sizes)

    def synchronize(self) -> None:
        return
