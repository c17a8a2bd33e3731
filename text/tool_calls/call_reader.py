"""Reads a run of tool calls, in any form."""

import os
import re
from collections.abc import Callable, Sequence

from .argument_readers import ArgumentReader, MalformedError, copy_json
from .call_forms import JsonArguments, JsonCall
from .call_json import Call, is_json, read_call
from .deltas import CallPart, ToolCall
from .parameter_types import Parameter
from .patterns import SPACE, awaited, common_start, expression, markers_in
from .reply_format import ReplyFormat
from .scanner import Scanner, Waiting

_SEPARATOR = re.compile(r"[\s;,]*")
_BRACE, _BRACKET = (SPACE + awaited(f"(?=[{brackets}])") for brackets in ("{", "{["))


class CallLog:
    """A reply's calls. If it `streams`, also their parts since `news` was last asked for."""

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.calls: list[ToolCall] = []
        self._parts: list[tuple[ToolCall, list[str]]] = []
        self._open: ToolCall | None = None
        self._count = self._reported = 0

    def write(self, name: str, fragment: str) -> None:
        if self.streams and fragment:
            self._part(name).append(fragment)

    def add(self, name: str, arguments: str) -> None:
        if self.streams:
            unwritten = "" if self._open else arguments
            self._part(name).append(unwritten)
        call = self._open or self._new(name)
        self.calls.append(ToolCall(call.index, call.id, name, arguments))
        self._open = None

    def abandon(self) -> bool:
        """Whether parts of the unfinished call have gone out."""
        call, self._open = self._open, None
        return call is not None

    def news(self) -> tuple[tuple[ToolCall, ...], tuple[CallPart, ...]]:
        calls, self._reported = self.calls[self._reported :], len(self.calls)
        parts, self._parts = self._parts, []
        return tuple(calls), tuple(CallPart(call.index, call.id, call.name, "".join(text)) for call, text in parts)

    def _new(self, name: str) -> ToolCall:
        self._count += 1
        return ToolCall(self._count - 1, f"call_{os.urandom(12).hex()}", name, "")

    def _part(self, name: str) -> list[str]:
        self._open = self._open or self._new(name)
        if not self._parts or self._parts[-1][0] is not self._open:
            self._parts.append((self._open, []))
        return self._parts[-1][1]


class CallReader:
    """`give_back` gets the text of what turns out to be no call, and `part` the white space after a call.

    So many `retries` may read a broken call's text again. Their number is fixed, to keep the time linear.
    """

    def __init__(
        self,
        reply: ReplyFormat,
        scanner: Scanner,
        log: CallLog,
        give_back: Callable[[str], None],
        part: Callable[[str], None],
        retries: int = 0,
    ) -> None:
        self._reply, self._scanner, self._log = reply, scanner, log
        self._give_back, self._part = give_back, part
        self._retries = retries
        self._mark = 0
        """Where the text begins that is not yet part of a whole call."""
        form = reply.form
        between, end = reply.shown(form.between or ""), reply.shown(form.end)
        if isinstance(form.body, JsonCall):  # lists and commas are read with the objects
            between, end = between.lstrip() if markers_in(between) else "", end.lstrip().removeprefix("]")
        self._closer = common_start(between, end)
        self._between, self._end = between.removeprefix(self._closer), end.removeprefix(self._closer)

    def read(self, starts: Sequence[str]) -> Waiting[bool]:
        """Whether any text was taken."""
        scanner = self._scanner
        self._mark = first = len(scanner.taken)
        name = yield from self._start(starts)
        try:
            while name is not None:
                yield from self._body(name)
                yield from scanner.skip_part(self._closer)
                yield from self._after_call()
                name = (yield from self._start([self._between])) if self._between.strip() else None
                if name is None:
                    yield from scanner.skip_part(self._end)
                    yield from self._after_call()
        except MalformedError:
            if not self._log.abandon():
                self._give_up()
        return any(scanner.taken[first:])

    def _give_up(self) -> None:
        """A JSON string that was left open may have run over the next call. In other forms it may be quoting one."""
        text = self._scanner.taken_since(self._mark)
        if text and self._retries and isinstance(self._reply.form.body, JsonArguments | JsonCall):
            self._retries -= 1
            self._scanner.go_back(self._mark)
            text = self._scanner.take(len(text) - len(text.lstrip()) + 1)
        self._give_back(text)

    def _after_call(self) -> Waiting[None]:
        self._part((yield from self._scanner.space()))
        self._mark = len(self._scanner.taken)

    def _start(self, starts: Sequence[str]) -> Waiting[str | None]:
        """The tool's name, which is empty if the body has it. None if no call starts here."""
        has_name = not isinstance(self._reply.form.body, JsonCall)
        for start in starts:
            source = expression(start) if has_name else expression(start.rstrip().removesuffix("[")) + _BRACKET
            if found := (yield from self._scanner.match(source)):
                names = {*found.groups()} if has_name else {""}
                if len(names) == 1 and (not has_name or names <= self._reply.toolbox.callable.keys()):
                    self._scanner.take(len(found[0]))
                    return names.pop()
        return None

    def _body(self, name: str) -> Waiting[None]:
        if isinstance(body := self._reply.form.body, JsonCall):
            yield from self._objects(body)
            return
        arguments = yield from self._arguments(name)
        if not is_json(arguments):
            raise MalformedError
        self._log.add(name, arguments)

    def _arguments(self, name: str) -> Waiting[str]:
        pieces: list[str] = []

        def write(fragment: str) -> None:
            pieces.append(fragment)
            self._log.write(name, fragment)

        parameters = Parameter.of_tool(self._reply.toolbox.callable[name])
        yield from ArgumentReader(self._reply, self._scanner, write).read(parameters)
        return "".join(pieces)

    def _objects(self, body: JsonCall) -> Waiting[None]:
        """One, several or a list of them. Unless its parts go out, a list counts only as a whole."""
        scanner, waiting = self._scanner, list[Call]()
        is_list = yield from scanner.skip("[")
        while True:
            yield from scanner.space()
            waiting.append((yield from self._object(body)))
            is_last = is_list and (yield from scanner.skip("]"))
            if is_last or not is_list or self._log.streams:
                for call in waiting:
                    self._log.add(*call)
                waiting.clear()
                self._mark = len(scanner.taken)
            if is_last or not (yield from scanner.match(r"[\s;,]{0,256}+" + _BRACE)):
                break
            if not waiting:
                yield from self._after_call()
            yield from scanner.run(_SEPARATOR)
        if waiting:
            raise MalformedError

    def _object(self, body: JsonCall) -> Waiting[Call]:
        scanner, offered = self._scanner, self._reply.toolbox.callable
        if (yield from scanner.peek()) != "{":
            raise MalformedError
        mark, written = len(scanner.taken), None
        head = yield from scanner.match(expression(body.head) + _BRACE)
        if head and head[1] in offered:
            scanner.take(len(head[0]))
            written = head[1], (yield from self._arguments(head[1]))
        yield from copy_json(scanner, len, depth=1 if written else 0)
        call = read_call(self._reply.spelled(scanner.taken_since(mark)), body)
        if call is None or call[0] not in offered or (written and written != call):
            raise MalformedError
        return call
