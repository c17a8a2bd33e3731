"""Brings weights from their file into this back end's layouts, many small ones to a native call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.codec import decode
from ...graph.dtypes import I32
from ..host_memory import upload_spans
from ..host_pages import HUGE_PAGE
from ..interface import Tensor, WeightData
from .kernels.repack import repack, touch
from .layout import layout_of
from .tasks import Count, Stage, Task

_BATCH_BYTES = 16 << 20
"""So much of the file is resident beside the plan, and one span more."""


class _Span(NamedTuple):
    data: WeightData
    rows: NDArray[np.uint8]
    address: int
    nbytes: int
    store: Task | NDArray[np.uint8]
    """What repacks the rows, or where their values go as they are."""


class Uploads:
    def __init__(self, run: Callable[[Sequence[Stage]], None], lanes: int) -> None:
        self._run, self._lanes = run, lanes
        self._waiting: list[_Span] = []
        self._bytes = 0

    def add(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> None:
        for span in _dense_spans(tensor, data) if tensor.dense_weight else self._banded_spans(tensor, data, experts):
            if span.rows.flags.writeable:  # a computed copy, whose source may be far larger
                data.release()
            self._waiting.append(span)
            self._bytes += span.nbytes
            if self._bytes >= _BATCH_BYTES:
                self.finish()

    def finish(self) -> None:
        spans, self._waiting, self._bytes = self._waiting, [], 0
        if tasks := [span.store for span in spans if isinstance(span.store, Task)]:
            # One thread touches each huge page first. Several that write to a new one would each clear a page.
            within = (at for span in spans for at in range(span.address, span.address + span.nbytes, HUGE_PAGE // 2))
            places = np.array(list({at // HUGE_PAGE: at for at in within}.values()), np.int64)
            touching = Task(touch(), {"places": places.ctypes.data}, [Count(len(places))], HUGE_PAGE * len(places))
            self._run([[touching], tasks])
        for span in spans:
            if not isinstance(span.store, Task):
                span.store[...] = span.rows
            span.data.release()

    def _banded_spans(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None) -> Iterator[_Span]:
        layout, (height, columns) = layout_of(tensor.type.dtype, self._lanes), tensor.type.bounds[-2:]
        for matrix, first, span in upload_spans(tensor.type, experts):
            rows = np.ascontiguousarray(data.rows(span))
            bands = tensor.address + matrix * layout.matrix_bytes(height, columns) + layout.matrix_bytes(first, columns)
            arguments = {"source": rows.ctypes.data, "bands": bands, "rows": len(rows), "columns": columns}
            task = Task(repack(layout=layout), arguments, [Count(len(rows), per=layout.band_rows)], rows.nbytes)
            yield _Span(data, rows, bands, layout.matrix_bytes(len(rows), columns), task)


def _dense_spans(tensor: Tensor, data: WeightData) -> Iterator[_Span]:
    dtype, shape = tensor.type.dtype, tensor.type.bounds
    values = tensor.bytes(4 * prod(shape)).reshape(-1, 4 * shape[-1])
    for _, _, span in upload_spans(tensor.type, None):
        rows = data.rows(span) if dtype == I32 else decode(data.rows(span), dtype).view(np.uint8)
        yield _Span(data, rows, values[span].ctypes.data, values[span].nbytes, values[span])
