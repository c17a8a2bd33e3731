"""One turn of a chat: the prompt, what the reply is held to, and how it is read."""

import reprlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

from ...errors import ContextFullError, OptionError, SeamlineWarning, UnsupportedError
from ...formats import record
from ..sampling.keywords import Sampling
from ..stream import TextStream
from ..tokenizer.tokenizer import Tokenizer, context_full
from ..tool_calls.deltas import Delta
from ..tool_calls.reply_format import ReplyFormat
from ..tool_calls.reply_grammar import answer_rules, reply_grammar
from ..tool_calls.schemas import plain_json
from ..tool_calls.tools import Toolbox, is_strict, read_toolbox, response_schema
from .abilities import Abilities
from .continuation import Continuation, read_continuation
from .history import fit_fields, fit_history, fit_interruptions, fit_system, with_instructions
from .images import PlacedRows, Vision, check_count, encode_with_images, fit_images
from .messages import ImagePart, Message, plain_messages, without_images
from .template import Messages, Tools
from .thinking import budget_for, checked_budget, with_thinking

if TYPE_CHECKING:
    from ..tool_calls.reply_parser import ReplyParser

TURN_KEYWORDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "chat_template_kwargs",
    "parse_special",
    "continue_final_message",
    "reasoning_effort",
    "reasoning_budget",
)
_MESSAGES_READ_AT_ONCE = 1 << 11
_ENDING_TOKENS = 128
"""Enough for the tags that a prompt may end with, even byte by byte."""


@record
class ChatTurn:
    prompt: list[int]
    sampling: Sampling
    """The caller's, with the reply's grammar and the control tokens that the parser must see."""
    reply: ReplyFormat
    text: Callable[[], str]
    """The prompt as the template prints it."""
    images: PlacedRows = ()

    def parser(self, streams_calls: bool = False) -> "ReplyParser":
        """A fresh one. The reply's text must go through it."""
        from ..tool_calls.reply_parser import ReplyParser

        return ReplyParser(self.reply, streams_calls)

    def parts_in(self, tokenizer: Tokenizer, tokens: list[int]) -> Delta:
        """For a reply whose text did not go through the parser."""
        stream, parser = TextStream(tokenizer, self.sampling.stop, (), self.sampling.shown_tokens), self.parser()
        parser.push("".join(map(stream.push, tokens)) + stream.finish())
        parser.finish()
        return parser.whole()


