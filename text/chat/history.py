"""Rewrites system messages, tools, calls and results into what one template can print, so that none is dropped."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import count, groupby

from ..tool_calls.call_forms import HERMES, CallForm
from ..tool_calls.conventions import call_id
from .abilities import Abilities
from .layout_inference import with_thought
from .messages import Message, without_images
from .quoting import Quoted
from .template import Tools

_INSTRUCTIONS = "You can call these functions:\n{tools}\nTo call one, write:\n"
_EXAMPLE = {"name": "the function's name", "arguments": {"a parameter": "its value"}}
_RESULT = "The function {name} returned: {content}"
_REMINDER = "Using this result, answer in plain words if you can"
_LONGEST_REPEATED = 500
_FITTED = ("content", "reasoning_content")
"""Any other field for thinking is there only if the caller gave it, and then it stands."""


def fit_history(messages: list[Message], abilities: Abilities) -> list[Message]:
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return messages
    form = abilities.form
    if form and call_id(form, "", 0):
        messages = list(_with_prescribed_ids(messages, form))
    elif abilities.needs_short_ids:
        messages = list(map(_with_short_ids, messages))
    if not abilities.prints_calls:
        messages = [_with_calls_as_text(message, abilities) for message in messages]
    elif not abilities.prints_parallel_calls:
        messages = list(_one_call_at_a_time(messages))
    if role := form and abilities.result_role:
        return [{**message, "role": role} if message["role"] == "tool" else message for message in messages]
    return _with_results_from_the_user(messages)


def fit_fields(messages: list[Message], abilities: Abilities) -> list[Message]:
    """The assistant's text and thinking, where the template looks for them. After this, content may not be text."""
    fitted = [_with_own_fields(each, abilities) if each["role"] == "assistant" else each for each in messages]
    return abilities.shaped(fitted)


def fit_system(messages: list[Message], abilities: Abilities) -> list[Message]:
    """A system message that the template refuses joins the user's next words, or else those before it."""
    fitted: list[Message] = []
    waiting: list[str] = []
    has_system = False

    def join_earlier() -> None:
        if waiting and fitted and fitted[-1]["role"] == "user":
            fitted[-1] = fitted[-1] | {"content": "\n\n".join([fitted[-1]["content"], *waiting])}
        elif waiting:
            fitted.append({"role": "user", "content": "\n\n".join(waiting)})

    for index, message in enumerate(messages):
        role = message["role"]
        if role == "system" and (
            abilities.refuses_system(is_first=not index) or (has_system and abilities.keeps_one_system)
        ):
            waiting.append(message["content"])
            continue
        has_system |= role == "system"
        if role == "user" and waiting:
            message = message | {"content": "\n\n".join([*waiting, message["content"]])}
        else:
            join_earlier()
        fitted.append(message)
        waiting.clear()
    join_earlier()
    return fitted


def fit_interruptions(messages: list[Message], abilities: Abilities) -> list[Message]:
    """What the user says right after a tool's result joins that result, if the template would refuse it."""
    fitted: list[Message] = []
    for message in messages:
        if (
            message["role"] == "user"
            and fitted
            and fitted[-1]["role"] == "tool"
            and abilities.refuses_user_after_result
        ):
            fitted[-1] = fitted[-1] | {"content": Quoted.joined(fitted[-1]["content"], "\n\n", message["content"])}
        else:
            fitted.append(message)
    return fitted


def with_instructions(messages: list[Message], tools: Tools, abilities: Abilities) -> list[Message]:
    """Offer the tools in the first message, for a template that cannot."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = (abilities.form or HERMES).spell("", [_EXAMPLE])
    instructions = Quoted.joined(_INSTRUCTIONS.format(tools=listed), example)
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": Quoted.joined(first["content"], "\n\n", instructions)}, *rest]
    if abilities.prints_system:
        return [{"role": "system", "content": instructions}, *messages]
    if first["role"] == "user":
        return [{**first, "content": Quoted.joined(instructions, "\n\n", first["content"])}, *rest]
    return [{"role": "user", "content": instructions}, *messages]


def _with_own_fields(message: Message, abilities: Abilities) -> Message:
    content, thought = message["content"], message.get("reasoning_content", "")
    if "tool_calls" in message:
        if content and not abilities.prints_calls_after_text:
            content = ""
        elif content and thought and not abilities.prints_calls_after_both:
            content, thought = "", f"{thought}\n\n{content}"
    others = {key: value for key, value in message.items() if key != "content"}
    message = abilities.fitted(others | ({"content": content} if content else {}))
    field = thought and abilities.thought_field
    return with_thought(message, field, thought) if field and field not in message.keys() - _FITTED else message


def _with_prescribed_ids(messages: list[Message], form: CallForm) -> Iterator[Message]:
    """Such an id holds the function's name, and counts the conversation's calls."""
    indices, ids = count(), dict[str, str | None]()
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = [call | {"id": call_id(form, call["function"]["name"], next(indices))} for call in calls]
            ids |= {old["id"]: new["id"] for old, new in zip(calls, renamed, strict=True)}
            message = message | {"tool_calls": renamed}
        yield (
            message | {"tool_call_id": ids[message["tool_call_id"]]} if message.get("tool_call_id") in ids else message
        )


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates insist on nine letters or digits."""

    def short(identity: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", identity)
        return identity if fits else hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:9]

    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message


def _with_calls_as_text(message: Message, abilities: Abilities) -> Message:
    if "tool_calls" not in message:
        return message
    content = (abilities.form or HERMES).spell(message["content"], [call["function"] for call in message["tool_calls"]])
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each later call of a message moves to just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            due = [call for call in waiting if call["id"] == message["tool_call_id"]][:1]
        else:
            due = waiting.copy()
        for call in due:
            waiting.remove(call)
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        if "tool_calls" in message:
            first, *waiting = message["tool_calls"]
            message = {**message, "tool_calls": [first]}
        yield message
    yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting)


def _with_results_from_the_user(messages: list[Message]) -> list[Message]:
    """Results share a turn with each other and with the user's next words, since roles may have to alternate."""
    fitted: list[Message] = []
    question = ""
    for is_the_users, group in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        turns = list(group)
        if is_the_users and any(turn["role"] == "tool" for turn in turns):
            texts = [_RESULT.format_map({"name": "", **t}) if t["role"] == "tool" else t["content"] for t in turns]
            if turns[-1]["role"] == "tool":
                # Without this, small models repeat the call or the result.
                texts.append(_REMINDER + (f": {question}" if 0 < len(question) <= _LONGEST_REPEATED else "."))
            fitted.append({"role": "user", "content": "\n\n".join(texts)})
        else:
            fitted += turns
        question = next((without_images(t["content"]) for t in reversed(turns) if t["role"] == "user"), question)
    return fitted
