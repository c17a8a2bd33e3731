"""Waiting for whole replies in the caller's thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from ..chat_turn import Delta, TokenLogprobs
from .batcher import Batcher
from .generation import Caller, Event, Listener, Piece, Reply, Request, noted

if TYPE_CHECKING:
    from ...text.tool_calls.reply_parser import ReplyParser


class Call(NamedTuple):
    request: Request
    parser: "ReplyParser | None" = None
    """Parts the reply's content from its reasoning and tool calls."""
    parts_in: Callable[[list[int]], Delta] | None = None
    """Does so afterwards, from the tokens of a reply whose text keeps its reasoning."""
    model: type | None = None
    """Of `Reply.parsed`."""


Outcome = Callable[[], Reply] | Exception
"""The caller finishes the reply, so that no step waits for its parser."""


def await_replies(batcher: Batcher, calls: Sequence[Call]) -> list[Reply]:
    """The first failure is raised, and ends the others."""
    replies: dict[int, Callable[[], Reply]] = {}
    caller, outcomes = Caller(), SimpleQueue[tuple[int, Outcome]]()

    def tell(index: int, outcome: Outcome) -> None:
        outcomes.put((index, outcome))

    try:
        listeners = [collector(call, partial(tell, index)) for index, call in enumerate(calls)]
        batcher.start(
            [batcher.prepare(call.request, each, caller) for call, each in zip(calls, listeners, strict=True)]
        )
        while len(replies) < len(calls):
            index, outcome = batcher.receive(outcomes)
            if isinstance(outcome, Exception):
                raise outcome
            replies[index] = outcome
    except BaseException:
        caller.has_left = True
        batcher.drop_cancelled()
        raise
    return [replies[index]() for index in range(len(calls))]


def collector(call: Call, tell: Callable[[Outcome], object]) -> Listener:
    logprobs: list[TokenLogprobs] = []

    def listen(event: Event) -> None:
        if not isinstance(event, Piece):
            tell(event if isinstance(event, Exception) else partial(_parsed, event, call, logprobs))
        elif event.logprobs:
            logprobs.extend(event.logprobs)

    return listen


def _parsed(reply: Reply, call: Call, logprobs: list[TokenLogprobs]) -> Reply:
    if call.parser:
        call.parser.push(reply.text)
        call.parser.finish()
    return finished(reply, call, logprobs)


def finished(reply: Reply, call: Call, logprobs: list[TokenLogprobs]) -> Reply:
    """The call's parser has read all of the text."""
    notes = reply._notes._replace(model=call.model)
    reply = replace(reply, logprobs=None if call.request.top_logprobs is None else logprobs)
    if call.parts_in and (reasoning := call.parts_in(reply.tokens).reasoning_content):
        reply, notes = replace(reply, reasoning_content=reasoning), notes._replace(text_has_reasoning=True)
    elif parser := call.parser:
        whole = parser.whole()
        reply = replace(
            reply,
            text=whole.content,
            finish_reason=parser.finish_reason(reply.finish_reason),
            tool_calls=[call.to_dict() for call in whole.tool_calls],
            reasoning_content=whole.reasoning_content,
        )
    return noted(reply, notes)
