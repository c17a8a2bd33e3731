"""The ways in which models spell a tool call, and their thinking."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..chat.quoting import Quoted


@dataclass(frozen=True)
class CallForm:
    name: str
    body: Literal["object", "list", "named"]
    """What follows an opener: one call as a JSON object, a list of such, or `name[ARGS]{…}`."""
    openers: tuple[str, ...]
    """The first is the one that the model was trained on."""
    closer: str = ""
    padding: str = ""
    """Between the markers and the body, and between calls."""
    arguments_key: str = "arguments"
    bare: bool = False
    """Whether a reply that begins with a JSON object is a call, without an opener."""

    @property
    def markers(self) -> tuple[str, ...]:
        inner = (CALL_ID, ARGS) if self.body == "named" else ()
        return tuple(filter(None, (*self.openers, self.closer, *inner)))

    def spell(self, content: str, calls: Sequence[Mapping[str, Any]]) -> Quoted:
        """An assistant's message as the model would have written it, for templates that print no calls."""
        objects = [{"name": call["name"], self.arguments_key: call["arguments"]} for call in calls]
        match self.body:
            case "object":
                bodies = [[_dumped(each)] for each in objects]
            case "list":
                bodies = [[_dumped(objects)]]
            case "named":
                bodies = [[call["name"], ARGS, _dumped(call["arguments"])] for call in calls]
        pieces = [content] if content else []
        for body in bodies:
            opening = [] if self.bare else [self.openers[0], self.padding]
            closing = [self.padding, self.closer] if self.closer else []
            pieces += [self.padding if pieces else "", *opening, *body, *closing]
        trusted = {index for index, piece in enumerate(pieces) if piece in self.markers and (index or not content)}
        return Quoted.join_trusting(pieces, trusted)


CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"

HERMES = CallForm("Hermes", "object", ("<tool_call>",), "</tool_call>", padding="\n")
LLAMA_3 = CallForm("Llama-3", "object", ("<|python_tag|>",), arguments_key="parameters", bare=True)
MISTRAL_LIST = CallForm("Mistral", "list", ("[TOOL_CALLS]",))
MISTRAL_NAMED = CallForm("Mistral", "named", ("[TOOL_CALLS]",))
GRANITE = CallForm("Granite", "list", ("<|tool_call|>", "<tool_call>"))

Tags = tuple[str, str]
THINK: Tags = ("<think>", "</think>")
MISTRAL_THINK: Tags = ("[THINK]", "[/THINK]")


def recognise_form(source: str, sample: str) -> CallForm | None:
    """`sample` is what the template prints for tools, and for a call with the argument `probe_value`."""
    both = source + sample
    if "[TOOL_CALLS]" in both:
        return MISTRAL_NAMED if ARGS in both else MISTRAL_LIST
    if "<|start_of_role|>" in both and ("<|tool_call|>" in both or "<tool_call>" not in both):
        return GRANITE
    if "<tool_call>" in sample and '"arguments"' in sample and "<function=" not in sample:
        return HERMES
    if "ipython" in source and re.search(r'"parameters": \{"\w+": "probe_value"', sample):
        return LLAMA_3
    return None


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
