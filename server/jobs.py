"""What chat and text completion have in common: choices, the envelope around them, and usage."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..engine.batching.generation import Piece, Reply, Request
from ..engine.chat_turn import TokenLogprobs
from .encoding import LongList, inside
from .schemas import GenerationFields

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(ABC):
    """Turns one reply into the entries of `choices`, less their index. It is either streamed or asked for whole."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._kept: dict[str, list[bytes]] = {}

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def middle(self, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def closing(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def whole(self, reply: Reply) -> Json: ...

    @abstractmethod
    def logprobs_of(self, tokens: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        """It is called with each token once, in order."""

    def keep(self, piece: Piece) -> None:
        """For `whole`. Logprobs are encoded as they come: all of them could be millions of objects."""
        for name, items in (self._logprobs(piece) or {}).items():
            self._kept.setdefault(name, []).append(inside(items))

    def _logprobs(self, piece: Piece) -> dict[str, list[Any]] | None:
        return None if self.request.top_logprobs is None else self.logprobs_of(piece.logprobs)

    def _kept_logprobs(self) -> Json | None:
        if self.request.top_logprobs is None:
            return None
        return {name: LongList(self._kept.get(name, ())) for name in self.logprobs_of(())}


class Job:
    def __init__(self, id_prefix: str, kind: str, model: str, fields: GenerationFields, choices: list[Choice]) -> None:
        self.choices, self.streams = choices, fields.stream
        self.streams_usage = bool(fields.stream_options.include_usage)
        self._choices_per_prompt = fields.n
        identity = f"{id_prefix}-{secrets.token_hex(12)}"
        self._envelope = {"id": identity, "object": kind, "created": int(time.time()), "model": model}

    def chunk(self, index: int, entry: Json) -> Json:
        chunk = {**self._envelope, "choices": [{"index": index, **entry}]}
        return chunk | {"usage": None} if self.streams_usage else chunk

    def result(self, entries: Sequence[Json], replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        step = self._choices_per_prompt
        groups = [replies[start : start + step] for start in range(0, len(replies), step)]
        prompt = sum(group[0].prompt_tokens for group in groups)
        completion = sum(len(reply.tokens) for reply in replies)
        cached = sum(min(reply.cached_tokens for reply in group) for group in groups)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        choices = [{"index": index, **entry} for index, entry in enumerate(entries)]
        return {**self._envelope, "choices": choices, "usage": usage}


def repeated(request: Request, count: int) -> Iterator[Request]:
    """With one seed for all, the choices would be equal."""
    seed = request.sampling.seed
    for index in range(count):
        yield request if seed is None else replace(request, sampling=replace(request.sampling, seed=seed + index))


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
