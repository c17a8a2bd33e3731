"""From a request for a response to a chat request."""

import base64
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from ...encoding import Json
from ...fields.schemas import Fields, Whole
from ...refusals import ApiError
from ...service import Service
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
from .store import not_stored, response_of

_PACKED = "seamline:"
_LONGEST_NAMESPACE = 126
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_INPUT = {"type": "string", "description": "The raw text for the tool."}
_FREE_TEXT = {"type": "object", "properties": {"input": _INPUT}, "required": ["input"]}
"""The parameters of a custom tool, since models know only functions."""
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")
"""Left by OpenAI's service in a conversation that began there."""
_NEEDS = {
    "message": "`content` and the role user, assistant, system or developer",
    "function_call": "`call_id`, `name` and `arguments` as text",
    "custom_tool_call": "`call_id`, `name` and `input`",
    "function_call_output": "`call_id` and `output`",
    "custom_tool_call_output": "`call_id` and `output`",
}


class _Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None
    context: str | None = None


class _Text(Fields):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ResponseFields(TranslatedFields):
    input: Any = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[Whole, Field(ge=0)] | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list, fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    # These cannot change a reply.
    metadata: dict[str, Any] = Field(default_factory=dict)
    client_metadata: Any = None
    max_tool_calls: Any = None  # it counts hosted tools
    stream_options: Any = None
    # These are refused.
    background: bool = False
    conversation: Any = None
    moderation: Any = None
    prompt: Any = None
    top_logprobs: Whole = 0


class Tool(NamedTuple):
    """What a function stands for."""

    kind: str
    name: str
    namespace: str | None


class Translation(Conversation):
    spellings: ClassVar = {"reasoning_effort": "reasoning.effort", "verbosity": "text.verbosity"}

    def __init__(self, service: Service, fields: ResponseFields) -> None:
        super().__init__(fields)
        fields.refuse("background", "conversation", "moderation", "prompt", "top_logprobs")
        self.tools: dict[str, Tool] = {}
        self._has_begun = False
        self._read_settings(fields)
        for function in self._functions("tools", fields.tools):
            self.offer(function)
        if fields.instructions:
            self.say("system", fields.instructions)
        placed = [*_earlier_items(service, fields.previous_response_id), *_given_items(service, fields.input)]
        if not placed and not fields.instructions:
            raise invalid("input", fields.input, "text or a list of one or more items")
        for place, item in placed:
            self._read_item(place, item)
        self.items = [item for _, item in placed]

    def _read_settings(self, fields: ResponseFields) -> None:
        self.settings = {
            "max_tokens": fields.max_output_tokens,
            "tool_choice": _tool_choice(fields.tool_choice),
            "parallel_tool_calls": fields.parallel_tool_calls,
            "reasoning_effort": fields.reasoning.effort,
            "verbosity": fields.text.verbosity,
        }
        match wanted := fields.text.format:
            case {"type": "json_schema", "schema": dict()}:
                self.settings["response_format"] = {"type": "json_schema", "json_schema": wanted}
            case None | {"type": "text" | "json_object"}:
                self.settings["response_format"] = wanted
            case _:
                raise invalid("text.format", wanted, "of type text, json_object, or json_schema with a `schema`")
        if "message.output_text.logprobs" in fields.include:
            raise lacking("logprobs", "include", "Use /v1/chat/completions")
        self.ignore_rest("reasoning", fields.reasoning.model_dump(), "effort")
        if fields.truncation == "auto":
            self.ignore("truncation")

    def _functions(self, place: str, tools: list[Any], namespace: str | None = None) -> Iterator[Json]:
        for spot, tool in numbered(place, tools):
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(inner)} if namespace is None:
                    if len(name) > _LONGEST_NAMESPACE:  # it is repeated in each tool's name
                        raise invalid(f"{spot}.name", name, f"at most {_LONGEST_NAMESPACE} characters")
                    functions = list(self._functions(f"{spot}.tools", inner, name))
                    if functions and tool.get("description"):
                        functions[0]["description"] += f"\n(About all of {name}: {tool['description']})"
                    yield from functions
                case {"type": "function" | "custom", "name": str(name)}:
                    yield self._function(Tool(tool["type"], name, namespace), tool)
                case {"type": "tool_search", "execution": "client"}:
                    yield self._function(Tool("tool_search", "tool_search", None), tool)
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    self.lack_tool(kind)
                case _:
                    raise invalid(spot, tool, 'a tool such as {"type": "function", "name": "f", "parameters": {…}}')

    def _function(self, tool: Tool, given: Json) -> Json:
        self.ignore_rest("tools", given, "type", "name", "description", "parameters", "strict", "format", "execution")
        name, description = _full_name(tool.name, tool.namespace), str(given.get("description") or "")
        self.tools[name] = tool
        parameters = _FREE_TEXT if tool.kind == "custom" else given.get("parameters")
        match given.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                description += f"\n`input` must match this {syntax} grammar:\n{definition}"
                self.ignore("tools.format")  # the model is told of it, but not held to it
        return {"name": name, "description": description, "parameters": parameters, "strict": given.get("strict")}

    def _read_item(self, place: str, item: Any) -> None:
        kind = item.get("type") or "message" if isinstance(item, dict) else None
        match kind, item:
            case "message", {"role": str(role), "content": content} if role in _ROLES:
                self._has_begun |= _ROLES[role] != "system"
                self.say(_ROLES[role], self._content(f"{place}.content", content))
            case "agent_message", {"content": list(parts)}:  # from one of Codex's agents to another
                self._has_begun = True
                self.say("user", _text(f"{place}.content", list(map(_in_the_clear, parts))))
            case "reasoning", _:
                self._read_reasoning(place, item)
            case "function_call", {"call_id": str(identity), "name": str(name), "arguments": str(arguments)}:
                self.call(identity, _full_name(name, item.get("namespace")), self._arguments(arguments))
            case "custom_tool_call", {"call_id": str(identity), "name": str(name), "input": str(text)}:
                self.call(identity, _full_name(name, item.get("namespace")), {"input": text})
            case "function_call_output" | "custom_tool_call_output", {"call_id": str(identity), "output": output}:
                self.result(identity, self._content(f"{place}.output", output))
            case "tool_search_call", {"call_id": str(identity), "arguments": dict(query)}:
                self.call(identity, "tool_search", query)
            case "tool_search_output", {"call_id": str(identity), "tools": list(tools)}:
                self.result(identity, self._introduced(place, tools) or "No tool was found.")
            case "additional_tools", {"tools": list(tools)} if self._has_begun:
                self.say("system", self._introduced(place, tools))
            case "additional_tools", {"tools": list(tools)}:
                self.functions |= {each["name"]: each for each in self._functions(f"{place}.tools", tools)}
            case "configuration_update", {"reasoning": {"effort": str(effort)}}:
                self.ignore_rest("input.configuration_update", item, "type", "id", "reasoning")
                self.settings["reasoning_effort"] = effort
            case str(), _ if kind in _HOSTED_CALLS:
                self.ignore(f"input.{kind}")
            case str(), _ if kind in _NEEDS:
                raise invalid(place, item, f"an item with {_NEEDS[kind]}")
            case str(), _:
                raise lacking(f"items of type {reprlib.repr(kind)}", place)
            case _:
                raise invalid(place, item, 'an item such as {"role": "user", "content": "Hello"}')

    def _content(self, place: str, content: Any) -> Content:
        if not isinstance(content, list):
            return _text(place, content)
        return joined("\n", (self._image_or_text(*each) for each in numbered(place, content)))

    def _image_or_text(self, place: str, part: Any) -> Content:
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                if part.get("detail") == "low":  # the model always sees as much as it can
                    self.ignore("input.content.detail")
                return image(place, url)
            case {"type": "input_image"}:
                raise lacking("parts of type 'input_image' without `image_url`", place, "Send a data: URL there")
        return _part(place, part)

    def _introduced(self, place: str, tools: list[Any]) -> str:
        return "\n".join(map(self.introduce, self._functions(f"{place}.tools", tools)))

    def _read_reasoning(self, place: str, item: Json) -> None:
        text = _text(f"{place}.content", item.get("content") or "")
        if not text and (packed := item.get("encrypted_content")) and not (text := _unpacked(packed)):
            self.ignore("input.encrypted_content")
        if text := text or _text(f"{place}.summary", item.get("summary") or ""):
            self.think(text)

    def _arguments(self, text: str) -> Json:
        """Agents send back a call that was cut off. To refuse it would end their session."""
        with suppress(ValueError):
            if isinstance(arguments := from_json(text or "{}", allow_inf_nan=False), dict):
                return arguments
        self.ignore("input.arguments")
        return {}


