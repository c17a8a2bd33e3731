"""The life of a POST: admitted, read, prepared, generated and sent, for as long as its client stays."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Generic

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..engine.batching.generation import Piece, Reply, Timings
from ..engine.llm import batcher_of
from ..errors import DeviceError
from .encoding import Json, json_blocks
from .exchange import Exchange, Heard
from .fields.bodies import Schema, parse_body, read_body, refuse_ignored
from .jobs import Computation, Job
from .models.abilities import GENERATION
from .models.keep_alive import seconds_of
from .protocol import OPENAI, Protocol
from .refusals import ApiError, as_api_error
from .request_log import TextCounts
from .service import Service
from .shared import Shared

IGNORED_HEADER = "x-seamline-ignored"

_CLIENT_LEFT = 499
_LARGE_BODY = 1 << 15
_MANY = 64
"""The result for more texts is large, however short they are."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


@dataclass(frozen=True)
class Route(Generic[Schema]):
    schema: type[Schema]
    prepare: Callable[[Service, Schema], Job | Computation | Json]
    """It runs in a worker thread, and gives either the result or work for the model."""
    protocol: Protocol = OPENAI
    may_stream: bool = True
    purpose: str | None = GENERATION
    """What the model must be for."""


class Answer(Response, Generic[Schema]):
    def __init__(self, shared: Shared, path: str, route: Route[Schema]):
        super().__init__()
        self._shared, self._path, self._route, self._protocol = shared, path, route, route.protocol
        self._started = time.perf_counter()
        self._headers_to_add: list[tuple[bytes, bytes]] = []
        self._service: Service | None = None
        self._has_begun = False
        self._streamed: Job | None = None
        self._timings: dict[int, Timings] = {}
        self._first_token: float | None = None
        self._near_miss: int | None = None
        self._texts: TextCounts | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, result = 200, None
        try:
            async with self._shared.admission() as exchange:
                body = await read_body(Request(scope, receive), self._shared.body_mib())
                # After the body, the only message that can come is that the client has left.
                leaving = asyncio.ensure_future(receive())
                leaving.add_done_callback(lambda _: exchange.interrupt(ClientDisconnect()))
                try:
                    result = await self._work(exchange, body, send)
                finally:
                    leaving.cancel()
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = self._service.refusal_for(error) if self._service else as_api_error(error)
            status = refusal.status
            if isinstance(error, DeviceError):
                self._shared.on_device_error(error)
            await self._refuse(refusal, scope, receive, send)
        self._shared.metrics.requests.labels(self._path, status).inc()
        timings = [self._timings[index] for index in sorted(self._timings)]
        model = self._service.name if self._service and not self._shared.pool.is_alone else None
        self._shared.log.request(self._path, status, timings, self._first_token, self._near_miss, model, self._texts)
        if status == 200 and result is None:
            await send({"type": "http.response.body", "body": self._protocol.last_words})
        elif status == 200 and result:
            await self._send_json(result, send)

    def _prepare(self, service: Service, fields: Schema) -> tuple[Job | Computation | Json, list[str]]:
        job = self._route.prepare(service, fields)
        if service.entry.options.strict:
            refuse_ignored(fields)
        if isinstance(job, Job) and job.requests[0].reuses_prefix and not job.requests[0].scores_prompt:
            self._near_miss = self._shared.log.near_miss(job.requests[0].prompt)
        return job, fields.ignored

    async def _work(self, exchange: Exchange, body: bytes, send: Send) -> list[bytes] | None:
        """The blocks of the whole result, or None if it was streamed."""
        pool, is_large = self._shared.pool, len(body) > _LARGE_BODY
        fields = await self._shared.in_worker(parse_body, body, self._route.schema, is_large=is_large)
        resident = pool.named(getattr(fields, "model", None))
        self._service, keep_alive = resident.service, getattr(fields, "keep_alive", None)
        idle_seconds = seconds_of(keep_alive) if pool.unloads and keep_alive is not None else None

        async def wait(loaded: asyncio.Future[None]) -> None:
            while not await exchange.is_done_within_a_tick(loaded):
                if self._route.may_stream and getattr(fields, "stream", False):
                    await self._begin_stream(send)
                    await send({"type": "http.response.body", "body": self._protocol.keep_alive, "more_body": True})

        self._check_purpose(resident.service)  # if it is known, no model is loaded for nothing
        async with pool.holding(resident, wait):
            self._check_purpose(resident.service)
            if keep_alive is not None:
                resident.idle_seconds = idle_seconds
            return await self._run(resident.service, fields, exchange, send, is_large)

    def _check_purpose(self, service: Service) -> None:
        if self._route.purpose and service.abilities:
            service.abilities.check(service.name, self._route.purpose, is_alone=self._shared.pool.is_alone)

    async def _run(
        self, service: Service, fields: Schema, exchange: Exchange, send: Send, is_large: bool
    ) -> list[bytes] | None:
        in_worker = partial(self._shared.in_worker, is_large=is_large)
        job, ignored = await in_worker(self._prepare, service, fields)
        if ignored:
            names = self._shared.log.ignored(self._path, ignored)
            self._headers_to_add.append((IGNORED_HEADER.encode(), names.encode()))
        if not isinstance(job, Job):
            whole = await self._compute(job, exchange, is_large) if isinstance(job, Computation) else job
            blocks = takewhile(lambda _: not exchange.is_closed, json_blocks(whole))
            return await in_worker(list, blocks, is_large=is_large or bool(self._texts and self._texts.texts > _MANY))
        self._shared.reserve(exchange, len(job.requests))
        await in_worker(lambda: exchange.submit(batcher_of(service.llm), job.requests))  # which may load a model
        if not job.streams:
            result = []
            for block in json_blocks(await self._gather(job, exchange)):
                result.append(block)
                await asyncio.sleep(0)
            return result
        await self._stream(job, exchange, send)
        return None

    async def _compute(self, computation: Computation, exchange: Exchange, is_large: bool) -> Json | list[Json]:
        started = time.perf_counter()
        result, texts, tokens = await self._shared.computed(computation, exchange, is_large)
        self._texts = TextCounts(texts, tokens, time.perf_counter() - started)
        self._shared.metrics.embedded_tokens.inc(tokens)
        self._shared.metrics.duration.observe(time.perf_counter() - self._started)
        return result

    async def _gather(self, job: Job, exchange: Exchange) -> Json | list[Json]:
        replies: dict[int, Reply] = {}
        async for heard in self._heard(job, exchange, replies):
            for index, each in heard:
                if isinstance(each, Piece):
                    job.keep(index, each)
        return job.whole([replies[index] for index in sorted(replies)])

    async def _stream(self, job: Job, exchange: Exchange, send: Send) -> None:
        """The status waits for the first token or a long silence, so that an early failure has its own."""
        replies: dict[int, Reply] = {}
        last_sent, events = exchange.ticks, job.opening()
        async for heard in self._heard(job, exchange, replies):
            events += [event for index, each in heard for event in job.events(index, each)]
            if len(replies) == len(job.requests):
                events += job.closing([replies[index] for index in sorted(replies)])
            await self._begin_stream(send)
            self._streamed = job
            if events or exchange.is_a_tick_past(last_sent):  # tokens of an unfinished call may make no event
                body = self._protocol.server_sent(events or job.waiting()) or self._protocol.keep_alive
                await send({"type": "http.response.body", "body": body, "more_body": True})
                events, last_sent = [], exchange.ticks

    async def _begin_stream(self, send: Send) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = _STREAM_HEADERS + self._headers_to_add
            await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _heard(self, job: Job, exchange: Exchange, replies: dict[int, Reply]) -> AsyncIterator[list[Heard]]:
        """Until `replies` has every request's."""
        metrics = self._shared.metrics
        while len(replies) < len(job.requests):
            heard = await exchange.hear()
            if heard and self._first_token is None:
                self._first_token = time.perf_counter() - self._started
                metrics.first_token.observe(self._first_token)
            for index, each in heard:
                if isinstance(each, Reply):
                    replies[index] = each
                self._timings[index] = each._notes.timings if isinstance(each, Reply) else each.timings
            yield heard
        metrics.duration.observe(time.perf_counter() - self._started)

    async def _refuse(self, refusal: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._has_begun:
            usual = {"type": "error"} if self._protocol.names_events else {}
            events = (self._streamed and self._streamed.failure(refusal)) or [
                usual | self._protocol.error_body(refusal)
            ]
            await send({"type": "http.response.body", "body": self._protocol.server_sent(events)})
        else:
            await self._protocol.refusal(refusal)(scope, receive, send)

    async def _send_json(self, blocks: list[bytes], send: Send) -> None:
        headers = [(b"content-length", b"%d" % sum(map(len, blocks))), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers + self._headers_to_add})
        for count, block in enumerate(blocks, 1):
            await send({"type": "http.response.body", "body": block, "more_body": count < len(blocks)})
            await asyncio.sleep(0)  # sending waits only for a reader that is slow
