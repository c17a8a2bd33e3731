"""The server's threads all start with it, so that a lack of them is one error, and not one for each request."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ...errors import DeviceError


@contextmanager
def starting_threads() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError):
        raise DeviceError(
            "The system refused the server a thread. "
            "Raise the limit on processes (ulimit -u) or on address space (ulimit -v)."
        ) from None


@contextmanager
def started_threads(count: int, name: str) -> Iterator[ThreadPoolExecutor]:
    pool, all_started = ThreadPoolExecutor(count, name), threading.Event()
    try:
        try:
            with starting_threads():
                for _ in range(count):
                    pool.submit(all_started.wait)  # a pool starts a thread only if none is idle
        finally:
            all_started.set()
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
