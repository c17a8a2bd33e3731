"""What `LLM.stream_events` yields."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..chat_turn import Delta, ToolCall
from .generation import Reply


@dataclass(frozen=True)
class TextDelta:
    """The next piece of the reply's `text`."""

    text: str


@dataclass(frozen=True)
class ThinkingDelta:
    """The next piece of the reply's `reasoning_content`."""

    text: str


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a call that is being written. A `ToolCall` follows, unless the call is cut off or goes wrong."""

    index: int
    id: str
    name: str
    arguments: str
    """The next fragment of the JSON object. The first may be empty."""


ReplyEvent = TextDelta | ThinkingDelta | ToolCallDelta | ToolCall | Reply


def events_of(delta: Delta) -> Iterator[ReplyEvent]:
    if delta.reasoning_content:
        yield ThinkingDelta(delta.reasoning_content)
    if delta.content:
        yield TextDelta(delta.content)
    calls: list[ToolCallDelta | ToolCall] = [ToolCallDelta(**vars(part)) for part in delta.call_parts]
    yield from sorted([*calls, *delta.tool_calls], key=lambda each: each.index)
