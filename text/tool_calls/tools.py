"""A request's tools, `tool_choice` and `response_format`, checked."""

import re
import reprlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ...errors import OptionError
from ...formats import record
from .parameter_types import Parameter
from .schemas import checked_schema, plain_json

MAX_TOOLS = 512
NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_EXAMPLE = '{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}'


@record
class Toolbox:
    """What one reply may call. With no `tools`, nothing."""

    tools: list[dict[str, Any]]
    """As templates expect them."""
    callable: dict[str, dict[str, Any]]
    """The functions that may be called, by name."""
    forced: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        is_narrowed = self.forced or not self.parallel or len(self.callable) < len(self.tools)
        promised = is_narrowed or any(tool.get("strict") for tool in self.callable.values())
        return bool(self.callable) and promised

    @cached_property
    def parameter_names(self) -> set[str]:
        return {key for function in self.callable.values() for key in Parameter.of_tool(function).keys}


def read_toolbox(tools: object, tool_choice: object, parallel_tool_calls: object) -> Toolbox:
    checked = _checked_tools(tools)
    functions = {tool["function"]["name"]: tool["function"] for tool in checked}
    if not isinstance(parallel_tool_calls, bool | None):
        raise OptionError(f"parallel_tool_calls is {reprlib.repr(parallel_tool_calls)}; it must be true or false.")
    parallel = parallel_tool_calls is not False
    match tool_choice:
        case "none":
            return Toolbox([], {}, forced=False, parallel=parallel)
        case None | "auto":
            return Toolbox(checked, functions, forced=False, parallel=parallel)
        case "required" if functions:
            return Toolbox(checked, functions, forced=True, parallel=parallel)
        case "required":
            raise OptionError('tool_choice is "required", but there are no tools. Pass some in `tools`.')
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            allowed = dict(_chosen(each, functions) for each in some)
            return Toolbox(checked, allowed, forced=mode == "required", parallel=parallel)
    return Toolbox(checked, dict([_chosen(tool_choice, functions)]), forced=True, parallel=False)


def _chosen(choice: object, functions: Mapping[str, dict[str, Any]]) -> tuple[str, dict[str, Any]]:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                known = reprlib.repr(list(functions))
                raise OptionError(f"tool_choice names {reprlib.repr(name)}, which is not among the tools {known}.")
            return name, functions[name]
    raise OptionError(
        f'tool_choice is {reprlib.repr(choice)}; it must be "none", "auto", "required", '
        '{"type": "function", "function": {"name": …}}, or `allowed_tools` with a mode and a list of such functions.'
    )


def response_schema(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {
            "type": "json_object" | "json_schema",
            "schema": schema,  # llama.cpp's spelling
        }:
            return checked_schema(schema, "The schema of response_format")
        case {"type": "json_object"}:
            return {"type": "object"}
    raise OptionError(
        f'response_format is {reprlib.repr(response_format)}; it must be {{"type": "text"}}, {{"type": "json_object"}} '
        'or {"type": "json_schema", "json_schema": {"schema": …}}.'
    )


def is_strict(response_format: object) -> bool:
    match response_format:
        case {"json_schema": {"strict": True}} | {"strict": True}:
            return True
    return False


def _checked_tools(tools: object) -> list[dict[str, Any]]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise OptionError(f"tools is {reprlib.repr(tools)}; it must be a list of objects such as {_EXAMPLE}.")
    if len(tools) > MAX_TOOLS:
        raise OptionError(f"There are {len(tools)} tools; the limit is {MAX_TOOLS}. Pass fewer.")
    checked: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(plain_json(tools, "tools")):
        function = _checked_function(tool, f"tools[{index}]")
        if function["name"] in checked:
            raise OptionError(f"Two tools are named {function['name']!r}. Rename one.")
        checked[function["name"]] = {"type": "function", "function": function}
    return list(checked.values())


def _checked_function(tool: object, place: str) -> dict[str, Any]:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function" or "function" not in tool:
        raise OptionError(f"{place} is {reprlib.repr(tool)}; it must be a function, as in {_EXAMPLE}.")
    given = tool["function"]
    name = given.get("name") if isinstance(given, Mapping) else None
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise OptionError(
            f"The name of {place} is {reprlib.repr(name)}; it must be 1 to 128 letters, digits or any of _ - . : /"
        )
    # Templates read a description and parameters without asking whether they are there.
    function = {key: value for key, value in given.items() if value is not None}
    function.setdefault("description", "")
    if function.get("parameters", {}) == {}:
        function["parameters"] = {"type": "object", "properties": {}}
    for key, kind, wording in (("description", str, "text"), ("strict", bool, "true or false")):
        if not isinstance(function.get(key, kind()), kind):
            raise OptionError(f"`{key}` of {place} is {reprlib.repr(function[key])}; it must be {wording}.")
    parameters = function["parameters"]
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise OptionError(
            f'`parameters` of {place} is {reprlib.repr(parameters)}; it must be a schema of type "object".'
        )
    return function
