"""Sorts the text of a reply, as it arrives, into reasoning, content and tool calls."""

from .call_reader import CallLog, CallReader
from .deltas import Delta
from .patterns import trigger
from .reply_format import ReplyFormat
from .scanner import Scanner, Waiting

_RETRIES = 8


class ReplyParser:
    """A call appears only once it is whole and valid; anything else stays content.

    With `streams_calls`, deltas also have `call_parts`. A call that has parts and never becomes whole is then not
    repeated as content, and `whole` leaves it out. `whole` has no parts.
    """

    def __init__(self, reply: ReplyFormat, streams_calls: bool = False) -> None:
        self._reply, self._scanner = reply, Scanner()
        self._content, self._reasoning, self._log = _Channel(), _Channel(), CallLog(streams_calls)
        starts = (*reply.form.starts, *reply.form.slips) if reply.toolbox.callable else ()
        self._starts = [reply.shown(start) for start in starts]
        self._starts_in_text = [reply.shown(start) for start in starts if reply.is_found_in_text(start)]
        self._triggers = list(dict.fromkeys(map(trigger, self._starts_in_text)))
        self._calls = CallReader(
            reply, self._scanner, self._log, self._content.add_but_last_space, self._content.part, _RETRIES
        )
        self._is_closed = False
        """Whether the last thinking was."""
        self._parsing = self._parse()

    def push(self, piece: str) -> Delta:
        self._scanner.push(piece)
        next(self._parsing, None)
        spelled = self._reply.spelled
        return Delta(spelled(self._content.news()), spelled(self._reasoning.news()), *self._log.news())

    def finish(self) -> Delta:
        """What was held back because it might have begun a marker or a call."""
        self._scanner.ended = True
        return self.push("")

    def whole(self) -> Delta:
        """Every delta so far, joined."""
        content, reasoning = (self._reply.spelled("".join(each.pieces)) for each in (self._content, self._reasoning))
        return Delta(content, reasoning, tuple(self._log.calls))

    def finish_reason(self, reason: str) -> str:
        return "tool_calls" if self._log.calls and reason == "stop" else reason

    def _parse(self) -> Waiting[None]:
        reply, scanner, content = self._reply, self._scanner, self._content
        is_enclosed = bool(reply.layout.answer_openers)
        closers = sorted(map(reply.shown, reply.layout.answer_closers), key=len, reverse=True)
        markers = [*self._triggers, *map(trigger, closers)]
        add = content.add_but_last_space if markers else content.add
        if reply.is_thinking or not (reply.is_begun or reply.is_answering):
            is_opened = not reply.is_begun and (yield from scanner.skip(reply.shown(reply.think_tags[0])))
            if is_opened or reply.is_thinking:
                yield from self._thinking(is_begun=reply.is_begun)
            elif reply.layout.may_skip and (yield from scanner.skip(reply.shown(reply.think_tags[1]))):
                yield from scanner.space()
            yield from self._message_start()
        while (yield from scanner.pass_until(markers, add)):
            if (yield from self._calls.read(self._starts_in_text)):
                pass
            elif (yield from scanner.skip(*closers, may_be_cut=True)):
                content.part("\n\n")
            else:
                add(scanner.take(1))
                continue
            if is_enclosed:
                yield from self._message_start()
        if not self._log.calls:
            content.add_last_space()

    def _message_start(self) -> Waiting[None]:
        """Thinking and calls, up to the start of an answer's text."""
        reply, scanner = self._reply, self._scanner
        openers = [reply.shown(opener) for opener in reply.layout.answer_openers]
        if not openers:
            yield from self._calls.read([start for start in self._starts if start not in self._starts_in_text])
            return
        while not (yield from scanner.skip(*openers, may_be_cut=True)):
            if (yield from scanner.skip(reply.shown(reply.think_tags[0]), may_be_cut=True)):
                yield from self._thinking(is_begun=False)
            elif not (yield from self._calls.read(self._starts)):
                return

    def _thinking(self, is_begun: bool) -> Waiting[None]:
        scanner, closer = self._scanner, self._reply.shown(self._reply.think_tags[1])
        if not is_begun:
            yield from scanner.space()
            self._reasoning.part("\n\n")
        thought = Scanner()
        reading = self._thought(thought)

        def think(text: str) -> None:
            thought.push(text)
            next(reading, None)

        self._is_closed = yield from scanner.pass_until([trigger(closer)], think)
        thought.ended = True
        think("")
        yield from scanner.skip_part(closer)
        yield from scanner.space()

    def _thought(self, thought: Scanner) -> Waiting[None]:
        """Calls within it are reasoning, unless the reply ends with them and the thinking was never closed."""
        add = self._reasoning.add_but_last_space
        while (yield from thought.pass_until(self._triggers, add)):
            mark, log, broken = len(thought.taken), CallLog(streams=False), list[str]()
            reader = CallReader(self._reply, thought, log, broken.append, lambda _: None)
            while not broken and (yield from reader.read(self._starts_in_text)):
                pass
            if log.calls and not broken and not (yield from thought.peek()) and not self._is_closed:
                for call in log.calls:
                    self._log.add(call.name, call.arguments)
            else:
                add(thought.taken_since(mark) or thought.take(1))


class _Channel:
    """Text that is handed out in pieces."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._reported = 0
        self._spaces: list[str] = []
        self._gap = ""

    def add(self, text: str) -> None:
        if text:
            self.pieces.append(("".join(self._spaces) or self._gap) + text)
            self._spaces, self._gap = [], ""

    def add_but_last_space(self, text: str) -> None:
        """White space at the end waits for more text, or for `add_last_space`."""
        words = text.rstrip()
        self.add(words)
        if space := text[len(words) :]:
            self._spaces.append(space)

    def add_last_space(self) -> None:
        spaces, self._spaces, self._gap = self._spaces, [], ""
        self.add("".join(spaces))

    def part(self, space: str) -> None:
        """Keep one stretch of white space between what came so far and what may follow."""
        self._gap = ("".join(self._spaces) or self._gap or space) if self.pieces else ""
        self._spaces = []

    def news(self) -> str:
        text, self._reported = "".join(self.pieces[self._reported :]), len(self.pieces)
        return text
