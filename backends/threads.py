"""Starts threads, which the system may refuse."""

import threading
from collections.abc import Callable

from ..errors import DeviceError


def start_thread(name: str, job: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, name=f"seamline-{name}", daemon=True)
    try:
        thread.start()
    except (RuntimeError, MemoryError):
        raise DeviceError(
            f"The system refused to start another thread, with {threading.active_count()} running. "
            "Lower `threads` (-t), or raise the limits on processes and address space (ulimit -u, -v)."
        ) from None
    return thread
