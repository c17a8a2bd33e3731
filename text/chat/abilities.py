"""What a chat template can print, found by rendering small conversations with it."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from ..tool_calls.call_forms import HERMES, CallForm, Layout, Tags
from ..tool_calls.conventions import conventional_form, conventional_layout, with_variants
from ..tool_calls.deltas import Delta
from ..tool_calls.patterns import trigger
from ..tool_calls.reply_format import ReplyFormat
from ..tool_calls.tools import Toolbox
from .layout_inference import infer_layout, thinking_turns, thought_field, with_thought
from .messages import Message
from .probes import ANSWER, CALL, CALL_ID, QUESTION, THOUGHT, TOOL, TOOLS, USER, VALUE, Probes, Render, call

_ANSWER = {"role": "assistant", "content": ANSWER}
_SYSTEM = {"role": "system", "content": "probe_system"}
_RESULT = {"tool_call_id": CALL_ID, "name": TOOL, "content": "probe_result"}
_MOST_ENDS = 2
"""A turn's own, and the text's."""


class Abilities:
    """Each probe is rendered once, when it is first needed. `ends` and `markers` are the tokenizer's."""

    def __init__(self, source: str, render: Render, ends: Collection[str], markers: Collection[str]) -> None:
        self._source, self._probes, self._markers = source, Probes(render, ends), markers

    def reply_format(self, toolbox: Toolbox, prompt: str) -> ReplyFormat:
        """For a reply in which markers are known by their spelling. The end of the prompt is enough."""
        layout, ending = self.layout, prompt.rstrip()
        opener, closer = layout.think_tags
        is_closed = ending.endswith(closer) and not layout.has_channels
        is_answering = ending.endswith(tuple(each.strip() for each in layout.answer_openers))
        return ReplyFormat(
            toolbox,
            (self.form if toolbox.callable else None) or HERMES,
            layout,
            may_think=layout.thinks and not is_closed and not is_answering,
            is_thinking=layout.thinks and ending.endswith(opener),
            is_answering=is_answering,
        )

    def parse(self, text: str, toolbox: Toolbox) -> Delta:
        """A whole reply to a user's message, which may have the end of its turn spelled out."""
        ends = self._probes.turn_ends
        for _ in range(_MOST_ENDS):
            if end := max(filter(text.rstrip().endswith, ends), key=len, default=""):
                text = text.rstrip().removesuffix(end)
        prompt = self._probes.printed([QUESTION])
        reply = self.reply_format(toolbox, prompt)
        # Variables decide whether a prompt opens the thinking. They are not known, so the text has to tell.
        may_open = any(each.rstrip().endswith(reply.think_tags) for each in (prompt, self._probes.prompt))
        if may_open and self.thinks and not self.layout.has_channels and not reply.is_thinking:
            before_calls = text.partition(trigger(reply.form.starts[0]) or "{")[0]
            reply = replace(reply, is_thinking=reply.think_tags[1] in before_calls)
        from ..tool_calls.reply_parser import ReplyParser

        parser = ReplyParser(reply)
        parser.push(text)
        parser.finish()
        return parser.whole()

    @cached_property
    def layout(self) -> Layout:
        field = self.thought_field
        return conventional_layout(self._source, infer_layout(self._probes, field) if field else None)

    @property
    def think_tags(self) -> Tags:
        return self.layout.think_tags

    @property
    def thinks(self) -> bool:
        return self.layout.thinks

    @cached_property
    def thought_field(self) -> str | None:
        return thought_field(self._probes, self._source)

    @cached_property
    def form(self) -> CallForm | None:
        """None if the template has no tools, or calls them in a form that is not read here."""
        form = self._printed_form
        if form is None and self.offers_tools:
            form = conventional_form(self._source, self._probes.printed([QUESTION], TOOLS), self._markers)
            printed = self._probes.turn(tool_calls=[CALL])
            # It may print that form and spoil the arguments. If it prints another, the model knows another.
            if form and TOOL in printed:
                start = form.spell("", [CALL["function"]]).partition('{"probe_string')[0]
                form = form if "".join(start.split()) in "".join(printed.split()) else None
        return form and with_variants(form, self._markers)

    @cached_property
    def _printed_form(self) -> CallForm | None:
        from .form_inference import infer_form, round_trips

        form = infer_form(self._probes, self.layout)
        return form if form and round_trips(form, self._probes, self.layout) else None

    @cached_property
    def offers_tools(self) -> bool:
        return TOOL in self._probes.printed([QUESTION], TOOLS)

    @property
    def prints_calls(self) -> bool:
        return self._printed_form is not None

    @cached_property
    def prints_parallel_calls(self) -> bool:
        return "probe_second" in self._probes.turn(tool_calls=[CALL, call({"probe_second": ""}, TOOL, "probe0001")])

    @cached_property
    def prints_calls_after_text(self) -> bool:
        return VALUE in self._probes.turn(content=ANSWER, tool_calls=[CALL])

    @cached_property
    def prints_calls_after_both(self) -> bool:
        """After thinking and text."""
        message = with_thought({"content": ANSWER, "tool_calls": [CALL]}, self.thought_field or "reasoning", THOUGHT)
        return VALUE in self._probes.turn(**message)

    @cached_property
    def needs_short_ids(self) -> bool:
        return self.prints_calls and VALUE not in self._probes.turn(tool_calls=[CALL | {"id": f"call_{CALL_ID}"}])

    def fitted(self, message: Message) -> Message:
        """An assistant's, with its arguments and what it lacks as the template takes them."""
        return self._probes.fitted(message)

    def shaped(self, messages: list[Message]) -> list[Message]:
        return self._probes.shaped(messages)

    def prints_image_parts(self, role: str, marker: str) -> bool:
        """Whether it turns a part of a user's message, or of a tool's result, into `marker`."""
        parts = [{"type": "image"}, {"type": "text", "text": "probe_caption"}]
        if role == "user":
            printed = self._probes.printed([QUESTION | {"content": parts}])
        else:
            printed = self._after_call({"role": role, **_RESULT, "content": parts})
        return marker in printed and "probe_caption" in printed

    def _after_call(self, result: Message) -> str:
        calling = self.fitted({"tool_calls": [CALL]} if self.prints_calls else _ANSWER)
        return self._probes.printed([QUESTION, calling, result], TOOLS)

    @cached_property
    def result_role(self) -> str | None:
        for role in ("tool", "tool_response"):
            if "probe_result" in self._after_call({"role": role, **_RESULT}):
                return role
        return None

    @cached_property
    def refuses_user_after_result(self) -> bool:
        """As do those that want users and answers to alternate, whatever calls lie between them."""
        called = [QUESTION, self.fitted({"tool_calls": [CALL]}), {"role": "tool", **_RESULT}]
        return "probe_result" in self._probes.printed(called, TOOLS) and not self._probes.printed(
            [*called, QUESTION], TOOLS
        )

    @property
    def prints_system(self) -> bool:
        return "probe_system" in self._probes.printed([_SYSTEM, QUESTION])

    @property
    def keeps_one_system(self) -> bool:
        """It takes a system message anywhere, but a later one displaces an earlier one."""
        printed = self._probes.printed([_SYSTEM, QUESTION, _ANSWER, _SYSTEM | {"content": "probe_later"}, QUESTION])
        return self.prints_system and "probe_later" in printed and "probe_system" not in printed

    @property
    def prints_reasoning(self) -> bool:
        """Of the last message."""
        return self.thought_field is not None and THOUGHT in thinking_turns(self._probes, self.thought_field)[0]

    def refuses_system(self, is_first: bool) -> bool:
        """By raising or by dropping it. A template that prints no probe at all is given the benefit of the doubt."""
        printed = self._probes.printed([_SYSTEM, QUESTION] if is_first else [QUESTION, _ANSWER, _SYSTEM, QUESTION])
        return "probe_system" not in printed and USER in self._probes.printed([QUESTION])
