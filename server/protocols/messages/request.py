"""From a request for a message to a chat request."""

import json
import re
import reprlib
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from ...encoding import Json
from ...fields.schemas import Fields, Whole
from ..conversation import (
    Content,
    Conversation,
    TranslatedFields,
    image,
    invalid,
    joined,
    lacking,
    named_function,
    numbered,
)

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with it. It has a hash of the conversation, and so would defeat the cache."""
_BLOCK_EXAMPLE = 'a block such as {"type": "text", "text": "Hello"}'
_NEEDS = {
    "text": "`text`",
    "image": "a `source` of type base64 with `media_type` and `data`, in a message of the user",
    "thinking": "`thinking`, in a message of the assistant",
    "tool_use": "`id`, `name` and the object `input`, in a message of the assistant",
    "tool_result": "`tool_use_id`, in a message of the user",
}


class _Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[Whole, Field(ge=0)] | None = None
    display: str | None = None


class _OutputConfig(Fields):
    effort: str | None = None
    format: dict[str, Any] | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesFields(TranslatedFields):
    messages: Annotated[list[Any], Field(min_length=1)]
    system: Any = ""
    max_tokens: Annotated[Whole, Field(ge=0)] | None = None
    stop_sequences: Any = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] | None = None
    # These cannot change a reply.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None
    # These are refused.
    container: Any = None
    mcp_servers: Any = None
    thread: Any = None

    @field_validator("stop_sequences")
    @classmethod
    def _bounded_too(cls, stops: Any) -> list[str]:
        return cls._bounded(stops)


class Translation(Conversation):
    spellings: ClassVar = {"reasoning_effort": "output_config.effort"}

    def __init__(self, fields: MessagesFields) -> None:
        super().__init__(fields)
        fields.refuse("container", "mcp_servers", "thread")
        self._declared: dict[str, Json] = {}
        self.settings = {
            "max_tokens": fields.max_tokens,
            "stop": [*(fields.stop_sequences or ()), *(fields.stop or ())] or None,
        }
        self._read_settings(fields)
        self._read_tools(fields.tools)
        parts = (_BILLING_LINE.sub("", self._text(*each)) for each in _blocks("system", fields.system))
        if system := "\n".join(filter(None, parts)):
            self.say("system", system)
        roles = [message.get("role") if isinstance(message, dict) else None for message in fields.messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        for index, (place, message) in enumerate(numbered("messages", fields.messages)):
            self._read_message(place, message, is_past=index < last_user)
        self.settings["continue_final_message"] = self.ends_in_speech()

    def _read_settings(self, fields: MessagesFields) -> None:
        if choice := fields.tool_choice:
            if choice.type == "tool" and choice.name is None:
                raise invalid("tool_choice.name", None, "the name of a tool")
            kinds = {"any": "required", "tool": named_function(choice.name or "")}
            self.settings["tool_choice"] = kinds.get(choice.type, choice.type)
            self.settings["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
        if thinking := fields.thinking:
            self.settings["think"] = {"enabled": True, "disabled": False}.get(thinking.type)
            self.settings["reasoning_budget"] = thinking.budget_tokens
            if thinking.display not in (None, "summarized"):
                self.ignore("thinking.display")
        self.settings["reasoning_effort"] = fields.output_config.effort
        match wanted := fields.output_config.format or fields.output_format:
            case {"type": "json_schema", "schema": dict(schema)}:
                self.settings["response_format"] = {"type": "json_schema", "schema": schema}
            case dict():
                raise invalid("output_config.format", wanted, '{"type": "json_schema", "schema": {…}}')

    def _read_tools(self, tools: list[Any]) -> None:
        read = [(self._function(place, tool), tool.get("defer_loading")) for place, tool in numbered("tools", tools)]
        # Without the search that Anthropic would run, nothing could bring a deferred tool in.
        lists_all = any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        for function, is_deferred in read:
            if function:
                self._declared[function["name"]] = function
                if lists_all or not is_deferred:
                    self.offer(function)

    def _function(self, place: str, tool: Any) -> Json | None:
        match tool:
            case {"type": str(kind)} if kind != "custom":
                self.lack_tool(kind)
                return None
            case {"name": str(name), "input_schema": dict(schema)}:
                known = ("type", "name", "description", "input_schema", "input_examples", "strict", "defer_loading")
                self.ignore_rest("tools", tool, *known, "cache_control", "eager_input_streaming")
                description = tool.get("description") or ""
                if examples := tool.get("input_examples"):
                    description = f"{description}\nExamples of arguments: {json.dumps(examples, ensure_ascii=False)}"
                return {"name": name, "description": description, "parameters": schema, "strict": tool.get("strict")}
        raise invalid(place, tool, "a tool with a `name` and an `input_schema`")

    def _read_message(self, place: str, message: Any, is_past: bool) -> None:
        if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
            raise invalid(place, message, "a message whose role is user, assistant or system")
        self.ignore_rest("messages", message, "role", "content", "output_config", "clear_at")
        role, said, has_results = message["role"], [], False
        match message.get("output_config"):
            case {"effort": str(effort)}:
                self.settings["reasoning_effort"] = effort
        content = message.get("content", "" if role == "system" else None)
        for spot, block in _blocks(f"{place}.content", content):
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(thinking)}:
                    self.think(thinking)
                case "assistant", {"type": "tool_use", "id": str(identity), "name": str(name), "input": dict(given)}:
                    self.call(identity, name, given)
                case "assistant", {"type": str(kind)} if _is_the_vendors(kind):
                    self.ignore(f"messages.content.{kind}")
                case "user", {"type": "tool_result", "tool_use_id": str(identity)}:
                    has_results = True
                    parts = _blocks(f"{spot}.content", block.get("content") or "")
                    result = joined("\n", (self._content(*each) for each in parts))
                    self.result(identity, joined("", ["Error: ", result]) if block.get("is_error") else result)
                case _:
                    said.append(self._content(spot, block) if role == "user" else self._text(spot, block))
        text = joined("\n", said)
        is_cleared = is_past and message.get("clear_at") == "next_user_message"
        if (text and not is_cleared) or (role == "user" and not has_results and not is_cleared):
            self.say(role, text)  # after the results, which must follow their calls

    def _content(self, place: str, block: Any) -> Content:
        match block:
            case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
                self.ignore_rest("messages.content", block, "type", "source", "cache_control")
                return image(place, f"data:{kind};base64,{data}")
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return image(place, url)
        return self._text(place, block)

    def _text(self, place: str, block: Any) -> str:
        match block:
            case {"type": "text", "text": str(text)}:
                self.ignore_rest("messages.content", block, "type", "text", "cache_control", "parsed_output")
                return text
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                if name not in self._declared:
                    raise invalid(place, block, "a reference to one of `tools`")
                return self.introduce(self._declared[name])
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}:
                if function := self._function(f"{place}.tool.definition", tool):
                    self._declared[function["name"]] = function
                return self.introduce(function) if function else ""
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self.functions.pop(name, None)
                return f"You can no longer call {name}."
            case {"type": str(kind)} if kind in _NEEDS:
                raise invalid(place, block, f"a block with {_NEEDS[kind]}")
            case {"type": str(kind)}:
                raise lacking(f"blocks of type {reprlib.repr(kind)}", place, "Send text or images")
        raise invalid(place, block, _BLOCK_EXAMPLE)


def _blocks(place: str, content: Any) -> list[tuple[str, Any]]:
    if isinstance(content, str):
        return [(place, {"type": "text", "text": content})]
    if not isinstance(content, list):
        raise invalid(place, content, "text or a list of blocks")
    return list(numbered(place, content))


def _is_the_vendors(kind: str) -> bool:
    """Left by Anthropic's service in a conversation that began there."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))
