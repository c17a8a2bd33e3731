"""Converts weights from one stored type to another, with compiled kernels."""

import numpy as np
from numpy.typing import NDArray

from ...formats.codec import decode, encode
from ...graph.dtypes import F32, FLOATS, DType
from ...graph.lazy import lazy
from .isa import best_isa
from .kernels.encode import encode_blocks, unit_values
from .pool import ThreadPool
from .tasks import Count, Task, TaskTable


class Encoder:
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def convert(self, rows: NDArray[np.uint8], source_type: DType, dtype: DType) -> NDArray[np.uint8]:
        """`dtype` is one that `formats.mixes` chooses."""
        if source_type not in FLOATS:
            rows, source_type = decode(rows, source_type).view(np.uint8), F32
        rows = np.ascontiguousarray(rows)
        width = rows.shape[-1] // source_type.block_bytes
        units, ragged = divmod(len(rows) * width, unit_values(dtype))
        if ragged:
            return encode(decode(rows, source_type), dtype)
        result = np.empty((len(rows), dtype.nbytes(width)), np.uint8)
        arguments = {"source": rows.ctypes.data, "blocks": result.ctypes.data}
        task = Task(encode_blocks(source_type=source_type, dtype=dtype), arguments, [Count(units)], 4 * rows.nbytes)
        self._pool.run(TaskTable([[task]], best_isa(), self._threads))
        return result

    @lazy
    def _pool(self) -> ThreadPool:
        return ThreadPool(self._threads, best_isa())

    def close(self) -> None:
        if pool := self.__dict__.pop("_pool", None):
            pool.close()
