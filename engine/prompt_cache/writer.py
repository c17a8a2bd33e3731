"""Takes entries to the disk. Between steps they are copied to a ring of staging memory, and a thread writes them.

A step never waits for the disk. What finds the ring full stays in the cache for later, and is lost if it is evicted.
"""

import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.threads import start_thread
from ...errors import DeviceError, SeamlineWarning
from .store import Store

Bytes = NDArray[np.uint8]
_OFF, _DISK = "off", "disk"
"""What is warned of, once."""


class Wanted(NamedTuple):
    size: int
    used: int
    copy_to: Callable[[Bytes], bool]
    """False if the cache no longer holds it."""


class Writer:
    """All methods but `is_current` are for the step thread."""

    def __init__(self, store: Store, ring: Bytes, is_valid: Callable[[], bool]) -> None:
        """`is_valid` is whether the model is still the one that the keys describe."""
        self.store, self._ring, self._is_valid = store, ring, is_valid
        self._warned: set[str] = set()
        self.forget_thread()

    def forget_thread(self) -> None:
        """In the child of a fork. What was under way is the parent's to write."""
        self._urgent, self._others = OrderedDict[str, Wanted](), OrderedDict[str, Wanted]()
        self._staged: deque[slice] = deque()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, wake: Callable[[], object]) -> None:
        """`wake` asks for another call of `stage`."""
        self._jobs.put(self.store.trim)
        try:
            self._thread = start_thread("prompt-cache", self._run, wake)
        except DeviceError:
            self._warn(_OFF, "the system refused a thread for the prompt cache, so that is off")

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def is_usable(self) -> bool:
        if _OFF not in self._warned and not self._is_valid():
            self._warn(_OFF, "the model's file has changed since it was opened, so the prompt cache is off")
        return _OFF not in self._warned

    def touch(self, names: Sequence[str], used: int) -> None:
        self._jobs.put(lambda: [self.store.touch(name, used) for name in names])

    def remove(self, names: Sequence[str]) -> None:
        """After those of them that are staged have been written."""
        for name in names:
            self._jobs.put(partial(self.store.remove, name))

    def add(self, name: str, wanted: Wanted, *, urgent: bool) -> None:
        waiting = self._urgent if urgent else self._others
        waiting[name] = wanted._replace(used=max(wanted.used, waiting.get(name, wanted).used))

    def stage(self) -> None:
        while waiting := self._urgent or self._others:
            name, wanted = next(iter(waiting.items()))
            if (span := self._vacant(wanted.size)) is None:
                return
            del waiting[name]
            if wanted.copy_to(self._ring[span]):
                self._staged.append(span)
                self._jobs.put(partial(self._write, name, span, wanted.used))

    def flush(self) -> None:
        """Wait until all that is wanted is written."""
        written = SimpleQueue[None]()
        while self._urgent or self._others or self._staged:
            self.stage()
            self._jobs.put(partial(written.put, None))
            written.get()

    def finish(self) -> None:
        if not self._thread:
            return
        try:
            self.flush()
        finally:
            self._jobs.put(self.store.trim)
            self._jobs.put(None)
            self._thread.join()
            self._ring = self._ring[:0].copy()

    def _vacant(self, size: int) -> slice | None:
        """An empty ring starts over, so that memory is committed only as far as it has ever filled."""
        try:
            oldest, start = self._staged[0].start, self._staged[-1].stop
        except IndexError:
            return slice(0, size)
        if oldest < start and start + size <= len(self._ring):
            return slice(start, start + size)
        start = 0 if oldest < start else start
        return slice(start, start + size) if start + size <= oldest else None

    def _run(self, wake: Callable[[], object]) -> None:
        for job in iter(self._jobs.get, None):
            try:
                job()
            except (OSError, MemoryError) as error:
                reason = getattr(error, "strerror", None) or type(error).__name__
                remedy = "Free some space, lower prompt_cache_size, or name another folder"
                self._warn(_DISK, f"the prompt cache cannot write to {self.store.folder} ({reason}). {remedy}")
            if self._urgent or self._others:
                wake()

    def _write(self, name: str, span: slice, used: int) -> None:
        try:
            if self.is_usable():
                self.store.write(name, self._ring[span].data, used)
        finally:
            self._staged.popleft()

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            with suppress(SeamlineWarning):  # a filter may have made it an error, which no reply should suffer
                warnings.warn(message, SeamlineWarning, stacklevel=1)
