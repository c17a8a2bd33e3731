"""What requests share: the model once it is loaded, the places in the queue, and the worker threads."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

from ..engine.chat_turn import Sampling
from ..engine.llm import LLM, batcher_of, sampling_for
from ..errors import DeviceError
from ..options import Options
from .exchange import Exchange
from .fields.schemas import GenerationFields
from .metrics import Metrics
from .protocols.responses.store import Store
from .refusals import ApiError, as_api_error
from .request_log import RequestLog
from .settings import Settings
from .transport.line_writer import LineWriter
from .transport.threads import started_threads

Result = TypeVar("Result")

_WORKERS, _LARGE_WORKERS = 4, 2
"""Large requests have workers of their own, so that small ones never wait behind them."""


class Service:
    """Only the event loop's thread changes it, except in `open` and `close`."""

    def __init__(
        self, name: str, settings: Settings, options: Options, sampling: Mapping[str, Any], thinking: Mapping[str, Any]
    ) -> None:
        """`sampling` and `thinking` are keywords of `chat`."""
        self.name, self.settings, self._sampling, self.thinking = name, settings, sampling, thinking
        self.is_strict, self.parallel = options.strict, options.parallel
        self._lines = LineWriter()
        self.log = RequestLog(self._lines.write)
        self.created = int(time.time())
        self.metrics = Metrics()
        self.responses = Store()
        self._exchanges: set[Exchange] = set()
        self.on_device_error: Callable[[DeviceError], None] = lambda _: None
        self._llm: LLM | None = None
        self._ending: ApiError | None = None
        self._places = self._free_places = options.parallel + settings.max_queue
        self._threads = ExitStack()

    @property
    def llm(self) -> LLM:
        return self.check_ready()

    def check_ready(self) -> LLM:
        if self._ending is not None:
            raise ApiError(self._ending.status, str(self._ending), code=self._ending.code)
        if self._llm is None:
            raise ApiError(503, "The model is loading. Try again when /health gives 200.", code="model_loading")
        return self._llm

    def open(self, llm: LLM) -> None:
        self._workers = self._threads.enter_context(started_threads(_WORKERS, "seamline-prepare"))
        self._large_workers = self._threads.enter_context(started_threads(_LARGE_WORKERS, "seamline-large"))
        self._threads.enter_context(self._lines)
        self.metrics.watch(batcher_of(llm))
        self._llm = llm

    def close(self) -> None:
        self._threads.close()

    def sampling(self, fields: GenerationFields) -> Sampling:
        """The request's values, over the server's, over the model's."""
        return sampling_for(self.llm, {**self._sampling, **fields.sampling()})

    def refusal_for(self, error: Exception) -> ApiError:
        """The engine's messages name the model's file, whose folders are not for clients to know."""
        refusal = as_api_error(error)
        if self._llm is None or os.sep not in (path := self._llm.tokenizer._name):
            return refusal
        return ApiError(refusal.status, str(refusal).replace(path, self.name), code=refusal.code, param=refusal.param)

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
        scope = asyncio.timeout(None)
        exchange = Exchange(batcher_of(self.llm), scope)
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
