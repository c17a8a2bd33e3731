"""What this machine can do at best, measured with a back end's own threads and instruction set."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from ...graph.record import record
from .backend import CpuBackend
from .dsl.kernel import Specialised
from .kernels import limits as kernels
from .tasks import Count, Task

_READ_BYTES = 512 << 20
_READ_BYTES_PER_THREAD = 64 << 20
"""Large machines have large caches."""
_WAYS_TO_READ = ((1, True), (2, False), (4, False), (4, True), (8, False))
"""How many streams a thread reads, and whether it prefetches."""
_PASSES = 3
_DOT_UNITS_PER_THREAD = 1 << 17
_FLOAT_UNITS_PER_THREAD = 1 << 18
_WORTH_DIVIDING = 1 << 40


@record
class Limits:
    """Each is per second, over all threads."""

    isa: str
    threads: int
    read_bytes: float
    int8_macs: float
    f32_macs: float


def measure_limits(backend: CpuBackend) -> Limits:
    with read_buffer(backend) as memory:
        bandwidth = read_bandwidth(backend, memory)
    return Limits(backend.isa.name, backend.threads, bandwidth, _int8_rate(backend), _f32_rate(backend))


@contextmanager
def read_buffer(backend: CpuBackend) -> Iterator[NDArray[np.uint8]]:
    """Memory like that of weights, and far larger than the processor's caches."""
    wanted = min(max(_READ_BYTES, _READ_BYTES_PER_THREAD * backend.threads), psutil.virtual_memory().available // 4)
    buffer = backend.allocate("weights", max(wanted // kernels.READ_UNIT, 1) * kernels.READ_UNIT)
    try:
        buffer.memory.fill(1)  # pages that were never written are all one page of zeros
        yield buffer.memory
    finally:
        backend.free(buffer)


def read_bandwidth(backend: CpuBackend, memory: NDArray[np.uint8]) -> float:
    """Bytes per second, by whichever way of reading suits this machine best."""
    units, out = memory.nbytes // kernels.READ_UNIT, np.zeros((backend.threads, backend.isa.lanes), np.int32)
    ways = (kernels.read_memory(streams=streams, prefetch=prefetch) for streams, prefetch in _WAYS_TO_READ)
    return max(kernels.READ_UNIT * _units_per_second(backend, way, units, source=memory, out=out) for way in ways)


def _int8_rate(backend: CpuBackend) -> float:
    operands = _aligned_ones(kernels.TURNS * kernels.DOT_SUMS * kernels.DOT_DEPTH * 4 * backend.isa.lanes)
    units, out = _DOT_UNITS_PER_THREAD * backend.threads, np.zeros((backend.threads, backend.isa.lanes), np.int32)
    rate = _units_per_second(backend, kernels.multiply_bytes(), units, operands=operands, out=out)
    return rate * operands.size


def _f32_rate(backend: CpuBackend) -> float:
    operands = np.ones(2 * backend.isa.lanes, np.float32)
    units, out = _FLOAT_UNITS_PER_THREAD * backend.threads, np.zeros((backend.threads, backend.isa.lanes), np.float32)
    rate = _units_per_second(backend, kernels.multiply_floats(), units, operands=operands, out=out)
    return rate * kernels.TURNS * kernels.float_sums(backend.isa) * backend.isa.lanes


def _aligned_ones(count: int) -> NDArray[np.uint8]:
    ones = np.ones(count + 64, np.uint8)
    return ones[-ones.ctypes.data % 64 :][:count]


def _units_per_second(backend: CpuBackend, kernel: Specialised, units: int, **arrays: NDArray[Any]) -> float:
    addresses = {name: array.ctypes.data for name, array in arrays.items()}

    def seconds(count: int) -> float:
        start = time.perf_counter()
        backend.run_once(Task(kernel, addresses, [Count(count)], _WORTH_DIVIDING))
        return time.perf_counter() - start

    seconds(1)  # compiles it, and wakes the threads
    return units / statistics.median(seconds(units) for _ in range(_PASSES))
