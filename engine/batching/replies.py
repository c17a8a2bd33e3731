"""Waiting for replies in the caller's thread: all at once, or piece by piece."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from ..chat_turn import ReplyParser
from .batcher import Batcher
from .generation import Caller, Event, Piece, Reply, Request

_MOST_UNREAD = 16
"""A stream runs this many tokens ahead of its reader, and no further."""


class Call(NamedTuple):
    request: Request
    parser: ReplyParser | None = None
    """Parts the reply's content from its reasoning and tool calls."""
    reasoning_in: Callable[[list[int]], str] | None = None
    """Finds the reasoning in the tokens of a reply whose text keeps it."""


def await_replies(batcher: Batcher, calls: Sequence[Call]) -> list[Reply]:
    """The first failure is raised, and ends the others."""
    replies: dict[int, Reply] = {}
    caller, outcomes = Caller(), SimpleQueue[tuple[int, Reply | Exception]]()

    def listen(index: int, event: Event) -> None:
        if not isinstance(event, Piece):
            outcomes.put((index, event))

    try:
        batcher.start([batcher.prepare(call.request, partial(listen, n), caller) for n, call in enumerate(calls)])
        while len(replies) < len(calls):
            index, outcome = batcher.receive(outcomes)
            if isinstance(outcome, Exception):
                raise outcome
            replies[index] = outcome
    except BaseException:
        caller.has_left = True
        batcher.drop_cancelled()
        raise
    return [_parsed(replies[index], call) for index, call in enumerate(calls)]


def _parsed(reply: Reply, call: Call) -> Reply:
    if call.reasoning_in and (reasoning := call.reasoning_in(reply.tokens)):
        return replace(reply, reasoning_content=reasoning, _text_has_reasoning=True)
    if (parser := call.parser) is None:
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
        self._events = events = SimpleQueue[Event | None]()
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._finish_reason = "length"
        # The step thread holds the caller, so that must not hold the stream.
        self._caller = Caller(lambda: events.qsize() >= _MOST_UNREAD)
        self._generation = batcher.prepare(call.request, events.put, self._caller)
        self._has_begun = False

    def __iter__(self) -> "ReplyStream":
        return self

    def __next__(self) -> str:
        try:
            if not self._has_begun:
                self._has_begun = True
                self._batcher.start([self._generation])
            while not self._caller.has_left:
                self._batcher.check_open()
                self._batcher.wake()  # it may have paused
                event = self._batcher.receive(self._events)
                if event is not None and (text := self._read(event)):
                    self._texts.append(text)
                    return text
        except BaseException:
            self._caller.has_left = True
            self._batcher.drop_cancelled()
            raise
        raise StopIteration

    def close(self) -> None:
        self._batcher.cancel(self._generation)
        self._events.put(None)  # another thread may be reading

    def __del__(self) -> None:
        if getattr(self, "_has_begun", False) and not self._caller.has_left:  # a refused request has no such field
            self.close()

    def reply(self) -> Reply:
        """What has been read so far."""
        counts = self._generation.prompt_tokens, self._generation.cached_tokens or 0
        return Reply("".join(self._texts), self._tokens.copy(), self._finish_reason, *counts)

    def _read(self, event: Event) -> str:
        if isinstance(event, Piece):
            self._tokens += event.tokens
            return self._parser.push(event.text).content if self._parser else event.text
        if isinstance(event, Exception):
            raise event
        self._finish_reason = event.finish_reason
        self._caller.has_left = True
        return self._parser.finish().content if self._parser else ""
