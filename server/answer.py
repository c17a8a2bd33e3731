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
from ..errors import DeviceError
from .encoding import Json, json_blocks
from .exchange import Exchange, Heard
from .fields.bodies import Schema, parse_body, read_body, refuse_ignored
from .jobs import Job
from .protocol import OPENAI, Protocol
from .refusals import ApiError
from .service import Service

IGNORED_HEADER = "x-seamline-ignored"

_CLIENT_LEFT = 499
_LARGE_BODY = 1 << 15
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


@dataclass(frozen=True)
class Route(Generic[Schema]):
    schema: type[Schema]
    prepare: Callable[[Service, Schema], Job | Json]
    """It runs in a worker thread, and gives either the result or a job for the model."""
    protocol: Protocol = OPENAI


class Answer(Response, Generic[Schema]):
    def __init__(self, service: Service, path: str, route: Route[Schema]):
        super().__init__()
        self._service, self._path, self._route, self._protocol = service, path, route, route.protocol
        self._started = time.perf_counter()
        self._headers_to_add: list[tuple[bytes, bytes]] = []
        self._streamed: Job | None = None
        self._timings: dict[int, Timings] = {}
        self._first_token: float | None = None
        self._near_miss: int | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, result = 200, None
        try:
            async with self._service.admission() as exchange:
                body = await read_body(Request(scope, receive), self._service.settings.max_body_mib)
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
            refusal = self._service.refusal_for(error)
            status = refusal.status
            if isinstance(error, DeviceError):
                self._service.on_device_error(error)
            await self._refuse(refusal, scope, receive, send)
        self._service.metrics.requests.labels(self._path, status).inc()
        timings = [self._timings[index] for index in sorted(self._timings)]
        self._service.log.request(self._path, status, timings, self._first_token, self._near_miss)
        if status == 200 and result is None:
            await send({"type": "http.response.body", "body": self._protocol.last_words})
        elif status == 200 and result:
            await self._send_json(result, send)

    def _prepare(self, body: bytes) -> tuple[Job | Json, list[str]]:
        fields = parse_body(body, self._route.schema)
        job = self._route.prepare(self._service, fields)
        if self._service.is_strict:
            refuse_ignored(fields)
        if isinstance(job, Job) and job.requests[0].reuses_prefix and not job.requests[0].scores_prompt:
            self._near_miss = self._service.log.near_miss(job.requests[0].prompt)
        return job, fields.ignored

    async def _work(self, exchange: Exchange, body: bytes, send: Send) -> list[bytes] | None:
        """The blocks of the whole result, or None if it was streamed."""
        in_worker = partial(self._service.in_worker, is_large=len(body) > _LARGE_BODY)
        job, ignored = await in_worker(self._prepare, body)
        if ignored:
            names = self._service.log.ignored(self._path, ignored)
            self._headers_to_add.append((IGNORED_HEADER.encode(), names.encode()))
        if not isinstance(job, Job):
            return await in_worker(list, takewhile(lambda _: not exchange.is_closed, json_blocks(job)))
        self._service.reserve(exchange, len(job.requests))
        await in_worker(exchange.submit, job.requests)
        if not job.streams:
            result = []
            for block in json_blocks(await self._gather(job, exchange)):
                result.append(block)
                await asyncio.sleep(0)
            return result
        await self._stream(job, exchange, send)
        return None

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
            if not self._streamed:
                headers = _STREAM_HEADERS + self._headers_to_add
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._streamed = job
            if events or exchange.is_a_tick_past(last_sent):  # tokens of an unfinished call may make no event
                body = self._protocol.server_sent(events or job.waiting()) or self._protocol.keep_alive
                await send({"type": "http.response.body", "body": body, "more_body": True})
                events, last_sent = [], exchange.ticks

    async def _heard(self, job: Job, exchange: Exchange, replies: dict[int, Reply]) -> AsyncIterator[list[Heard]]:
        """Until `replies` has every request's."""
        metrics = self._service.metrics
        while len(replies) < len(job.requests):
            heard = await exchange.hear()
            if heard and self._first_token is None:
                self._first_token = time.perf_counter() - self._started
                metrics.first_token.observe(self._first_token)
            for index, each in heard:
                if isinstance(each, Reply):
                    replies[index] = each
                self._timings[index] = each._timings if isinstance(each, Reply) else each.timings
            yield heard
        metrics.duration.observe(time.perf_counter() - self._started)

    async def _refuse(self, refusal: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streamed:
            events = self._streamed.failure(refusal) or [self._protocol.error_body(refusal)]
            await send({"type": "http.response.body", "body": self._protocol.server_sent(events)})
        else:
            await self._protocol.refusal(refusal)(scope, receive, send)

    async def _send_json(self, blocks: list[bytes], send: Send) -> None:
        headers = [(b"content-length", b"%d" % sum(map(len, blocks))), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers + self._headers_to_add})
        for count, block in enumerate(blocks, 1):
            await send({"type": "http.response.body", "body": block, "more_body": count < len(blocks)})
            await asyncio.sleep(0)  # sending waits only for a reader that is slow
