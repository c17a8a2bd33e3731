"""What a protocol gives the server: requests for the engine, and the way to tell their replies."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..engine.batching.generation import Piece, Reply, Request, Timings
from .encoding import Json
from .refusals import ApiError


class Job(ABC):
    """A stream calls `opening`, `events` and `closing`. A whole reply calls `keep` and `whole`.

    All run on the event loop, which every request waits for.
    """

    def __init__(self, requests: Sequence[Request], streams: bool) -> None:
        self.requests, self.streams = requests, streams

    def opening(self) -> list[Json]:
        return []

    @abstractmethod
    def events(self, index: int, heard: Piece | Reply) -> list[Json]:
        """For each piece of the request with this index, and then for its reply."""

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        return []

    def waiting(self) -> list[Json]:
        """For a stream that has long been silent, in place of the protocol's comment."""
        return []

    def failure(self, error: ApiError) -> list[Json] | None:
        """The last events of a stream that fails, if they are not the protocol's usual error."""
        return None

    def keep(self, index: int, piece: Piece) -> None:
        return

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]: ...


class Computed(NamedTuple):
    result: Json | list[Json]
    texts: int
    tokens: int


class Computation(NamedTuple):
    """Work for the model that has no replies. It runs in a thread, and calls its argument between steps."""

    compute: Callable[[Callable[[int], object]], Computed]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timings_json(timings: Timings) -> Json:
    """In llama.cpp's shape. The first token comes from the prompt's step, so the reply's rate leaves it out."""
    result: Json = {"cache_n": timings.cached_tokens}
    for name, count, timed, seconds in (
        ("prompt", timings.computed_tokens, timings.computed_tokens, timings.prompt_seconds),
        ("predicted", timings.sampled_tokens, timings.sampled_tokens - 1, timings.reply_seconds),
    ):
        rate = timed / seconds if seconds else 0.0
        result |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds}
        result |= {f"{name}_per_token_ms": rate and 1000 / rate, f"{name}_per_second": rate}
    return result
