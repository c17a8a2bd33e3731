"""The life of a POST: admitted, read, prepared, generated and sent, for as long as its client stays."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..engine.batching.generation import Piece, Reply
from ..errors import DeviceError
from .bodies import Schema, parse_body, read_body
from .encoding import json_blocks, json_bytes
from .exchange import Exchange, Heard
from .jobs import Job, Json
from .refusals import ApiError
from .service import Service

_CLIENT_LEFT = 499
_LARGE_BODY = 1 << 15
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class Answer(Response):
    """`prepare` runs in a worker thread, and gives either the result or a job for the model."""

    def __init__(self, service: Service, schema: type[Schema], prepare: Callable[[Service, Schema], Job | Json]):
        super().__init__()
        self._service = service
        self._prepare = lambda body: prepare(service, parse_body(body, schema))
        self._started = time.perf_counter()
        self._streaming = False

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
        self._service.metrics.requests.labels(scope["path"], status).inc()
        if status == 200 and result is None:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        elif status == 200 and result:
            await _send_json(result, send)

    async def _work(self, exchange: Exchange, body: bytes, send: Send) -> list[bytes] | None:
        """The blocks of the whole result, or None if it was streamed."""
        in_worker = partial(self._service.in_worker, is_large=len(body) > _LARGE_BODY)
        job = await in_worker(self._prepare, body)
        if not isinstance(job, Job):
            return await in_worker(list, takewhile(lambda _: not exchange.is_closed, json_blocks(job)))
        self._service.reserve(exchange, len(job.choices))
        await in_worker(exchange.submit, [choice.request for choice in job.choices])
        if not job.streams:
            result = []
            for block in json_blocks(await self._gather(job, exchange)):
                result.append(block)
                await asyncio.sleep(0)
            return result
        await self._stream(job, exchange, send)
        return None

    async def _gather(self, job: Job, exchange: Exchange) -> Json:
        replies: dict[int, Reply] = {}
        async for events in self._events(job, exchange, replies):
            for index, event in events:
                if isinstance(event, Piece):
                    job.choices[index].keep(event)
        entries = [choice.whole(replies[index]) for index, choice in enumerate(job.choices)]
        return job.result(entries, [replies[index] for index in sorted(replies)])

    async def _stream(self, job: Job, exchange: Exchange, send: Send) -> None:
        """The status waits for the first token or a long silence, so that an early failure has its own."""
        replies: dict[int, Reply] = {}
        last_sent = exchange.ticks
        chunks = [job.chunk(index, entry) for index, choice in enumerate(job.choices) for entry in choice.opening()]
        async for events in self._events(job, exchange, replies):
            for index, event in events:
                choice = job.choices[index]
                entries = choice.middle(event) if isinstance(event, Piece) else choice.closing(event)
                chunks += [job.chunk(index, entry) for entry in entries]
            if job.streams_usage and len(replies) == len(job.choices):
                chunks.append(job.result([], [replies[index] for index in sorted(replies)]))
            if not self._streaming:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._streaming = True
            if chunks or exchange.is_a_tick_past(last_sent):  # tokens of an unfinished call make no chunk
                body = _server_sent(chunks) or b": waiting\n\n"
                await send({"type": "http.response.body", "body": body, "more_body": True})
                chunks, last_sent = [], exchange.ticks

    async def _events(self, job: Job, exchange: Exchange, replies: dict[int, Reply]) -> AsyncIterator[list[Heard]]:
        """Until `replies` has every choice's."""
        metrics, first = self._service.metrics, True
        while len(replies) < len(job.choices):
            events = await exchange.hear()
            if events and first:
                first = False
                metrics.first_token.observe(time.perf_counter() - self._started)
            replies.update((index, event) for index, event in events if isinstance(event, Reply))
            yield events
        metrics.duration.observe(time.perf_counter() - self._started)

    async def _refuse(self, refusal: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streaming:
            await send({"type": "http.response.body", "body": _server_sent([refusal.body()])})
        else:
            await refusal.response()(scope, receive, send)


async def _send_json(blocks: list[bytes], send: Send) -> None:
    headers = [(b"content-length", b"%d" % sum(map(len, blocks))), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for count, block in enumerate(blocks, 1):
        await send({"type": "http.response.body", "body": block, "more_body": count < len(blocks)})
        await asyncio.sleep(0)  # sending waits only for a reader that is slow


def _server_sent(chunks: Iterable[Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % json_bytes(chunk) for chunk in chunks)
