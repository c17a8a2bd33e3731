"""One HTTP connection. Uvicorn alone would wait for ever on a client that stops sending or reading."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol


class ImpatientConnection(H11Protocol):
    """A request must arrive whole, and a full send buffer must drain, within the keep-alive timeout."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await("request", True)

    def handle_events(self) -> None:
        earlier = self.cycle
        super().handle_events()
        if self.cycle is not earlier:  # a new request gets its own time
            self._await("request", False)
        self._await("request", self.conn.their_state in (h11.IDLE, h11.SEND_BODY))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await("reader", True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._await("reader", False)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for what in list(self._deadlines):
            self._await(what, False)

    def _await(self, what: str, awaited: bool) -> None:
        if awaited and what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(self.config.timeout_keep_alive, self.transport.abort)
        elif not awaited and what in self._deadlines:
            self._deadlines.pop(what).cancel()
