"""Ctrl-C, `kill` and a terminal that closes all unwind the command, so that it leaves no traceback and no file."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_UNWINDING_SECONDS = 5


class Terminated(BaseException):
    """Not a KeyboardInterrupt, which a conversation outlives."""

    def __init__(self, number: int) -> None:
        self.number = number


def exit_after(command: Callable[[], int]) -> NoReturn:
    listener = _Listener()
    # What the parent has had ignored stays so, as under nohup.
    heeded = [number for number in _ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
    try:
        try:
            sys.unraisablehook = listener.recover
            for number in heeded:
                signal.signal(number, listener.hear)
            with suppress(RuntimeError, OSError):  # the command reports a lack of threads or descriptors, if it matters
                listener.set_deadline()
            status = command()
        finally:
            for number in heeded:  # nothing is left to unwind
                signal.signal(number, lambda number, _: os._exit(128 + number))
    except Terminated as ending:
        signal.signal(ending.number, signal.SIG_DFL)
        signal.raise_signal(ending.number)  # a supervisor tells this from a failure
        status = 128 + ending.number
    except Exception:
        if not listener.heard:  # ctypes, for one, turns an interrupt into an error of its own
            raise
        status = 128 + listener.heard[-1]
    sys.exit(status)


class _Listener:
    def __init__(self) -> None:
        self.heard: list[int] = []

    def hear(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            ending: BaseException = KeyboardInterrupt()
        elif frame is None or set(self.heard) - {signal.SIGINT}:
            return  # a server has drained and passes it on; or it is a repeat, which must not cut the unwinding short
        else:
            ending = Terminated(number)
        importer = None if number in self.heard else _importer(frame)
        self.heard.append(number)
        if importer is None:
            raise ending
        _raise_in(importer, ending)  # extension modules print, replace or swallow what is raised while they load

    def set_deadline(self) -> None:
        """Handlers wait for native code, and a step of a large model may take a minute. `kill` must not."""
        reading, writing = socket.socketpair()
        threading.Thread(target=self._end_if_late, args=[reading], daemon=True).start()
        writing.setblocking(False)
        signal.set_wakeup_fd(writing.detach(), warn_on_full_buffer=False)

    def _end_if_late(self, signals: socket.socket) -> None:
        for (number,) in iter(lambda: signals.recv(1), b""):
            if number in _ENDINGS and number != signal.SIGINT and signal.getsignal(number) == self.hear:
                time.sleep(_UNWINDING_SECONDS)
                os._exit(128 + number)

    def recover(self, lost: "sys.UnraisableHookArgs") -> None:
        """Python only prints what is raised in a finalizer."""
        if isinstance(lost.exc_value, KeyboardInterrupt | Terminated):
            _raise_in(sys._getframe(1), lost.exc_value)
        else:
            sys.__unraisablehook__(lost)


def _importer(frame: FrameType | None) -> FrameType | None:
    """The frame that waits for the outermost import."""
    found = None
    while frame:
        found = frame.f_back if frame.f_code.co_filename.startswith("<frozen importlib") else found
        frame = frame.f_back
    return found


def _raise_in(waiting: FrameType, ending: BaseException) -> None:
    """As soon as that frame calls or returns."""

    def watch(frame: FrameType, event: str, _: object) -> None:
        if frame is waiting or (event == "call" and frame.f_back is waiting):
            raise ending  # which also ends the watch

    sys.setprofile(watch)
