"""What models write although their templates do not show it. Each entry is found by a marker."""

import re
from collections.abc import Collection
from dataclasses import replace

from .call_forms import HERMES, THINK, CallForm, JsonArguments, JsonCall, Layout, LiteralArguments, TaggedArguments
from .patterns import ID, INDEX, NAME

NAMED_ID = f"functions.{NAME}:{INDEX}"
"""The id of a call whose name is written nowhere else."""
TURN_BOUNDS = ("<|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|>", "<|observation|>")
"""They end a reply, though a template's last message does not show that."""

_CHANNEL, _MESSAGE, _NEXT_MESSAGE = "<|channel|>", "<|message|>", "<|end|><|start|>assistant"
_FINAL = f"{_CHANNEL}final{_MESSAGE}"
_CHANNELS = Layout(
    (f"{_CHANNEL}analysis{_MESSAGE}", _NEXT_MESSAGE),
    answer_openers=(_FINAL, f"{_CHANNEL}final <|constrain|>json{_MESSAGE}", f"{_CHANNEL}commentary{_MESSAGE}"),
    answer_closers=(_NEXT_MESSAGE,),
    has_channels=True,
)
_LAYOUTS = {
    _FINAL: _CHANNELS,
    "[THINK]": Layout(("[THINK]", "[/THINK]")),
    "<|inner_prefix|>": Layout(("<|inner_prefix|>", "<|inner_suffix|>")),
    "[BEGIN FINAL RESPONSE]": Layout(
        ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"), answer_closers=("[END FINAL RESPONSE]",)
    ),
    **dict.fromkeys(THINK, Layout()),
}

_NAMED_CALL = f"<|tool_call_begin|>{NAMED_ID}<|tool_call_argument_begin|>"
_FORMS = {
    "[ARGS]": CallForm((f"[TOOL_CALLS]{NAME}[ARGS]",), JsonArguments(), f"[TOOL_CALLS]{NAME}[ARGS]"),
    "[TOOL_CALLS]": CallForm(("[TOOL_CALLS][",), JsonCall(), ", ", "]"),
    "<|tool_call_argument_begin|>": CallForm(
        (f"<|tool_calls_section_begin|>{_NAMED_CALL}",),
        JsonArguments(),
        f"<|tool_call_end|>{_NAMED_CALL}",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    **dict.fromkeys(
        ("<|tool_call_start|>", "<|tool_list_start|>"),
        CallForm((f"<|tool_call_start|>[{NAME}",), LiteralArguments(), f", {NAME}", "]<|tool_call_end|>"),
    ),
}
_ROLE_FORM = CallForm(("<|tool_call|>[",), JsonCall(), ", ", "]", slips=("<tool_call>[",))


def conventional_layout(source: str, inferred: Layout | None) -> Layout:
    """The inferred one, with what is known besides about its tags. Or else the one that the source mentions."""
    if inferred is None:
        return next((replace(each, thinks=True) for marker, each in _LAYOUTS.items() if marker in source), Layout())
    known = next((each for each in _LAYOUTS.values() if each.think_tags == inferred.think_tags), Layout())
    return replace(
        inferred,
        answer_openers=tuple(dict.fromkeys(inferred.answer_openers + known.answer_openers)),
        answer_closers=tuple(dict.fromkeys(inferred.answer_closers + known.answer_closers)),
    )


def conventional_form(source: str, offer: str, tokens: Collection[str]) -> CallForm | None:
    """For a template that offers tools, and prints no calls."""
    both = source + offer
    if form := next((form for marker, form in _FORMS.items() if marker in both), None):
        return form
    if "<|start_of_role|>" in both and ("<|tool_call|>" in both or "<tool_call>" not in both):
        return _ROLE_FORM
    if "<tool_call>" in offer:
        return HERMES if '"arguments"' in offer and "<function=" not in offer else None
    return next((form for marker, form in _FORMS.items() if marker in tokens), None)


def with_variants(form: CallForm, tokens: Collection[str]) -> CallForm:
    """Other ways in which models begin calls of this form."""
    start, starts, slips = form.starts[0], list(form.starts), list(form.slips)
    if not start.strip():
        (starts if "<|python_tag|>" in tokens else slips).append("<|python_tag|>")
        form = replace(form, between=form.between or "; ")
    if "[ARGS]" in start:
        bare = start.replace(f"[CALL_ID]{ID}", "").removesuffix("[ARGS]")
        starts.append(f"{bare}[ARGS]")
        slips += [f"{bare}[CALL_ID]{ID}[ARGS]", bare]
    if _CHANNEL in start:  # the recipient may follow the channel, and the content's type is optional
        recipient = start.partition(_CHANNEL)[0]
        for channel, found in (("commentary", starts), ("analysis", slips)):
            for header in (f"{_CHANNEL}{channel}{recipient}", f"{recipient}{_CHANNEL}{channel}"):
                found += [f"{header}{kind}{_MESSAGE}" for kind in (" <|constrain|>json", "", " json")]
                slips.append(f"{header} code{_MESSAGE}")
    if isinstance(form.body, JsonCall) and NAME in start:  # the object has the name too
        slips.append(start.replace(NAME, ""))
    if isinstance(form.body, TaggedArguments) and (inner := re.search(rf"(?<=\n)<[^<>]+{NAME}[^<>]*>\s*$", start)):
        slips.append(inner[0])  # without the tag around it
    return replace(form, starts=tuple(dict.fromkeys(starts)), slips=tuple(each for each in slips if each not in starts))


def call_id(form: CallForm, name: str, index: int) -> str | None:
    """The id that the form prescribes, if any."""
    return NAMED_ID.replace(INDEX, str(index)).replace(NAME, name) if NAMED_ID in form.starts[0] else None
