"""Messages as clients send them, brought to the one shape that templates expect."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from ...errors import OptionError, UnsupportedError
from .template import Messages, check_conversation

Message = dict[str, Any]

_CALL_EXAMPLE = '{"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}'


def plain_messages(messages: Messages) -> list[Message]:
    """Content is text, a call has an id and an object of arguments, and a result names its call."""
    check_conversation(messages, None)
    plain: list[Message] = []
    unanswered: dict[str, str] = {}
    for index, given in enumerate(messages):
        place = f"messages[{index}]"
        message = with_plain_calls(given, index)
        message["content"] = _text(message["content"], place)
        if message["role"] == "developer":
            message["role"] = "system"
        for key in ("reasoning_content", "tool_call_id", "name"):
            if not isinstance(message.get(key, ""), str):
                raise OptionError(f"`{key}` of {place} is {reprlib.repr(message[key])}; it must be text.")
        if "tool_calls" in message:
            unanswered = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool":
            answered = message.setdefault("tool_call_id", next(iter(unanswered), ""))
            if answered in unanswered:
                message.setdefault("name", unanswered.pop(answered))
        plain.append(message)
    return plain


def with_plain_calls(given: Mapping[str, Any], index: int) -> Message:
    """Templates test whether a key is there, and encode arguments themselves."""
    message = {key: value for key, value in given.items() if value is not None}
    message.setdefault("content", "")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise OptionError(f"`tool_calls` of messages[{index}] is {reprlib.repr(calls)}; it must be a list.")
    if calls:
        message["tool_calls"] = [_plain_call(call, index, number) for number, call in enumerate(calls)]
    return message


def _plain_call(call: object, index: int, number: int) -> dict[str, Any]:
    place = f"messages[{index}].tool_calls[{number}]"
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise OptionError(f"{place} is {reprlib.repr(call)}; it must name a function, as in {_CALL_EXAMPLE}.")
    arguments = function.get("arguments") or {}
    try:
        decoded = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (TypeError, ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, dict):
        raise OptionError(
            f"The arguments of {place} are {reprlib.repr(arguments)}; they must be a JSON object, or its text."
        )
    identity = str(call.get("id") or f"c{index:04}n{number:03}")
    return {"id": identity, "type": "function", "function": {"name": function["name"], "arguments": decoded}}


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for number, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise UnsupportedError(
                    f"{place}.content[{number}] is of type {reprlib.repr(kind)}, and only text is supported. "
                    "Leave it out."
                )
            case _:
                raise OptionError(
                    f"{place}.content[{number}] is {reprlib.repr(part)}; "
                    'it must be a part such as {"type": "text", "text": "Hello"}.'
                )
    return "\n".join(texts)
