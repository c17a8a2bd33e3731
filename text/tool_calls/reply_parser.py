"""Sorts the text of a reply, as it arrives, into reasoning, content and tool calls."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from .call_forms import ARGS, CALL_ID
from .call_json import Call, read_calls, read_named_call
from .deltas import CallPart, Delta, ToolCall
from .reply_format import ReplyFormat
from .scanner import Scanner, Waiting

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;,]*")
_NAME = re.compile(r"[\w.:/-]*")


class ReplyParser:
    """A call appears only once it is whole and valid; anything else stays content.

    With `streams_calls`, deltas also have `call_parts`. A call that has parts and never becomes whole is then not
    repeated as content, and `whole` leaves it out. `whole` has no parts.
    """

    def __init__(self, reply: ReplyFormat, streams_calls: bool = False) -> None:
        self._streams_calls = streams_calls
        self._reply = reply
        self._spellings = str.maketrans({reply.shown(marker): marker for marker in reply.control_ids})
        self._scanner = Scanner()
        self._content, self._reasoning = _Channel(), _Channel()
        self._calls: list[ToolCall] = []
        self._reported_calls = 0
        self._parsing = self._parse()

    def push(self, piece: str) -> Delta:
        self._scanner.text += piece
        next(self._parsing, None)
        calls, self._reported_calls = self._calls[self._reported_calls :], len(self._calls)
        parts = [CallPart(call.index, call.id, call.name, call.arguments) for call in calls if self._streams_calls]
        return replace(self._delta(self._content.news(), self._reasoning.news(), calls), call_parts=tuple(parts))

    def finish(self) -> Delta:
        """What was held back because it might have begun a marker or a call."""
        self._scanner.ended = True
        return self.push("")

    def whole(self) -> Delta:
        """Every delta so far, joined."""
        return self._delta("".join(self._content.pieces), "".join(self._reasoning.pieces), self._calls)

    def finish_reason(self, reason: str) -> str:
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _delta(self, content: str, reasoning: str, calls: Sequence[ToolCall]) -> Delta:
        if self._spellings:
            content, reasoning = content.translate(self._spellings), reasoning.translate(self._spellings)
        return Delta(content, reasoning, tuple(calls))

    def _parse(self) -> Waiting[None]:
        yield from self._thinking()
        if self._reply.toolbox.callable:
            yield from self._content_and_calls()
        else:
            yield from self._scanner.pass_until((), self._content.add)

    def _thinking(self) -> Waiting[None]:
        scanner = self._scanner
        opener, closer = map(self._reply.shown, self._reply.think_tags)
        start = 0 if self._reply.is_begun else (yield from scanner.span(_SPACE, 0))
        if not self._reply.is_begun and (yield from scanner.starts(opener, start)):
            start = yield from scanner.span(_SPACE, start + len(opener))
        elif not self._reply.is_thinking:
            return
        scanner.take(start)
        if (yield from scanner.pass_until([closer], self._reasoning.add_but_last_space)):
            scanner.take((yield from scanner.span(_SPACE, len(closer))))

    def _content_and_calls(self) -> Waiting[None]:
        scanner, form = self._scanner, self._reply.form
        openers = list(map(self._reply.shown, form.openers))
        if form.bare and (self._reply.is_thinking or not self._reply.is_begun):
            yield from self._take_calls(0)
        while opener := (yield from scanner.pass_until(openers, self._content.add_but_last_space)):
            if not (yield from self._take_calls(len(opener))):
                self._content.add_but_last_space(scanner.take(len(opener)))
        if not self._calls:
            self._content.add("")

    def _take_calls(self, start: int) -> Waiting[bool]:
        """Whether there were any. If not, the text is left as it was."""
        scanner, form = self._scanner, self._reply.form
        taken = False
        while True:
            start = yield from scanner.span(_SEPARATOR if taken else _SPACE, start)
            calls, end = yield from (self._named(start) if form.body == "named" else self._json(start))
            if not calls or any(name not in self._reply.toolbox.callable for name, _ in calls):
                break
            for name, arguments in calls:
                self._calls.append(ToolCall(len(self._calls), f"call_{os.urandom(12).hex()}", name, arguments))
            scanner.take(end)
            taken, start = True, 0
            if form.closer:
                closer = self._reply.shown(form.closer)
                end = yield from scanner.span(_SPACE, 0)
                is_closed = yield from scanner.starts(closer, end)
                if is_closed or closer.startswith(scanner.text[end:]):  # the reply may end inside it
                    scanner.take(end + len(closer))
                    break
            if form.body != "object":
                break
        if taken:
            self._content.part(scanner.take((yield from scanner.span(_SPACE, 0))))
        return taken

    def _json(self, start: int) -> Waiting[tuple[list[Call], int]]:
        end = yield from self._scanner.brackets(start)
        return (read_calls(self._spelled(start, end)), end) if end else ([], 0)

    def _named(self, start: int) -> Waiting[tuple[list[Call], int]]:
        scanner = self._scanner
        identity, arguments = self._reply.shown(CALL_ID), self._reply.shown(ARGS)
        position = yield from scanner.span(_NAME, start)
        name = scanner.text[start:position]
        if (yield from scanner.starts(identity, position)):
            position = yield from scanner.span(_NAME, position + len(identity))
        if (yield from scanner.starts(arguments, position)):
            position += len(arguments)
        position = yield from scanner.span(_SPACE, position)
        end = yield from scanner.brackets(position)
        return (read_named_call(name, self._spelled(position, end)), end) if end else ([], 0)

    def _spelled(self, start: int, end: int) -> str:
        return self._scanner.text[start:end].translate(self._spellings)


class _Channel:
    """Text that is handed out in pieces."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._reported = 0
        self._space = ""

    def add(self, text: str) -> None:
        if text := self._space + text:
            self.pieces.append(text)
        self._space = ""

    def add_but_last_space(self, text: str) -> None:
        """White space at the end waits, and is dropped if no more text comes."""
        if words := text.rstrip():
            self.add(words)
        self._space += text[len(words) :]

    def part(self, space: str) -> None:
        """Keep one stretch of white space between what came so far and what may follow."""
        self._space = (self._space or space) if self.pieces else ""

    def news(self) -> str:
        text, self._reported = "".join(self.pieces[self._reported :]), len(self.pieces)
        return text
