"""What a chat template can print, found by rendering small conversations with it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from ...errors import OptionError
from ..tool_calls.call_forms import MISTRAL_THINK, THINK, CallForm, Tags, recognise_form
from .template import Messages, Tools

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "a"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "b", "parameters": _PARAMETERS}}
_QUESTION = {"role": "user", "content": "c"}
_ANSWER = {"role": "assistant", "content": "d"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_RESULT_ROLES = ("tool", "tool_response")


def _calling(*cities: str) -> dict[str, Any]:
    calls = [
        {"id": f"probe{index:04}", "type": "function", "function": {"name": "probe_tool", "arguments": {"city": city}}}
        for index, city in enumerate(cities)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


_RESULT = {"tool_call_id": "probe0000", "name": "probe_tool", "content": "probe_result"}
_PROBES: dict[str, tuple[Messages, Tools | None]] = {
    "user": ([{"role": "user", "content": "probe_user"}], None),
    "first system": ([_SYSTEM, _QUESTION], None),
    "later system": ([_QUESTION, _ANSWER, _SYSTEM, _QUESTION], None),
    "two systems": ([_SYSTEM, _QUESTION, _ANSWER, {"role": "system", "content": "probe_later"}, _QUESTION], None),
    "reasoning": ([_QUESTION, {"role": "assistant", "content": "", "reasoning_content": "probe_thought"}], None),
    "offer": ([_QUESTION], [_TOOL]),
    "call": ([_QUESTION, _calling("probe_value")], [_TOOL]),
    "two calls": ([_QUESTION, _calling("probe_value", "second_value")], [_TOOL]),
    **{role: ([_QUESTION, _calling("probe_value"), {"role": role, **_RESULT}], [_TOOL]) for role in _RESULT_ROLES},
}


class Abilities:
    """`render` is the template's, with its named tokens. Each probe is rendered once, when it is first needed."""

    def __init__(self, source: str, render: Callable[[Messages, Tools | None], str]) -> None:
        @cache
        def printed(probe: str) -> str:
            try:
                return render(*_PROBES[probe])
            except OptionError:
                return ""

        @cache
        def form() -> CallForm | None:
            offer = printed("offer")
            return recognise_form(source, offer + printed("call")) if "probe_tool" in offer else None

        self._printed, self._form = printed, form
        self.think_tags: Tags = MISTRAL_THINK if MISTRAL_THINK[0] in source else THINK
        self.thinks = any(tag in source for tag in self.think_tags)

    @property
    def form(self) -> CallForm | None:
        """None if the template prints no tools, or asks for calls in a form that is not read here."""
        return self._form()

    @property
    def prints_calls(self) -> bool:
        return '"probe_value"' in self._printed("call") and '\\"probe_value' not in self._printed("call")

    @property
    def prints_parallel_calls(self) -> bool:
        return '"second_value"' in self._printed("two calls")

    @property
    def result_role(self) -> str | None:
        return next((role for role in _RESULT_ROLES if "probe_result" in self._printed(role)), None)

    @property
    def prints_system(self) -> bool:
        return "probe_system" in self._printed("first system")

    @property
    def keeps_one_system(self) -> bool:
        """It takes a system message anywhere, but a later one displaces an earlier one."""
        printed = self._printed("two systems")
        return self.prints_system and "probe_later" in printed and "probe_system" not in printed

    @property
    def prints_reasoning(self) -> bool:
        """Of the last message."""
        return "probe_thought" in self._printed("reasoning")

    def refuses_system(self, is_first: bool) -> bool:
        """By raising or by dropping it. A template that prints no probe at all is given the benefit of the doubt."""
        printed = self._printed("first system" if is_first else "later system")
        return "probe_system" not in printed and "probe_user" in self._printed("user")
