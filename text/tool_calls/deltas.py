"""The parts of an assistant's message."""

from dataclasses import dataclass
from typing import Any

from ...formats import record


@dataclass(frozen=True)
class ToolCall:
    index: int
    """Its place among the reply's calls."""
    id: str
    name: str
    arguments: str
    """A JSON object, as the model wrote it."""

    def to_dict(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@record
class CallPart:
    """A piece of a call that is being written. The parts of two calls never interleave.

    The whole `ToolCall`, with the same index and id, comes in the delta of its last part. A call that is cut off or
    goes wrong has parts but no whole.
    """

    index: int
    id: str
    name: str
    arguments: str
    """The next fragment of the JSON object. The first may be empty."""


@record
class Delta:
    """What a piece of a reply adds to the message. It is false if that is nothing."""

    content: str = ""
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_parts: tuple[CallPart, ...] = ()
    """Only from a parser that `streams_calls`."""

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning_content or self.tool_calls or self.call_parts)

    def to_message(self) -> dict[str, Any]:
        """In OpenAI's shape, ready to be appended to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.tool_calls else "")}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message
