"""One request between the event loop and the engine."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ..engine.batching.batcher import Batcher
from ..engine.batching.generation import Event, Generation, Piece, Reply, Request

Heard = tuple[int, Piece | Reply]
"""Something of the choice with this index."""

_MOST_UNSENT = 256
"""With this many pieces waiting for a slow reader, its sequences give way to others."""


class Exchange:
    def __init__(self, scope: asyncio.Timeout) -> None:
        self.places = 0
        """How much of the queue it takes."""
        self.interruption: Exception | None = None
        self.ticks = 0
        self._scope = scope
        self._loop = asyncio.get_running_loop()
        self._handles: list[Generation] = []
        self._unsent: deque[Heard] = deque()
        self._failure: Exception | None = None
        self._arrived = asyncio.Event()
        self._is_awaited = self.is_closed = False

    def submit(self, batcher: Batcher, requests: Iterable[Request]) -> None:
        """Called in a worker thread, since a grammar takes time to compile. The client may leave meanwhile."""
        self._batcher = batcher
        for index, request in enumerate(requests):
            self._handles.append(self._batcher.submit(request, partial(self._hear, index), self._is_behind))
            if self.is_closed:
                self._cancel()
                return

    async def hear(self) -> list[Heard]:
        """All that has come since the last call, or nothing after a whole tick of silence."""
        since = self.ticks
        while True:
            self._arrived.clear()
            self._is_awaited = True  # before looking, or a piece could slip in unannounced
            if self._unsent or self._failure or self.is_a_tick_past(since):
                break
            await self._arrived.wait()
        if self._failure and not self._unsent:
            raise self._failure
        heard = [self._unsent.popleft() for _ in range(len(self._unsent))]
        self._batcher.wake()
        return heard

    async def is_done_within_a_tick(self, future: asyncio.Future[None]) -> bool:
        since = self.ticks
        future.add_done_callback(lambda _: self._arrived.set())
        while not future.done() and not self.is_a_tick_past(since):
            self._arrived.clear()
            await self._arrived.wait()
        return future.done()

    def tick(self) -> None:
        self.ticks += 1
        self._arrived.set()

    def is_a_tick_past(self, earlier_ticks: int) -> bool:
        """A whole one: the first may come at once."""
        return self.ticks > earlier_ticks + 1

    def interrupt(self, cause: Exception) -> None:
        """Raise `cause` in the request's task, whatever it is waiting for."""
        if self.interruption is None and not self.is_closed:
            self.interruption = cause
            self._scope.reschedule(0)

    def close(self) -> None:
        self.is_closed = True
        self._cancel()

    def _cancel(self) -> None:
        with suppress(IndexError):  # the worker and the loop may both be here
            while handle := self._handles.pop():
                self._batcher.cancel(handle)

    def _is_behind(self) -> bool:
        return len(self._unsent) >= _MOST_UNSENT

    def _hear(self, index: int, event: Event) -> None:
        """On the engine's thread, which every request waits for: it only hands the event over."""
        if isinstance(event, Exception):
            self._failure = self._failure or event
        elif not self._failure:
            self._unsent.append((index, event))
        if self._is_awaited:
            self._is_awaited = False
            self._loop.call_soon_threadsafe(self._arrived.set)
