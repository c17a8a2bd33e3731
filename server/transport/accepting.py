"""Taking connections. Asyncio's own way spins and floods the log once the process has no descriptors left."""

import asyncio
import socket
from contextlib import ExitStack, suppress

import uvicorn

from ..refusals import log
from .connection import ImpatientConnection

_SPARE_DESCRIPTORS = 8
"""Requests need some too, to import a module or to read the process's metrics."""
_RETRY_SECONDS = 0.05


class PatientServer(uvicorn.Server):
    """Connections that it cannot take yet wait in the listener's backlog."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listener.setblocking(False)
        self._listener.listen(self.config.backlog)
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Timers run after ready sockets. Otherwise asyncio might accept for a future that is cancelled, and log that.
        asyncio.get_running_loop().call_later(0, self._accepting.cancel)
        await asyncio.wait([self._accepting])
        await super().shutdown([self._listener])

    async def _accept(self) -> None:
        loop, has_told = asyncio.get_running_loop(), False
        while True:
            try:
                with ExitStack() as spares:
                    for _ in range(_SPARE_DESCRIPTORS):
                        spares.enter_context(self._listener.dup())
                connection, _ = await loop.sock_accept(self._listener)
            except ConnectionError:  # its client has left already
                continue
            except OSError as error:
                if not has_told:
                    log.warning("New connections wait until others close (%s). Raise `ulimit -n`.", error.strerror)
                has_told = True
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                with suppress(OSError):
                    await loop.connect_accepted_socket(self._new_connection, connection)

    def _new_connection(self) -> ImpatientConnection:
        return ImpatientConnection(self.config, self.server_state, self.lifespan.state)
