"""What a chat template can print, found by rendering small conversations with it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ...errors import OptionError
from ..tool_calls.call_forms import MISTRAL_THINK, THINK, CallForm, Tags, recognise_form
from .template import Messages, Tools

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "a"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "b", "parameters": _PARAMETERS}}
_QUESTION = {"role": "user", "content": "c"}


class Abilities:
    """`render` is the template's, with its named tokens."""

    def __init__(self, source: str, render: Callable[[Messages, Tools | None], str]) -> None:
        self._source, self._render = source, render

    @cached_property
    def form(self) -> CallForm | None:
        """None if the template prints no tools, or asks for calls in a form that is not read here."""
        offer = self._try(_QUESTION)
        return recognise_form(self._source, offer + self._history) if "probe_tool" in offer else None

    @cached_property
    def prints_calls(self) -> bool:
        return '"probe_value"' in self._history and '\\"probe_value' not in self._history

    @cached_property
    def prints_parallel_calls(self) -> bool:
        return '"second_value"' in self._try(_QUESTION, _calling("probe_value", "second_value"))

    @cached_property
    def result_role(self) -> str | None:
        for role in ("tool", "tool_response"):
            result = {"role": role, "tool_call_id": "probe0000", "name": "probe_tool", "content": "probe_result"}
            if "probe_result" in self._try(_QUESTION, _calling("probe_value"), result):
                return role
        return None

    @cached_property
    def prints_system(self) -> bool:
        return "probe_system" in self._try({"role": "system", "content": "probe_system"}, _QUESTION, tools=None)

    @property
    def think_tags(self) -> Tags:
        return MISTRAL_THINK if MISTRAL_THINK[0] in self._source else THINK

    @cached_property
    def _history(self) -> str:
        return self._try(_QUESTION, _calling("probe_value"))

    def _try(self, *messages: dict[str, Any], tools: Tools | None = (_TOOL,)) -> str:
        try:
            return self._render(list(messages), tools and list(tools))
        except OptionError:
            return ""


def _calling(*cities: str) -> dict[str, Any]:
    calls = [
        {"id": f"probe{index:04}", "type": "function", "function": {"name": "probe_tool", "arguments": {"city": city}}}
        for index, city in enumerate(cities)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
