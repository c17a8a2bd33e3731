"""Messages as clients send them, brought to the one shape that templates expect."""

import json
import reprlib
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import OptionError, UnsupportedError
from .template import Messages, check_conversation

Message = dict[str, Any]

IMAGE_MARK, NEXT_PART = (f"<{name}_{secrets.token_hex(8)}>" for name in ("IMAGE", "PART"))
"""They keep content with images a text, so that it can be joined and moved like any other."""
_IMAGE_EXAMPLE = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,…"}}'
_CALL_EXAMPLE = '{"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}'


class ImagePart(NamedTuple):
    url: str
    place: str


def plain_messages(messages: Messages, images: list[ImagePart] | None = None) -> list[Message]:
    """Content is text, a call has an id and an object of arguments, and a result names its call.

    Images go to `images`, and leave marks in the text. Without that list they are refused.
    """
    check_conversation(messages, None)
    plain: list[Message] = []
    unanswered: dict[str, str] = {}
    for index, given in enumerate(messages):
        place = f"messages[{index}]"
        message = with_plain_calls(given, index)
        message["content"] = _text(message, place, images)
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


def without_images(text: str) -> str:
    return text.replace(IMAGE_MARK, "").replace(NEXT_PART, "\n").strip() if IMAGE_MARK in text else text


def _text(message: Message, place: str, images: list[ImagePart] | None) -> str:
    if isinstance(content := message["content"], str):
        return content
    texts = []
    for number, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "image_url"}:
                _add_image(part, message["role"], f"{place}.content[{number}]", images)
                texts.append(IMAGE_MARK)
            case {"type": str(kind)} if kind != "text":
                raise UnsupportedError(
                    f"{place}.content[{number}] is of type {reprlib.repr(kind)}, and only text and image_url are "
                    "supported. Leave it out."
                )
            case _:
                raise OptionError(
                    f"{place}.content[{number}] is {reprlib.repr(part)}; "
                    'it must be a part such as {"type": "text", "text": "Hello"}.'
                )
    return (NEXT_PART if IMAGE_MARK in texts else "\n").join(texts)


def _add_image(part: Mapping[str, Any], role: str, place: str, images: list[ImagePart] | None) -> None:
    if images is None:
        raise UnsupportedError(
            f"{place} is an image_url, and the model was loaded for text only. Load one that reads images with "
            "--vision or --mmproj (`mmproj`), or leave the image out."
        )
    if role not in ("user", "tool"):
        raise OptionError(f"{place} is an image, which only a user's message or a tool's result may hold. Move it.")
    match part.get("image_url"):
        case str(url) | {"url": str(url)}:
            images.append(ImagePart(url, place))
        case _:
            raise OptionError(f"{place} is {reprlib.repr(part)}; it must be a part such as {_IMAGE_EXAMPLE}.")
