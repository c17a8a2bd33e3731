"""Rewrites system messages, tools, calls and results into what one template can print, so that none is dropped."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import groupby

from ..tool_calls.call_forms import HERMES, MISTRAL_LIST, MISTRAL_NAMED
from .abilities import Abilities
from .messages import Message
from .template import Tools

_INSTRUCTIONS = """You can call these functions:
{tools}
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_RESULT = "The function {name} returned: {content}"
_REMINDER = "Using this result, answer in plain words if you can"
_LONGEST_REPEATED = 500


def fit_history(messages: list[Message], abilities: Abilities) -> list[Message]:
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return messages
    form = abilities.form
    if form in (MISTRAL_LIST, MISTRAL_NAMED):
        messages = list(map(_with_short_ids, messages))
    if form is None or not abilities.prints_calls:
        messages = [_with_calls_as_text(message, abilities) for message in messages]
    elif not abilities.prints_parallel_calls:
        messages = list(_one_call_at_a_time(messages))
    if role := form and abilities.result_role:
        return [{**message, "role": role} if message["role"] == "tool" else message for message in messages]
    return _with_results_from_the_user(messages)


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


def with_instructions(messages: list[Message], tools: Tools, abilities: Abilities) -> list[Message]:
    """Offer the tools in the first message, for a template that cannot."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    if abilities.prints_system:
        return [{"role": "system", "content": instructions}, *messages]
    if first["role"] == "user":
        return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]
    return [{"role": "user", "content": instructions}, *messages]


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
        question = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), question)
    return fitted
