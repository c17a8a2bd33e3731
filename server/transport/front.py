"""The thread that speaks HTTP. It starts before the model loads, so that /health can say so."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import uvicorn

from ...errors import DeviceError
from ..app import build_app
from ..refusals import ApiError, as_api_error
from ..shared import Shared
from .accepting import PatientServer
from .connection import ImpatientConnection
from .listening import is_loopback
from .threads import started_threads

_TICK_SECONDS = 10
_LAST_WORDS_SECONDS = 2


class Front:
    def __init__(self, shared: Shared, listener: socket.socket) -> None:
        self._failure: DeviceError | None = None
        self._shared = shared
        shared.on_device_error = self._fail
        self._server = PatientServer(
            uvicorn.Config(
                build_app(shared, is_loopback(listener)),
                http=ImpatientConnection,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=shared.settings.timeout,
            ),
            listener,
        )
        self._loop = asyncio.new_event_loop()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self._loop.close)
            stack.callback(self._shared.close)
            self.ended = stack.enter_context(started_threads(1, "seamline-http")).submit(self._run)
            """Done once no request is left. It holds the error that stopped the server, if one did."""
            self._started = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._started.close()

    def open(self) -> None:
        """Requests are answered from now on."""
        self._shared.open()
        self._loop.call_soon_threadsafe(self._shared.pool.start_timers)

    def drain(self) -> None:
        """Take no new connection, and give open requests time to finish. Any thread may call it."""
        self._server.should_exit = True
        self._after(self._shared.settings.drain_timeout, self.stop)

    def stop(self, cause: ApiError | None = None) -> None:
        """End open requests now, with a 503. Any thread may call it."""
        cause = cause or ApiError(503, "The server is shutting down. Try again later.", code="shutting_down")
        self._server.should_exit = True
        self._loop.call_soon_threadsafe(self._shared.end, cause)
        self._after(_LAST_WORDS_SECONDS, self._hang_up)

    def _tick(self) -> None:
        self._shared.tick()
        self._loop.call_later(_TICK_SECONDS, self._tick)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._loop.call_later(seconds, action))

    def _fail(self, error: DeviceError) -> None:
        """No later request could succeed, and a supervisor can restart only a process that ends."""
        self._failure = self._failure or error
        self.stop(as_api_error(error))

    def _run(self) -> None:
        self._tick()
        self._loop.run_until_complete(self._server.serve())
        self._loop.run_until_complete(self._shared.pool.stop())
        if self._failure:
            raise self._failure

    def _hang_up(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
