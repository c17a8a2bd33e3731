"""Writes to stderr from a thread of its own. A pipe that nobody reads loses lines, and never stops the server."""

import os
import threading
from contextlib import suppress
from queue import Full, Queue
from typing import Self

from .threads import starting_threads

_MOST_WAITING = 1024
_LAST_SECONDS = 1


class LineWriter:
    def __init__(self) -> None:
        self._lines = Queue[str | None](_MOST_WAITING)
        self._thread = threading.Thread(target=self._run, name="seamline-log", daemon=True)

    def __enter__(self) -> Self:
        with starting_threads():
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.write(None)
        self._thread.join(_LAST_SECONDS)

    def write(self, line: str | None) -> None:
        with suppress(Full):
            self._lines.put_nowait(line)

    def _run(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):  # through the descriptor, since a write that waits would hold sys.stderr's lock
                shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)  # names of files
                os.write(2, f"{shown}\n".encode())
