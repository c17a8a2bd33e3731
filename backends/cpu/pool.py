"""Worker threads that live in native code. An idle pool uses no processor time."""

import ctypes
import sys
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DeviceError
from ..threads import start_thread
from .isa import Isa
from .jit import address_of
from .kernels.dispatch import DESK_SLOTS, THREADS_PER_DESK, Shared, run_step, serve
from .tasks import TaskTable

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)

# CPython's own locks are the portable way to sleep: they need no GIL, and any thread may release one.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class ThreadPool:
    """`threads` counts the caller, who works too. It runs one table at a time."""

    def __init__(self, threads: int, isa: Isa) -> None:
        self._run_step = KERNEL(address_of(run_step(), isa))
        serve_natively = KERNEL(address_of(serve(), isa))
        state = _new_state(threads)
        state[[Shared.ACQUIRE, Shared.RELEASE, Shared.YIELD]] = [_address(f) for f in (_acquire, _release, _yield())]
        self._slots = np.array([(state.ctypes.data, thread) for thread in range(threads)], np.int64)
        self._own_slots = self._slots.ctypes.data
        self._running = threading.Lock()
        workers: list[threading.Thread] = []
        self.close = weakref.finalize(self, _stop, state, self._slots, workers)
        for thread in range(1, threads):
            lock = state[Shared.WORKERS + 2 * thread + 1] = _new_lock()
            _acquire(lock, 1)
            try:
                workers.append(start_thread(str(thread), serve_natively, self._slots[thread].ctypes.data, 0, 0, 0))
            except DeviceError:
                _free_lock(lock)
                self.close()
                raise

    def run(self, table: TaskTable) -> None:
        with self._running:
            self._run_step(self._own_slots, table.address, len(table.rows), 0)


def _new_state(threads: int) -> NDArray[np.int64]:
    desks = -(-threads // THREADS_PER_DESK)
    first_desk = -(-(Shared.WORKERS + 2 * threads) // DESK_SLOTS) * DESK_SLOTS
    room = np.zeros(first_desk + (desks + 1) * DESK_SLOTS, np.int64)
    state = room[-room.ctypes.data // 8 % DESK_SLOTS :]  # from the start of a cache line
    state[[Shared.THREADS, Shared.DESKS, Shared.FIRST_DESK]] = threads, desks, state[first_desk:].ctypes.data
    return state


def _stop(state: NDArray[np.int64], slots: NDArray[np.int64], workers: list[threading.Thread]) -> None:
    """Takes `slots` only to keep them alive for as long as the workers are."""
    state[Shared.STOP] = 1
    for thread, worker in enumerate(workers, 1):
        lock = int(state[Shared.WORKERS + 2 * thread + 1])
        _release(lock)
        worker.join()
        _free_lock(lock)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _yield() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield
