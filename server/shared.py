"""What requests share: the models, the places in the queue, and the worker threads."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

from ..errors import DeviceError
from .exchange import Exchange
from .jobs import Computation, Computed
from .metrics import Metrics
from .models.pool import Pool
from .protocols.responses.store import Store
from .refusals import ApiError
from .request_log import RequestLog
from .service import Service
from .settings import Entry, Settings
from .transport.line_writer import LineWriter
from .transport.threads import started_threads

Result = TypeVar("Result")

_WORKERS, _LARGE_WORKERS = 4, 2
"""Large requests have workers of their own, so that small ones never wait behind them."""


class Shared:
    """Only the event loop's thread changes it, except in `open` and `close`."""

    def __init__(self, settings: Settings, entries: Sequence[Entry], is_alone: bool) -> None:
        self.settings = settings
        self._lines = LineWriter()
        self.log = RequestLog(self._lines.write)
        self.created = int(time.time())
        self.responses = Store()
        services = (Service(entry, settings, self.responses) for entry in entries)
        self.pool = Pool(services, is_alone, settings.models_max, self._lines.write)
        self.metrics = Metrics(self.pool)
        self._exchanges: set[Exchange] = set()
        self.on_device_error: Callable[[DeviceError], None] = lambda _: None
        self._is_open = False
        self._ending: ApiError | None = None
        self._places = self._free_places = max(entry.options.parallel for entry in entries) + settings.max_queue
        self._threads = ExitStack()

    def check_ready(self) -> None:
        if self._ending is not None:
            raise ApiError(self._ending.status, str(self._ending), code=self._ending.code)
        if not self._is_open:
            raise ApiError(503, "The model is loading. Try again when /health gives 200.", code="model_loading")

    def open(self) -> None:
        self._workers = self._threads.enter_context(started_threads(_WORKERS, "seamline-prepare"))
        self._large_workers = self._threads.enter_context(started_threads(_LARGE_WORKERS, "seamline-large"))
        self._computers = self._threads.enter_context(started_threads(_WORKERS, "seamline-embed"))
        self._large_computers = self._threads.enter_context(started_threads(_LARGE_WORKERS, "seamline-embed-large"))
        self._threads.enter_context(self._lines)
        self.pool.open()
        self._is_open = True

    def close(self) -> None:
        with self._threads:
            self.pool.close()

    def end(self, cause: ApiError) -> None:
        """Open requests and later ones get this error."""
        self._ending = self._ending or cause
        for exchange in self._exchanges:
            exchange.interrupt(self._ending)

    def tick(self) -> None:
        """Proxies close a stream that is silent, as one in the queue is."""
        for exchange in self._exchanges:
            exchange.tick()

    @asynccontextmanager
    async def admission(self) -> AsyncIterator[Exchange]:
        """A request holds its places from before its body is read until its reply is written, which bounds memory."""
        self.check_ready()
        scope = asyncio.timeout(None)
        exchange = Exchange(scope)
        try:
            self.reserve(exchange, 1)
            async with scope:
                self._exchanges.add(exchange)
                yield exchange
        except TimeoutError as error:
            raise exchange.interruption or error from None
        finally:
            self._exchanges.discard(exchange)
            self._free_places += exchange.places
            exchange.close()

    def reserve(self, exchange: Exchange, places: int) -> None:
        if places > self._places:
            message = f"The request asks for {places} choices, and the server holds {self._places}. Lower n."
            raise ApiError(400, message, code="invalid_value", param="n")
        if places - exchange.places > self._free_places:
            message = f"The queue of {self.settings.max_queue} is full. Try again soon, or raise --max-queue."
            raise ApiError(429, message, code="queue_full")
        self._free_places -= places - exchange.places
        exchange.places = places

    async def in_worker(self, function: Callable[..., Result], *arguments: Any, is_large: bool = False) -> Result:
        """For work that grows with the request: parsing, templates, tokenizing and grammars."""
        workers = self._large_workers if is_large else self._workers
        return await asyncio.get_running_loop().run_in_executor(workers, function, *arguments)

    async def computed(self, computation: Computation, exchange: Exchange, is_large: bool) -> Computed:
        """It may take minutes, so it has none of the workers that every request needs."""

        def stop_if_closed(_: int) -> None:
            if exchange.is_closed:
                raise asyncio.CancelledError

        threads = self._large_computers if is_large else self._computers
        return await asyncio.get_running_loop().run_in_executor(threads, computation.compute, stop_if_closed)

    def body_mib(self) -> int:
        """A body is read before it is known which model it is for."""
        return self.settings.body_mib(any(each.service.may_see for each in self.pool.residents.values()))
