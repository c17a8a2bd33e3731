"""A server from start to end. The calling thread loads the model and hears the signals."""

import gc
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from types import FrameType

from .models.pool import Pool, collect_garbage
from .shared import Shared
from .transport.front import Front
from .transport.listening import url_of

_MOST_NAMED = 8
_OBJECTS_PER_COLLECTION = 10_000
_SIGNAL_SECONDS = 0.25  # a signal does not wake a sleeping thread on Windows, or if another thread received it
_SWITCH_SECONDS = 0.0005  # a step takes the interpreter back many times, perhaps from a busy worker

Notice = Callable[[str], None]


def run_server(prepare: Callable[[Pool], None], shared: Shared, listener: socket.socket, notice: Notice) -> None:
    """`prepare` gives the pool its one model, or its budgets. Returns once it is drained and memory is free."""
    url, names = url_of(listener), [*shared.pool.residents]
    with Front(shared, listener) as front:
        prepare(shared.pool)
        collect_garbage()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)  # requests leave cycles that must be collected before they add up
        sys.setswitchinterval(_SWITCH_SECONDS)
        with _draining_on_signals(front):
            front.open()
            if shared.settings.ui:
                notice(f"The page is at {url}/")
            notice(f"Serving {', '.join(names) if len(names) <= _MOST_NAMED else f'{len(names)} models'} at {url}/v1")
            while not wait([front.ended], _SIGNAL_SECONDS).done:
                pass
            front.ended.result()


@contextmanager
def _draining_on_signals(front: Front) -> Iterator[None]:
    """Afterwards the first signal goes to the Python handler that it had before, such as the one for Ctrl-C."""
    heard: list[int] = []

    def hear(number: int, _: FrameType | None) -> None:
        (front.stop if heard else front.drain)()
        heard.append(number)

    earlier = {int(number): signal.signal(number, hear) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if heard and callable(handler := earlier[heard[0]]):
        handler(heard[0], None)
