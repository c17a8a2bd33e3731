"""Reads a call's arguments in each way that they are written, and writes them out as JSON while they arrive.

A reader finds only where they end, or where they cannot go on. Its caller checks that the result is JSON.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

from ...formats import record
from .call_forms import LiteralArguments, TaggedArguments, TaggedValue
from .call_json import is_json
from .parameter_types import TYPES, Parameter
from .patterns import SPACE, atoms, awaited, exactly, expression, is_marker, leading_space, trigger
from .reply_format import ReplyFormat
from .scanner import Receiver, Scanner, Waiting
from .schemas import MAX_DEPTH

_JSON_WORDS = re.compile(r"[\s\w.,:+-]*")
_JSON_TEXT = re.compile(r'[^"\\\0-\x1f]*')
_PYTHON_TEXT = {quote: re.compile(rf"[^\\{quote}]*") for quote in "'\""}
_WORD = re.compile(r"""[^][(){},:="'<\n\ud800-\udfff]*""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_ESCAPED = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True))
_TYPES_BY_START = {"{": {"object"}, "[": {"array"}, "t": {"boolean"}, "f": {"boolean"}, "n": {"null"}, '"': set()}
_MAY_BE_NO_TEXT = re.compile(r"\s|[-\d{[]|true|false|null|none", re.IGNORECASE)
_LONGEST_CONSTANT = 5


class MalformedError(Exception):
    """The text at the scanner cannot be more of the call."""


def copy_json(scanner: Scanner, write: Receiver, depth: int = 0) -> Waiting[None]:
    """An object or a list as it is spelled, or the rest of one that is open `depth` deep."""
    while True:
        character = yield from scanner.peek()
        if character == '"':
            write(scanner.take(1))
            yield from scanner.run(_JSON_TEXT, write)
            while (yield from scanner.peek()) == "\\":
                write(scanner.take(1))
                yield from scanner.peek()
                write(scanner.take(1))
                yield from scanner.run(_JSON_TEXT, write)
            if (yield from scanner.peek()) != '"':
                raise MalformedError
            write(scanner.take(1))
        elif character and character in "[{}]":
            write(scanner.take(1))
            depth += 1 if character in "[{" else -1
            if not depth:
                return
        elif not (yield from scanner.run(_JSON_WORDS, write)):
            raise MalformedError


@record
class ArgumentReader:
    reply: ReplyFormat
    scanner: Scanner
    write: Callable[[str], None]

    def read(self, parameters: Parameter) -> Waiting[None]:
        body = self.reply.form.body
        if isinstance(body, TaggedArguments):
            # The call has ended once its end cannot be taken for another argument.
            starts = (start for start in accumulate(atoms(self.reply.form.end)) if is_marker(atoms(start)[-1]))
            end = next((start for start in starts if not body.values[0].opener.startswith(start)), self.reply.form.end)
            yield from self._tags(body, parameters, self._expression(end), is_list=False, depth=0)
            return
        yield from self.scanner.space()
        if (yield from self.scanner.peek()) != (body.brackets[0] if isinstance(body, LiteralArguments) else "{"):
            raise MalformedError
        if isinstance(body, LiteralArguments):
            yield from self._literal(self.reply.shown(body.quote), parameters.keys)
        else:
            yield from copy_json(self.scanner, lambda text: self.write(self.reply.spelled(text)))

    def _expression(self, pattern: str) -> str:
        return expression(self.reply.shown(pattern))

    def _write_text(self, text: str) -> None:
        self.write(_quoted(self.reply.spelled(text))[1:-1])

    def _literal(self, quote: str, keys: Sequence[str] | None) -> Waiting[None]:
        """A list or an object, word by word. With `keys` it is a call's arguments, whatever its brackets."""
        scanner, closers, comma = self.scanner, list[str](), ""
        while True:
            yield from scanner.space()
            character = yield from scanner.peek()
            if closers and character and character in ")]}":
                scanner.take(1)
                self.write(closers.pop())
                if not closers:
                    return
                comma = ""
                continue
            self.write(comma)  # it waits, since Python allows one after the last item
            comma = ""
            if quote and (yield from scanner.skip(quote)):
                self.write('"')
                if not (yield from scanner.pass_until([quote], self._write_text)):
                    raise MalformedError
                scanner.take(len(quote))
                self.write('"')
            elif character in _PYTHON_TEXT:
                self.write(_quoted((yield from self._python_string(keys if len(closers) == 1 and not quote else None))))
            elif character and character in "([{":
                scanner.take(1)
                opener, closer = "{}" if character == "{" or (keys is not None and not closers) else "[]"
                self.write(opener)
                closers.append(closer)
            elif character == ",":
                comma = scanner.take(1) + " "
            elif character in (":", "="):
                scanner.take(1)
                self.write(": ")
            elif word := (yield from scanner.run(_WORD)).strip():
                is_key = (yield from scanner.peek()) in (":", "=")
                self.write(_quoted(word) if is_key else _CONSTANTS.get(word, word))
            else:
                raise MalformedError

    def _python_string(self, keys: Sequence[str] | None) -> Waiting[str]:
        """Templates print an argument without escapes. So what is no valid literal is taken as it stands."""
        scanner, form = self.scanner, self.reply.form
        quote = scanner.take(1)
        mark, is_literal = len(scanner.taken), True
        ends = "|".join(self._expression(end) for end in (form.end, form.between and form.between + "(") if end)
        while True:
            yield from scanner.run(_PYTHON_TEXT[quote])
            if not (character := scanner.take(1)):
                raise MalformedError
            if character == "\\":
                yield from scanner.peek()
                scanner.take(1)
                continue
            key = awaited(r"[\w.-]{1,256}") if is_literal else "|".join(map(exactly, keys or ()))
            follower = f"{expression(',')}{SPACE}(?:{key}){expression('=')}|(?:{SPACE},)?{expression(')')}(?:{ends})"
            if keys is None or (yield from scanner.match(follower, may_be_cut=True)):
                break
            is_literal = False
        text = self.reply.spelled(scanner.taken_since(mark)[:-1])
        if (
            tripled := re.fullmatch(f"{quote * 2}(?!{quote})(.*){quote * 2}", text, re.DOTALL)
        ) and quote * 3 not in text:
            return _ESCAPE.sub(_unescaped, tripled[1])
        return _ESCAPE.sub(_unescaped, text) if is_literal and "\n" not in text else text

    def _tags(self, body: TaggedArguments, parent: Parameter, end: str, is_list: bool, depth: int) -> Waiting[None]:
        """The members up to the expression `end`, which is left in place."""
        opener, closer = "[]" if is_list else "{}"
        count, keys = 0, set[str]()
        while not (yield from self.scanner.match(end)):
            key, value = yield from self._opener(body)
            if key in keys and not is_list:
                raise MalformedError
            keys.add(key)
            self.write((", " if count else opener) + ("" if is_list else f"{_quoted(key)}: "))
            parameter = parent.item(count) if is_list else parent.member(key)
            yield from self._tagged_value(body, value, parameter, end, depth)
            count += 1
        self.write(closer if count else opener + closer)

    def _opener(self, body: TaggedArguments) -> Waiting[tuple[str, TaggedValue]]:
        for value in sorted(body.values, key=lambda value: -len(value.opener)):
            if found := (yield from self.scanner.match(self._expression(value.opener))):
                self.scanner.take(len(found[0]))
                if padding := (
                    yield from self.scanner.match(exactly(value.opener.removeprefix(value.opener.rstrip())))
                ):
                    self.scanner.take(len(padding[0]))
                return found[1].strip(), value
        raise MalformedError

    def _tagged_value(
        self, body: TaggedArguments, value: TaggedValue, parameter: Parameter, end: str, depth: int
    ) -> Waiting[None]:
        scanner, closer = self.scanner, self.reply.shown(value.closer)
        openers = "|".join(self._expression(each.opener) for each in body.values)
        types = parameter.types & {*value.types} or {*value.types}
        if body.item_key and types & {"array", "object"} and depth < MAX_DEPTH:
            is_empty = bool((yield from scanner.match(expression(closer))))
            inner = None if is_empty else (yield from scanner.match(openers))
            if inner or (is_empty and "string" not in types):
                is_list = "object" not in types or ("array" in types and (not inner or body.item_key in inner.groups()))
                yield from self._tags(body, parameter, expression(closer), is_list, depth + 1)
                yield from scanner.skip(closer)
                return
        text = _TypedText(self, types)
        # A value may hold its own closer, as code that deals with these tags does. One that follows the opener of a
        # known parameter belongs to that, so a value that was left open cannot pass for whole by swallowing the next.
        stops, nested = [leading_space(closer) + trigger(closer), trigger(closer)], 0
        stops += [] if body.item_key else [trigger(self.reply.shown(each.opener)) for each in body.values]
        while (yield from scanner.pass_until(stops, text.add)):
            if not nested and (yield from scanner.match(f"{expression(closer)}(?:{openers}|{end})")):
                yield from scanner.skip(closer)
                text.finish()
                return
            if nested and (found := (yield from scanner.match(expression(closer)))):
                nested -= 1
            elif not body.item_key and (found := (yield from scanner.match(openers))):
                nested += any(key and key.strip() in self.reply.toolbox.parameter_names for key in found.groups())
            else:
                found = None
            text.add(scanner.take(len(found[0].rstrip()) if found else 1))
        raise MalformedError


class _TypedText:
    """A value that is written without quotes. It goes out as soon as it can only be a string."""

    def __init__(self, reader: ArgumentReader, types: set[str]) -> None:
        self._reader, self._types = reader, types
        self._held: list[str] = []
        self._start, self._is_string = "", False

    def add(self, text: str) -> None:
        self._held.append(text)
        self._start += text[: _LONGEST_CONSTANT - len(self._start)]
        is_words = len(self._start) == _LONGEST_CONSTANT and not _MAY_BE_NO_TEXT.match(self._start)
        if is_words or self._types == {"string"}:
            self._write_string()

    def finish(self) -> None:
        if not self._is_string and (value := self._other_value("".join(self._held).strip())):
            self._reader.write(value)
        else:
            self._write_string()
            self._reader.write('"')

    def _write_string(self) -> None:
        self._reader.write("" if self._is_string else '"')
        self._reader._write_text("".join(self._held))
        self._held, self._is_string = [], True

    def _other_value(self, text: str) -> str | None:
        """As JSON, unless it is to be a string. Templates print some values as Python does."""
        value = self._reader.reply.spelled(_CONSTANTS.get(text, text))
        if value[:1] in ("[", "{") and not is_json(value):
            scanner, pieces = Scanner(), list[str]()
            scanner.push(text)
            scanner.ended = True
            with suppress(MalformedError):
                next(ArgumentReader(self._reader.reply, scanner, pieces.append)._literal("", None), None)
                value = "".join(pieces) if len(scanner.taken_since(0)) == len(text) else ""
        allowed = self._types if "string" in self._types else {*TYPES}
        return value if is_json(value) and allowed & _TYPES_BY_START.get(value[0], {"integer", "number"}) else None


def _quoted(text: str) -> str:
    """Half of a surrogate pair stays an escape."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])
