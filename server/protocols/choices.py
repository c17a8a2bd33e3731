"""What chat and text completion have in common: choices, the envelope around them, and usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...engine.batching.generation import Piece, Reply, Request
from ...engine.chat_turn import TokenLogprobs
from ..encoding import Json, LongList, inside
from ..fields.schemas import GenerationFields
from ..jobs import Job, new_id, timings_json
from ..refusals import ApiError
from ..settings import MOST_CHOICES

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


class ChoicesJob(Job):
    def __init__(self, id_prefix: str, kind: str, model: str, fields: GenerationFields, choices: list[Choice]) -> None:
        super().__init__([choice.request for choice in choices], fields.stream)
        self._choices, self._choices_per_prompt = choices, fields.n
        self._streams_usage, self._times_each = bool(fields.stream_options.include_usage), fields.timings_per_token
        self._envelope = {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}

    def opening(self) -> list[Json]:
        return [self._chunk(index, entry) for index, choice in enumerate(self._choices) for entry in choice.opening()]

    def events(self, index: int, heard: Piece | Reply) -> list[Json]:
        if isinstance(heard, Piece):
            timings = {"timings": timings_json(heard.timings)} if self._times_each else {}
            return [self._chunk(index, entry) | timings for entry in self._choices[index].middle(heard)]
        *rest, last = (self._chunk(index, entry) for entry in self._choices[index].closing(heard))
        return [*rest, last | {"timings": timings_json(heard._notes.timings)}]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        return [self._result([], replies)] if self._streams_usage else []

    def keep(self, index: int, piece: Piece) -> None:
        self._choices[index].keep(piece)

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._result(
            [choice.whole(reply) for choice, reply in zip(self._choices, replies, strict=True)], replies
        )

    def _chunk(self, index: int, entry: Json) -> Json:
        chunk = {**self._envelope, "choices": [{"index": index, **entry}]}
        return chunk | {"usage": None} if self._streams_usage else chunk

    def _result(self, entries: Sequence[Json], replies: Sequence[Reply]) -> Json:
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
        return {
            **self._envelope,
            "choices": choices,
            "usage": usage,
            "timings": timings_json(replies[0]._notes.timings),
        }


def check_choices(prompts: int, each: int) -> None:
    if prompts * each > MOST_CHOICES:
        message = f"{prompts} prompts with n = {each} make more than {MOST_CHOICES} choices. Send fewer."
        raise ApiError(400, message, code="invalid_value", param="prompt")


def repeated(request: Request, count: int) -> Iterator[Request]:
    """With one seed for all, the choices would be equal."""
    seed = request.sampling.seed
    for index in range(count):
        yield request if seed is None else replace(request, sampling=replace(request.sampling, seed=seed + index))


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
