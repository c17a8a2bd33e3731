"""Finds what a template puts around the thinking and the answer."""

import re
from dataclasses import replace
from itertools import accumulate

from ..tool_calls.call_forms import Layout
from ..tool_calls.patterns import atoms, common_start, leading_space, markers_in
from .messages import Message
from .probes import ANSWER, CALL, PROBE, THOUGHT, Probes

AS_PART = "content"
"""In place of a field for the thinking: it is a part of the content."""
_FIELDS = ("reasoning_content", "thinking", "reasoning", AS_PART)


def with_thought(message: Message, field: str, thought: str) -> Message:
    if field != AS_PART:
        return message | {field: thought}
    text = [{"type": "text", "text": message["content"]}] if message.get("content") else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def thought_field(probes: Probes, source: str) -> str | None:
    """Where the template looks for an assistant's thinking."""
    for field in _FIELDS:
        if ("thinking" if field == AS_PART else field) in source:
            text = "".join(thinking_turns(probes, field))
            if THOUGHT in text and not re.search(rf"""thinking['"]: ['"]{THOUGHT}""", text):  # not the parts' JSON
                return field
    return None


def thinking_turns(probes: Probes, field: str) -> tuple[str, str]:
    """Before an answer and before a call. Some templates keep it for only one of them."""
    answer, call = ({"content": ANSWER}, {"tool_calls": [CALL]})
    return probes.turn(**with_thought(answer, field, THOUGHT)), probes.turn(**with_thought(call, field, THOUGHT))


def infer_layout(probes: Probes, field: str) -> Layout | None:
    answering, calling = thinking_turns(probes, field)
    to_answer, to_call = (turn.partition(THOUGHT)[2].partition(PROBE)[0] for turn in (answering, calling))
    closer = (
        common_start(to_answer, to_call) if to_answer and to_call else to_answer or "".join(markers_in(to_call)[:1])
    )
    before = (answering if THOUGHT in answering else calling).partition(THOUGHT)[0]
    if not markers_in(closer) or not (opener := _opener(before, probes.prompt, closer.strip())).strip():
        return None
    # Where each message begins alike, that beginning belongs to the next one.
    overlap = [start for start in accumulate(atoms(opener.strip())) if closer.rstrip().endswith(start)]
    closer = closer.rstrip().removesuffix("".join(overlap[-1:])) or closer
    layout = Layout((opener.strip(), closer.strip()), thinks=True, lead=leading_space(opener))
    written = probes.after_prompt(probes.turn(content=ANSWER)).lstrip()
    is_opened = probes.prompt.rstrip().endswith(opener.strip())
    layout = replace(layout, may_skip=written.startswith(closer.strip()) and not is_opened)
    return _with_answer(layout, probes, to_answer.removeprefix(closer) if to_answer else None)


def _with_answer(layout: Layout, probes: Probes, opener: str | None) -> Layout:
    """`opener` is what follows the thinking before an answer, if the template prints both."""
    plain, call, both = (
        after_thinking(probes.turn(**fields), probes, layout)
        for fields in ({"content": ANSWER}, {"tool_calls": [CALL]}, {"content": ANSWER, "tool_calls": [CALL]})
    )
    openers = _marked(plain.partition(ANSWER)[0] if opener is None else opener)
    if openers and ANSWER in both:  # text before a call may have another
        openers = _marked(*openers, both.partition(ANSWER)[0])
    closers = [plain.partition(ANSWER)[2]]
    start, to_call = call.partition(PROBE)[0].lstrip(), both.partition(ANSWER)[2].partition(PROBE)[0]
    if to_call.endswith(start):
        closers.append(to_call.removesuffix(start))
    closer = layout.think_tags[1]
    has_channels = bool(openers) and probes.prompt.rstrip().endswith(closer[closer.rindex(markers_in(closer)[-1]) :])
    closers = [each.strip() for each in (*closers, closer if has_channels else "")]
    return replace(layout, answer_openers=openers, answer_closers=_marked(*closers), has_channels=has_channels)


def after_thinking(turn: str, probes: Probes, layout: Layout) -> str:
    """What the model writes of a turn, less any empty thinking at its start."""
    text = probes.after_prompt(turn)
    for tag in layout.think_tags:
        text = text.lstrip().removeprefix(tag) if text.lstrip().startswith(tag) else text
    return text


def _marked(*patterns: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(pattern.rstrip() for pattern in patterns if markers_in(pattern)))


def _opener(before: str, prompt: str, closer: str) -> str:
    """`before` is all that precedes the thinking in a turn. The prompt may end short of that, with it, or past it."""
    shared = common_start(before, prompt)
    written, prompted = before.removeprefix(shared), prompt.removeprefix(shared)
    if re.fullmatch(r"</[^<>]+>", closer):
        return leading_space(written) * bool(written.strip()) + closer.replace("/", "", 1)
    if written.strip():
        return written
    if prompted.strip() and not prompted.strip().startswith(closer):
        return prompted
    endings = accumulate(reversed(atoms(before.rstrip())), lambda ending, atom: atom + ending)
    opener = next((ending for ending in endings if ending not in closer), "")
    return opener if markers_in(opener) else ""
