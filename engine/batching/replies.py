"""Waiting for replies in the caller's thread: all at once, or piece by piece."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..chat_turn import ReplyParser
from .batcher import Batcher
from .generation import Event, Generation, Piece, Reply, Request

_MOST_UNREAD = 16
"""Other callers' steps take a stream this many tokens ahead of its reader, and no further."""


class Call(NamedTuple):
    request: Request
    parser: ReplyParser | None = None
    """Parts the reply's content from its reasoning and tool calls."""


def await_replies(batcher: Batcher, calls: Sequence[Call]) -> list[Reply]:
    """The first failure is raised, and ends the others."""
    replies: dict[int, Reply] = {}
    failures: list[Exception] = []
    unfinished: dict[int, Generation] = {}

    def listen(index: int, event: Event) -> None:
        if isinstance(event, Reply):
            replies[index] = event
            unfinished.pop(index, None)  # its sampler holds arrays as long as the vocabulary
        elif isinstance(event, Exception):
            failures.append(event)

    try:
        for index, call in enumerate(calls):
            unfinished[index] = batcher.submit(call.request, partial(listen, index))
        batcher.drive(lambda: failures or len(replies) == len(calls))
    finally:
        for generation in list(unfinished.values()):
            batcher.cancel(generation)
    if failures:
        raise failures[0]
    return [_parsed(replies[index], call.parser) for index, call in enumerate(calls)]


def _parsed(reply: Reply, parser: ReplyParser | None) -> Reply:
    if parser is None:
        return reply
    parser.push(reply.text)
    parser.finish()
    whole = parser.whole()
    return replace(
        reply,
        text=whole.content,
        finish_reason=parser.finish_reason(reply.finish_reason),
        tool_calls=[call.to_dict() for call in whole.tool_calls],
        reasoning_content=whole.reasoning_content,
    )


class ReplyStream:
    """An iterator over the pieces of a reply's text. Closing it or dropping it cancels the request."""

    def __init__(self, batcher: Batcher, call: Call) -> None:
        self._batcher, self._parser = batcher, call.parser
        self._events = events = deque[Event]()
        self._tokens: list[int] = []
        self._asked = asked = [False]
        # The batcher holds these two functions, so they must not hold the stream.
        self._generation = batcher.submit(
            call.request, events.append, lambda: len(events) >= _MOST_UNREAD or not asked[0]
        )
        self._texts: list[str] = []
        self._finish_reason = "length"

    def __iter__(self) -> "ReplyStream":
        return self

    def __next__(self) -> str:
        self._asked[0] = True
        try:
            while True:
                self._batcher.drive(self._has_news)
                if self._generation.cancelled:
                    raise StopIteration
                if text := self._read(self._events.popleft()):
                    self._texts.append(text)
                    return text
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._batcher.cancel(self._generation)

    def __del__(self) -> None:
        if hasattr(self, "_generation") and not self._generation.cancelled:  # a refused request has none
            self.close()

    def reply(self) -> Reply:
        """What has been read so far."""
        counts = self._generation.prompt_tokens, self._generation.cached_tokens or 0
        return Reply("".join(self._texts), self._tokens.copy(), self._finish_reason, *counts)

    def _has_news(self) -> bool:
        return bool(self._events) or self._generation.cancelled

    def _read(self, event: Event) -> str:
        if isinstance(event, Piece):
            self._tokens += event.tokens
            return self._parser.push(event.text).content if self._parser else event.text
        if isinstance(event, Exception):
            raise event
        self._finish_reason = event.finish_reason
        self.close()
        return self._parser.finish().content if self._parser else ""