def prepare_turn(
    tokenizer: Tokenizer,
    messages: Messages,
    sampling: Sampling,
    *,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: object = None,
    response_format: object = None,
    chat_template_kwargs: object = None,
    parse_special: object = None,
    continue_final_message: object = None,
    reasoning_effort: object = None,
    reasoning_budget: object = None,
    context: int | None = None,
    vision: Vision | None = None,
) -> ChatTurn:
    """The keywords take OpenAI's JSON values. Whatever is wrong with them is refused here, a schema included.

    So is a prompt that overflows `context`, without being tokenized to its end.
    """
    toolbox = read_toolbox(tools, tool_choice, parallel_tool_calls)
    sampling = with_response_format(sampling, response_format)
    variables = _checked_variables(chat_template_kwargs)
    template = tokenizer._choose_template(toolbox.tools, None)
    budget = checked_budget(reasoning_effort, reasoning_budget)
    variables = with_thinking(variables, template.source, reasoning_effort, budget)
    abilities = tokenizer._abilities(template, variables)
    special = checked_flag("parse_special", parse_special)

    images: list[ImagePart] = []

    def fitted(conversation: list[Message]) -> list[Message]:
        shown = fit_images(conversation, abilities, vision.marker) if vision and images else conversation
        return fit_fields(shown, abilities)

    def encode(
        conversation: list[Message], tools: Tools | None = None, cut: Callable[[str], str] = str
    ) -> tuple[list[int], PlacedRows]:
        marker = vision.marker if vision and images else None
        text, plain_at = tokenizer._render_conversation(
            template, fitted(conversation), tools, variables, special=special, context=context, cut=cut, marker=marker
        )
        if vision and images:
            return encode_with_images(tokenizer, text, plain_at, images, vision, context)
        return tokenizer._encode_prompt(text, True, context, plain_at), ()

    if context is not None:
        _try_endings(messages, abilities, encode, context)
    plain = plain_messages(messages, images if vision else None)
    check_count(images)
    continued = read_continuation(continue_final_message, plain[-1], abilities)
    if continued:
        plain[-1] = continued.message
        variables["add_generation_prompt"] = False
    history = fit_history(plain, abilities)
    offered = [tool for tool in toolbox.tools if not tool["function"].get("unlisted")] or None  # the rest: in a message
    conversation = fit_system(history, abilities)
    if conversation != history:
        _warn(f"The chat template of {tokenizer._name} takes {_system_limit(abilities)} joined to the user's message.")
    conversation = fit_interruptions(conversation, abilities)
    if offered and abilities.form is None:
        _warn(
            f"The chat template of {tokenizer._name} has no form of tool call that Seamline reads, so the tools are "
            "described in the first message and called in the Hermes form. A model that was not trained for it may "
            "need tool_choice to call one."
        )
        if toolbox.forced and parallel_tool_calls is None:
            toolbox = replace(toolbox, parallel=False)  # such a model tends to repeat its call for ever
    if offered and not (abilities.form and abilities.offers_tools):
        conversation, offered = with_instructions(conversation, offered, abilities), None
    prompt, placed = encode(conversation, offered, continued.cut if continued else str)

    reply = _reply_format(tokenizer, abilities, toolbox, prompt)
    if continued:
        reply, sampling = _continuing(tokenizer, continued, prompt, reply, sampling)
    lark = _grammar(tokenizer, sampling, reply)
    sampling = replace(sampling, lark=lark, shown_tokens=tuple(reply.control_ids.values()), think_tags=reply.think_tags)

    def text() -> str:
        whole = template.render(fitted(conversation), offered, tokenizer._named_tokens | variables)
        return continued.cut(whole) if continued else whole

    return ChatTurn(prompt, replace(sampling, thinking_budget=budget_for(reply, budget)), reply, text, placed)


def _try_endings(
    messages: Messages, abilities: Abilities, encode: Callable[[list[Message]], object], context: int
) -> None:
    """Reading very many messages is slow, and needless if their last ones overflow the context already."""
    if isinstance(messages, list | tuple) and _least_tokens_of_calls(messages) > context:
        raise context_full(f"at least {context + 1}", context)
    count = _MESSAGES_READ_AT_ONCE
    while isinstance(messages, list | tuple) and 2 * count < len(messages):
        ending = messages[-count:]
        from_user = list(dropwhile(lambda m: not isinstance(m, Mapping) or m.get("role") != "user", ending))
        try:
            with suppress(OptionError, UnsupportedError):  # a fault is told of the whole, by its right index
                plain = plain_messages(from_user or ending, [])
                texts = [message | {"content": without_images(message["content"])} for message in plain]
                encode(fit_system(fit_history(texts, abilities), abilities))
        except ContextFullError:
            raise context_full(f"at least {context + 1}", context) from None
        count *= 3


def _least_tokens_of_calls(messages: Messages) -> int:
    """A call takes four tokens at least, and no token spans eight lists or objects. Parsing them would be slow."""
    lists = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    calls = [call for each in lists if isinstance(each, list | tuple) for call in each if isinstance(call, Mapping)]
    functions = (call.get("function", call) for call in calls)
    arguments = (each.get("arguments") for each in functions if isinstance(each, Mapping))
    return 4 * len(calls) + sum(each.count("],") + each.count("},") for each in arguments if isinstance(each, str)) // 8


