"""Small conversations, and what a template prints for them."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

from ...errors import ModelFileError, OptionError
from ..tokenizer.vocabulary import END_SPELLINGS
from ..tool_calls.conventions import TURN_BOUNDS
from ..tool_calls.patterns import atoms, common_start, is_marker, markers_in
from .messages import Message
from .template import Messages, Tools

Render = Callable[[Messages, Tools | None, Mapping[str, Any]], str]

PROBE = "probe"
"""Every word that is looked for begins with this."""
USER, ANSWER, THOUGHT, VALUE = "probe_user", "probe_answer", "probe_thought", "probe_value"
TOOL, OTHER_TOOL, CALL_ID = "probe_tool", "probe_other", "probe0000"
QUESTION = {"role": "user", "content": USER}
SAMPLES: dict[str, Any] = {
    "probe_string": VALUE,
    "probe_integer": 4711,
    "probe_number": 0.25,
    "probe_boolean": True,
    "probe_null": None,
    "probe_array": [VALUE],
    "probe_object": {"probe_string": VALUE},
}
"""A parameter of each type."""
_BLANKS: tuple[Message, ...] = ({"content": ""}, {"content": None}, {"content": "", "reasoning_content": ""})
_SECONDS_FOR_FAILURES = 1.0


def tool(name: str, types: Mapping[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": "a"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "b", "parameters": parameters}}


def call(arguments: Mapping[str, Any], name: str = TOOL, identity: str = CALL_ID) -> dict[str, Any]:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_text_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _in_parts(message: Mapping[str, Any]) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else dict(message)


CALL = call({"probe_string": VALUE})
TOOLS = [tool(TOOL, {"probe_string": "string", "probe_second": "string"}), tool(OTHER_TOOL, {})]
"""Some templates cannot describe every type."""


class Probes:
    """`render` is the template's, with its named tokens. `ends` spells the tokenizer's end tokens."""

    def __init__(self, render: Render, ends: Collection[str]) -> None:
        self._render, self.ends = render, ends
        self._printed: dict[str, str] = {}
        self._seconds_lost = 0.0

    def printed(self, messages: Messages, tools: Tools | None = None, **variables: Any) -> str:
        """Empty if the template fails. One that runs into its limits is not asked again and again."""
        return self._printed_as_given(self.shaped(messages), tools, **variables)

    def shaped(self, messages: Messages) -> list[Message]:
        """With each text as a list of one part, if the template prints only such, as some for images do."""
        return [_in_parts(message) if self._wants_parts else dict(message) for message in messages]

    @cached_property
    def _wants_parts(self) -> bool:
        printed = self._printed_as_given
        return USER not in printed([QUESTION], None) and USER in printed([_in_parts(QUESTION)], None)

    def _printed_as_given(self, messages: Messages, tools: Tools | None, **variables: Any) -> str:
        key = repr((messages, bool(tools), variables))
        if key not in self._printed and self._seconds_lost < _SECONDS_FOR_FAILURES:
            start = time.thread_time()
            try:
                self._printed[key] = self._render(messages, tools, variables)
            except (OptionError, ModelFileError):
                self._printed[key] = ""
                self._seconds_lost += time.thread_time() - start
        return self._printed.get(key, "")

    def fitted(self, fields: Message) -> Message:
        """An assistant's message with these fields, as the template takes it."""
        blank, takes_text = self._shape
        if "tool_calls" not in fields:
            return {"role": "assistant", **blank, "content": "", **fields}
        calls = list(map(_with_text_arguments, fields["tool_calls"])) if takes_text else fields["tool_calls"]
        return {"role": "assistant", **blank, **fields, "tool_calls": calls}

    @cached_property
    def _shape(self) -> tuple[Message, bool]:
        """The blank fields with which it prints a call and least else, and whether the arguments must be text."""
        for calls in ([CALL], [_with_text_arguments(CALL)]):
            texts = [(self._after_question(blank | {"tool_calls": calls}), blank) for blank in _BLANKS]
            if printing := [(len("".join(text.split())), blank) for text, blank in texts if VALUE in text]:
                return min(printing, key=lambda pair: pair[0])[1], calls != [CALL]
        return _BLANKS[0], False

    @cached_property
    def prompt(self) -> str:
        """What follows the question, with thinking turned on."""
        return self._with_any_tools([QUESTION], enable_thinking=True).rpartition(USER)[2]

    def turn(self, **fields: Any) -> str:
        """What follows the question when the assistant's message has these, up to the end of its turn."""
        text = self._whole_turn(fields)
        last = max(text.rfind(PROBE), 0)
        return text[: min((at for end in self.turn_ends if (at := text.find(end, last)) >= 0), default=len(text))]

    def after_prompt(self, turn: str) -> str:
        """The part of a turn that the model writes."""
        shared = common_start(turn, self.prompt)
        rest, last = turn.removeprefix(shared), "".join(atoms(self.prompt.rstrip())[-1:])
        # The prompt may hold a message that is left out once there is a reply.
        is_ahead = last in self.prompt.removeprefix(shared) and last in rest.partition(PROBE)[0]
        return rest.partition(last)[2] if last and is_marker(last) and is_ahead else rest

    @cached_property
    def turn_ends(self) -> tuple[str, ...]:
        """The template may be meant for another tokenizer, so its own last marker counts too."""
        known = (*self.ends, *END_SPELLINGS, *TURN_BOUNDS)
        ending = self._whole_turn({"content": ANSWER}).partition(ANSWER)[2].strip()
        if not ending:  # it ends a turn only when another follows
            later = self._with_any_tools([QUESTION, self.fitted({"content": ANSWER}), QUESTION]).partition(ANSWER)[2]
            ending = "".join(markers_in(later)[:1])
        is_known = not ending or any(end in ending for end in known)
        return known if is_known else (*known, [ending, *markers_in(ending)][-1])

    def _whole_turn(self, fields: Message) -> str:
        return self._after_question(self.fitted(fields))

    def _after_question(self, fields: Message) -> str:
        messages = [QUESTION, {"role": "assistant", **fields}]
        render = partial(self.printed, tools=TOOLS) if "tool_calls" in fields else self._with_any_tools
        return render(messages, enable_thinking=True, add_generation_prompt=False).rpartition(USER)[2]

    def _with_any_tools(self, messages: Messages, **variables: Any) -> str:
        """A template that is only for tools may fail without them."""
        return self.printed(messages, **variables) or self.printed(messages, TOOLS, **variables)
