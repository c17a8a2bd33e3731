"""A reply that goes on from the last message, which the assistant left unfinished."""

import reprlib
import secrets

from ...errors import OptionError, UnsupportedError
from ...formats import record
from ..tool_calls.call_forms import Tags
from .abilities import Abilities
from .messages import Message
from .quoting import Quoted

_END = f"END_{secrets.token_hex(8)}"
"""As in transformers, a mark follows the unfinished text through the template, and the prompt ends at it."""
_START = f"START_{secrets.token_hex(8)}"
"""Before unfinished thinking that is passed as content, where a template may print tags of its own."""


@record
class Continuation:
    message: Message
    """With the marks."""
    think_tags: Tags
    is_thinking: bool
    said: str
    """The thinking so far, or else the answer so far."""

    def cut(self, prompt: str) -> str:
        prompt, found, after = prompt.rpartition(_END)
        if not found:
            raise OptionError(
                "The chat template does not print the last message, so it cannot be continued. "
                "Leave out continue_final_message, or pass another template."
            )
        prompt, found, thinking = (prompt if after.startswith(" ") else prompt.rstrip()).partition(_START)  # it trims
        for tag in reversed(self.think_tags):  # the template may have opened the thinking, or skipped it
            if found and prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt + thinking


def read_continuation(keyword: object, last: Message, abilities: Abilities) -> Continuation | None:
    if keyword is None or keyword is False:
        return None
    if keyword is not True and keyword not in ("content", "reasoning_content"):
        raise OptionError(
            f'continue_final_message is {reprlib.repr(keyword)}; it must be true, false, "content" or '
            '"reasoning_content".'
        )
    if last["role"] != "assistant" or "tool_calls" in last:
        raise OptionError(
            "continue_final_message needs a last message from the assistant, without tool calls. "
            "Add one, or leave it out."
        )
    if keyword == "reasoning_content" or (keyword is True and last.get("reasoning_content") and not last["content"]):
        return _in_reasoning(last, abilities)
    return _in_content(last, abilities)


def _in_reasoning(last: Message, abilities: Abilities) -> Continuation:
    said, tags = last.get("reasoning_content", ""), abilities.think_tags
    if last["content"]:
        raise OptionError("The last message has content, so its reasoning cannot be continued. Leave the content out.")
    if not abilities.prints_reasoning and not abilities.layout.answer_openers:
        content = Quoted.joined(_START, Quoted.trusting(tags[0]), f"\n{said}{_END} ")
        return Continuation({"role": "assistant", "content": content}, tags, True, said)
    if not (abilities.thinks and abilities.prints_reasoning):
        raise UnsupportedError(
            "The chat template marks thinking in a way that Seamline does not read, so it cannot be continued. "
            "Give the last message some content."
        )
    return Continuation(last | {"reasoning_content": f"{said}{_END} "}, tags, True, said)


def _in_content(last: Message, abilities: Abilities) -> Continuation:
    """The tags around the model's own thinking are its tokens, even where they are control tokens."""
    opener, closer = tags = abilities.think_tags
    if abilities.layout.answer_openers:  # the template opens the answer, so content cannot hold thinking
        return Continuation(last | {"content": f"{last['content']}{_END} "}, tags, False, last["content"])
    space, opened, rest = last["content"].partition(opener)
    if not opened or space.strip():
        space, opened, rest = "", "", last["content"]
    # The prompt that it answered may have opened the tag.
    thought, closed, answer = rest.partition(closer) if opened or abilities.thinks else (rest, "", "")
    is_thinking = bool(opened and not closed)
    opening, closing = map(Quoted.trusting, (opened, closed))
    content = Quoted.joined(_START if is_thinking else space, opening, thought, closing, f"{answer}{_END} ")
    said = answer.lstrip() if closed else thought
    return Continuation(last | {"content": content}, tags, is_thinking, said)
