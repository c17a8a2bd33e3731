"""Gathers the chat messages and tools that another protocol's request stands for."""

import json
import reprlib
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any, ClassVar

from pydantic import Field

from ...engine.chat_turn import ChatTurn
from ..encoding import Json
from ..fields.bodies import checked_fields
from ..fields.schemas import ChatFields, ModelFields
from ..refusals import ApiError
from ..service import Service
from .turns import chat_turn

Content = str | list[Json]
"""A text, or the parts of a chat message that has images."""


class TranslatedFields(ModelFields):
    """These mean what they do in a chat completion."""

    stream: bool = False
    cache_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def refuse(self, *features: str) -> None:
        for name in features:
            if getattr(self, name):
                raise lacking(name, name)


class Conversation:
    spellings: ClassVar[dict[str, str]]
    """The protocol's names for fields of the chat request that a model may ignore."""

    def __init__(self, fields: TranslatedFields) -> None:
        self.functions: dict[str, Json] = {}
        self.settings: Json = {}
        """Further fields of the chat request."""
        self._fields = fields
        self._ignored: dict[str, None] = {}
        self._described: dict[str, Json] = {}
        self._turns: list[Json] = []
        self._lacking: list[str] = []

    def say(self, role: str, content: Content) -> None:
        self._turns.append({"role": role, "content": content})

    def think(self, text: str) -> None:
        self._turns.append({"role": "assistant", "reasoning_content": text})

    def call(self, identity: str, name: str, arguments: Json) -> None:
        call = {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turns.append({"role": "assistant", "call": call})

    def result(self, identity: str, content: Content) -> None:
        self._turns.append({"role": "tool", "tool_call_id": identity, "content": content})

    def ends_in_speech(self) -> bool:
        """Whether the last message is the assistant's, and has no calls."""
        last = list(takewhile(lambda turn: turn["role"] == "assistant", reversed(self._turns)))
        return bool(last) and not any("call" in turn for turn in last)

    def offer(self, function: Json) -> None:
        """In the template's list of tools."""
        if function["name"] in self.functions:
            message = f"Two tools are named {reprlib.repr(function['name'])}. Rename one."
            raise ApiError(400, message, code="invalid_value", param="tools")
        self.functions[function["name"]] = function

    def introduce(self, function: Json) -> str:
        """A tool that joins later is described where it joins, so that the prompt up to there stays cached."""
        known = self.functions.get(function["name"])
        if not self.functions:  # only the list tells the model how to call
            self.offer(function)
        elif known is None or known.get("unlisted"):
            self.functions[function["name"]] = function | {"unlisted": True}
        if self._described.get(function["name"]) is function:  # many references must not multiply a request's size
            return f"You can call {function['name']}, as described above."
        self._described[function["name"]] = function
        described = {key: function.get(key) for key in ("name", "description", "parameters")}
        return f"You can now call this function: {json.dumps(described, ensure_ascii=False)}"

    def lack_tool(self, kind: str) -> None:
        """One that its vendor runs or defines. Agents offer some by default, and work without them."""
        self._lacking.append(kind)
        self.ignore(f"tools.{kind}" if kind.isidentifier() else "tools.type")  # free text stays out of the log

    def ignore(self, name: str) -> None:
        self._ignored[name] = None

    def ignore_rest(self, owner: str, given: Json, *known: str) -> None:
        """`owner` has no indices, so that a long conversation repeats few names."""
        for key, value in given.items():
            if key not in known and value not in (None, []):
                self.ignore(f"{owner}.{key}")

    def turn(self, service: Service, *, must_fit: bool = True) -> tuple[ChatTurn, ChatFields]:
        """What is ignored on the way is added to the fields that the client sent."""
        if self._lacking and not self.functions:  # the request is about them, and the model would make up results
            raise lacking(f"tools of type {reprlib.repr(self._lacking[0])}", "tools", "Offer tools of your own")
        shared = self._fields.model_fields_set & TranslatedFields.model_fields.keys()
        given = {name: getattr(self._fields, name) for name in shared}
        given |= {name: value for name, value in self.settings.items() if value is not None}
        given["messages"] = list(self.messages())
        given["tools"] = [{"type": "function", "function": function} for function in self.functions.values()]
        chat = checked_fields({name: value for name, value in given.items() if value is not None}, ChatFields)
        turn = chat_turn(service, chat, must_fit=must_fit)
        self._fields.ignore(*self._ignored, *(self.spellings.get(name, name) for name in chat.ignored))
        return turn, chat

    def messages(self) -> Iterator[Json]:
        """Neighbours of one role are joined: many templates need roles to alternate, and calls to be in one message."""
        for role, group in groupby(self._turns, lambda turn: turn["role"]):
            turns = list(group)
            if role == "tool":
                yield from turns
                continue
            message = {"role": role, "content": _joined(turns, "content")}
            if reasoning := _joined(turns, "reasoning_content"):
                message["reasoning_content"] = reasoning
            if calls := [turn["call"] for turn in turns if "call" in turn]:
                message["tool_calls"] = calls
            yield message


def _joined(turns: list[Json], key: str) -> Content:
    return joined("\n\n", (turn[key] for turn in turns if turn.get(key)))


def joined(separator: str, contents: Iterable[Content]) -> Content:
    """The separator stands only between two texts."""
    given = (part for each in contents for part in ([{"text": each}] if isinstance(each, str) else each))
    parts: list[Json] = []
    for is_text, group in groupby(given, lambda part: "text" in part):
        run = list(group)
        parts += [{"type": "text", "text": separator.join(part["text"] for part in run)}] if is_text else run
    return parts if any("text" not in part for part in parts) else "".join(part["text"] for part in parts)


def image(place: str, url: str) -> Content:
    if url[:5].lower() != "data:":
        raise lacking("images by address, since it fetches nothing", place, "Send the image's own bytes, in base64")
    return [{"type": "image_url", "image_url": {"url": url}}]


def named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def invalid(place: str, value: Any, wanted: str) -> ApiError:
    return ApiError(400, f"{place} is {reprlib.repr(value)}; it must be {wanted}.", code="invalid_value", param=place)


def lacking(feature: str, place: str, remedy: str = "Leave it out") -> ApiError:
    message = f"Seamline does not support {feature}{'' if feature == place else f' (in {place})'}. {remedy}."
    return ApiError(400, message, code="unsupported_parameter", param=place)


def numbered(place: str, items: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{place}[{index}]", item) for index, item in enumerate(items))
