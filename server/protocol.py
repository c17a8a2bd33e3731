"""How a protocol writes errors and the events of a stream."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import Response

from .encoding import Json, json_bytes
from .refusals import ApiError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Protocol:
    error_body: Callable[[ApiError], Json] = ApiError.body
    names_events: bool = False
    """Whether an event's `type` is also its name."""
    last_words: bytes = b""
    """They end a stream that did not fail."""
    keep_alive: bytes = b": waiting\n\n"

    def refusal(self, error: ApiError) -> Response:
        body = json_bytes(self.error_body(error))
        return Response(body, error.status, _HEADERS.get(error.status), "application/json")

    def server_sent(self, events: list[Json]) -> bytes:
        return b"".join(
            b"%bdata: %b\n\n" % (f"event: {event['type']}\n".encode() if self.names_events else b"", json_bytes(event))
            for event in events
        )


OPENAI = Protocol(last_words=b"data: [DONE]\n\n")