def packed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It is no secret from them."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def _unpacked(content: Any) -> str:
    with suppress(ValueError):
        if isinstance(content, str) and content.startswith(_PACKED):
            return base64.b64decode(content.removeprefix(_PACKED)).decode()
    return ""


def _in_the_clear(part: Any) -> Any:
    """OpenAI would have encrypted this argument of a call. Here it is what the model wrote."""
    match part:
        case {"type": "encrypted_content", "encrypted_content": text}:
            return {"type": "input_text", "text": text}
    return part


def _earlier_items(service: Service, identity: str | None) -> Iterator[tuple[str, Any]]:
    if identity is not None:
        if not (stored := service.responses.get(identity)):
            raise not_stored(identity, 400, "previous_response_not_found", "previous_response_id")
        yield from (("previous_response_id", item) for item in stored.items())


def _given_items(service: Service, given: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(given, str | list):
        raise invalid("input", given, "text or a list of items")
    most_mib, referred = service.settings.body_mib(with_images=False), 0  # replies have none
    for place, item in numbered("input", [{"role": "user", "content": given}] if isinstance(given, str) else given):
        match item:
            case {"id": str(identity)} if item.get("type") in (None, "item_reference") and "role" not in item:
                stored = service.responses.get(response_of(identity))
                if not stored or identity not in stored.output:
                    raise not_stored(identity, param=place)
                if (referred := referred + len(stored.output[identity])) > most_mib << 20:
                    message = f"The items referred to exceed {most_mib} MiB. Send fewer, or raise --max-body-mib."
                    raise ApiError(413, message, code="request_too_large")
                yield place, from_json(stored.output[identity])
            case _:
                yield place, item


def _full_name(name: str, namespace: object) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace}.{name}"


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_chosen, tools))}}
    return _chosen(choice)


def _chosen(choice: Any) -> Json:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return named_function(_full_name(name, choice.get("namespace")))
    raise invalid("tool_choice", choice, "none, auto, required, a function or custom tool by name, or `allowed_tools`")


def _text(place: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid(place, content, "text or a list of parts")
    return "\n".join(_part(*each) for each in numbered(place, content))


def _part(place: str, part: Any) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise lacking(f"parts of type {reprlib.repr(kind)}", place, "Send text")
    raise invalid(place, part, 'a part such as {"type": "input_text", "text": "Hello"}')
