"""Reading a reply while it is written: as pieces of text, or as events."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

from ..chat_turn import Delta, TokenLogprobs
from .batcher import Batcher
from .events import ReplyEvent, events_of
from .generation import Caller, Event, Listener, Piece, Reply
from .replies import Call, finished

Item = TypeVar("Item")

_MOST_UNREAD = 16
"""A stream runs this many tokens ahead of its reader, and no further."""


class Stream(Generic[Item]):
    """An iterator whose request starts when it is first read. Closing it or dropping it cancels the request."""

    def __init__(self, batcher: Batcher, call: Call, notify: Callable[[], object] | None = None) -> None:
        """`notify` is called on the step thread whenever there may be more to read."""
        self._batcher, self._call = batcher, call
        self._events = events = SimpleQueue[Event | None]()
        self._items: deque[Item] = deque()
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._texts: list[str] = []
        self._finish_reason = "length"
        # The step thread holds the caller and the listener, so they must not hold the stream.
        self._caller = Caller(lambda: events.qsize() >= _MOST_UNREAD)
        listener: Listener = partial(_put_and_notify, events, notify) if notify else events.put
        self._generation = batcher.prepare(call.request, listener, self._caller)
        self._has_begun = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if (item := self.poll(None)) is None:
            raise StopIteration
        return item

    def poll(self, seconds: float | None) -> Item | None:
        """The next item. None at the end, or when no token has come for so long."""
        try:
            if not self._has_begun:
                self._has_begun = True
                self._batcher.start([self._generation])
            while not (self._items or self._caller.has_left):
                self._batcher.check_open()
                self._batcher.wake()  # it may have paused
                try:
                    event = self._batcher.receive(self._events) if seconds is None else self._events.get(True, seconds)
                except Empty:
                    return None
                if event is not None:
                    self._read(event)
            return self._items.popleft() if self._items else None
        except BaseException:
            self._caller.has_left = True
            self._batcher.drop_cancelled()
            self._items.clear()
            raise

    @property
    def is_over(self) -> bool:
        return self._caller.has_left and not self._items

    def close(self) -> None:
        self._batcher.cancel(self._generation)
        self._items = deque()
        self._events.put(None)  # another thread may be reading

    def __del__(self) -> None:
        if getattr(self, "_has_begun", False) and not self._caller.has_left:  # a refused request has no such field
            self.close()

    def reply(self) -> Reply:
        """What has been read so far."""
        counts = self._generation.prompt_tokens, self._generation.cached_tokens or 0
        return Reply("".join(self._texts), self._tokens.copy(), self._finish_reason, *counts)

    def message(self) -> dict[str, Any]:
        """Of a chat: what has been read so far, with the thinking apart from the content."""
        parser, parts_in = self._call.parser, self._call.parts_in
        parts = parser.whole() if parser else parts_in(self._tokens) if parts_in else Delta("".join(self._texts))
        return parts.to_message()

    def prefill(self) -> tuple[int, int]:
        """Of the prompt's tokens that were not in the cache: how many are computed, and how many there are."""
        generation = self._generation
        total = generation.prompt_tokens - (generation.cached_tokens or 0)
        return total if self._tokens else min(generation.prefilled, total), total

    def _read(self, event: Event) -> None:
        parser = self._call.parser
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Piece):
            self._tokens += event.tokens
            self._logprobs += event.logprobs
            delta = parser.push(event.text) if parser else Delta(event.text)
        else:
            self._finish_reason = event.finish_reason
            self._caller.has_left = True
            delta = parser.finish() if parser else Delta()
        self._texts.append(delta.content)
        self._items += self._items_of(delta, event)

    def _items_of(self, delta: Delta, event: Piece | Reply) -> Iterable[Item]:
        raise NotImplementedError


def _put_and_notify(events: SimpleQueue[Event | None], notify: Callable[[], object], event: Event) -> None:
    events.put(event)
    notify()


class ReplyStream(Stream[str]):
    def _items_of(self, delta: Delta, event: Piece | Reply) -> Iterable[str]:
        return (delta.content,) if delta.content else ()


class EventStream(Stream[ReplyEvent]):
    def _items_of(self, delta: Delta, event: Piece | Reply) -> Iterable[ReplyEvent]:
        yield from events_of(delta)
        if isinstance(event, Reply):
            yield finished(event, self._call, self._logprobs)