def _continuing(
    tokenizer: Tokenizer, continued: Continuation, prompt: list[int], reply: ReplyFormat, sampling: Sampling
) -> tuple[ReplyFormat, Sampling]:
    is_begun = bool(continued.said.strip())
    if continued.is_thinking:
        return replace(reply, is_thinking=True, is_begun=is_begun), sampling
    if not is_begun:
        return reply, sampling
    if reply.toolbox.forced:
        raise OptionError("A forced tool call cannot continue a message that has content. Leave out one of them.")
    is_trimmed = not tokenizer.decode(prompt[-16:])[-1:].isspace()
    said = continued.said.rstrip() if is_trimmed else continued.said
    if sampling.json_schema is not None or sampling.grammar is not None:
        sampling = replace(sampling, said=said if sampling.grammar else said.lstrip())
    return replace(reply, is_thinking=False, may_think=False, is_answering=True, is_begun=True), sampling


def _system_limit(abilities: Abilities) -> str:
    if abilities.keeps_one_system:
        return "only one system message, so the text of any other is"
    place = "at all" if abilities.refuses_system(is_first=True) else "after the first message"
    return f"no system message {place}, so its text is"


def _warn(message: str) -> None:
    warnings.warn(message, SeamlineWarning, stacklevel=3)


def checked_flag(keyword: str, value: object) -> bool:
    if not isinstance(value, bool | None):
        raise OptionError(f"{keyword} is {reprlib.repr(value)}; it must be True or False.")
    return bool(value)


def with_response_format(sampling: Sampling, response_format: object) -> Sampling:
    schema = response_schema(response_format)
    if schema is None:
        return sampling
    if sampling.json_schema is not None or sampling.grammar is not None:
        raise OptionError("response_format cannot be combined with json_schema or grammar. Pass one of them.")
    return replace(sampling, json_schema=schema, strict_schema=is_strict(response_format))


def grammar_of(tokenizer: Tokenizer, sampling: Sampling) -> str | None:
    """What a reply is held to, whether or not it is a turn of a chat. It has been compiled, and so checked."""
    return sampling.lark or _grammar(tokenizer, sampling, ReplyFormat(Toolbox([], {}, forced=False, parallel=True)))


def _grammar(tokenizer: Tokenizer, sampling: Sampling, reply: ReplyFormat) -> str | None:
    from_gbnf = None
    if sampling.grammar:
        from ..grammars.gbnf_to_lark import lark_from_gbnf

        from_gbnf = lark_from_gbnf(sampling.grammar, tokenizer)
    answer = answer_rules(sampling.json_schema, sampling.strict_schema, from_gbnf)
    if answer and reply.toolbox.forced and sampling.grammar:
        raise OptionError("grammar cannot be combined with a forced tool call. Leave out one of them.")
    lark = reply_grammar(reply, answer, tokenizer._vocabulary.space_prefix and not sampling.grammar)
    if lark is not None:
        if sampling.ignore_eos:
            raise OptionError(
                "ignore_eos cannot be combined with a schema, a grammar or a forced call, which must end."
            )
        tokenizer._grammars.check(lark)
    return lark


def _reply_format(tokenizer: Tokenizer, abilities: Abilities, toolbox: Toolbox, prompt: list[int]) -> ReplyFormat:
    reply = abilities.reply_format(toolbox, tokenizer.decode(prompt[-_ENDING_TOKENS:]))
    patterns = (*reply.layout.patterns, *(reply.form.patterns if toolbox.callable else ()))
    parts = (part for pattern in patterns for part in tokenizer._markers.cut(pattern, special=True))
    vocabulary = tokenizer._vocabulary
    control = [part for part in parts if isinstance(part, int) and vocabulary.is_control(part)]
    return replace(reply, control_ids={vocabulary.tokens[token]: token for token in control})


def _checked_variables(variables: object) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise OptionError(
            f"chat_template_kwargs is {reprlib.repr(variables)}; "
            'it must be an object such as {"enable_thinking": false}.'
        )
    for name in ("messages", "tools"):
        if name in variables:
            raise OptionError(f"chat_template_kwargs cannot hold `{name}`. Pass them as `{name}` itself.")
    return dict(plain_json(variables, "chat_template_kwargs"))
