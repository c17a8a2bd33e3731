"""Sees to it that a command's process ends with its cluster, whatever it is doing then."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..threads import start_thread

if TYPE_CHECKING:
    from .mesh import Mesh

GRACE_SECONDS = 2
"""For a server to answer its open requests, before it is told to stop."""
LAST_SECONDS = 10
"""From then until the process is ended by force."""
_NEWS_SECONDS = 0.5
_active: list["_Ending"] = []


@contextmanager
def ending_with_the_cluster() -> Iterator[None]:
    """For the main thread of a process that does nothing else. It applies to the cluster that is joined inside."""
    _active.append(ending := _Ending())
    try:
        yield
    finally:
        _active.pop()
        ending.unwound = True


def joined(mesh: "Mesh") -> None:
    for ending in _active:
        ending.watch(mesh)


class _Ending:
    unwound = False

    def watch(self, mesh: "Mesh") -> None:
        self._mesh = mesh
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_signal)
        start_thread("ending", self._see_out)

    def _on_signal(self, number: int, frame: object) -> None:
        """torchrun stops a machine's other ranks as soon as one dies, which may be before they know of it."""
        if not self.unwound:
            time.sleep(0 if self._mesh.failure else _NEWS_SECONDS)
            self.unwound = True
            raise self._mesh.failure or SystemExit(128 + number)

    def _see_out(self) -> None:
        wind_up = _kill_timer()
        while not self._mesh.failure:
            wind_up(2 * self._mesh.launch.timeout)
            time.sleep(1)
        wind_up(2 * (GRACE_SECONDS + LAST_SECONDS))
        time.sleep(GRACE_SECONDS)
        if not self.unwound:
            _interrupt_main_thread()
        time.sleep(LAST_SECONDS)
        os.write(2, f"error: {self._mesh.failure}\n".encode())
        os._exit(1)


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        signal.raise_signal(signal.SIGTERM)


def _kill_timer() -> Callable[[int], object]:
    """Gives a function that sets the seconds until Linux kills this process. Nothing else can end a stopped one."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "timer_create"):
        return lambda seconds: None
    event, timer = (ctypes.c_int * 16)(), ctypes.c_void_p()
    event[ctypes.sizeof(timer) // ctypes.sizeof(ctypes.c_int)] = signal.SIGKILL  # sigev_signo follows a pointer
    if libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        return lambda seconds: None
    return lambda seconds: libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, seconds, 0), None)
