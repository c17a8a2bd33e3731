"""Collects the rules of a grammar in llguidance's Lark dialect, and turns patterns into them."""

import json
from collections.abc import Iterable
from itertools import takewhile

from .patterns import ID, INDEX, KEY, NAME, atoms, is_shown, trigger
from .reply_format import ReplyFormat

TEXT = "/(?s:.*)/"
_SLOTS = {ID: "/[A-Za-z0-9_]{1,32}/", INDEX: "/[0-9]{1,4}/"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def optional(expression: str) -> str:
    return f"({expression})?" if expression.strip() else ""


class Rules:
    """Methods return expressions. Patterns are given as they are shown."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.reply = reply
        self.lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}

    def rule(self, body: str) -> str:
        return self._named("r", "", body) if body.strip() else ""

    def lexeme(self, body: str) -> str:
        return self._named("T", "", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._named("r", "[lazy]", body)

    def literal(self, pattern: str, name: str = "", key: str = "") -> str:
        """`key` is an expression. Each character is a lexeme, since llguidance never goes back within one."""
        slots = _SLOTS | {NAME: self._characters(name), KEY: key}
        return self.rule(" ".join(slots[atom] if atom in slots else self._characters(atom) for atom in atoms(pattern)))

    def until(self, text: str, pattern: str) -> tuple[str, str]:
        """Any of `text` up to where the pattern is first found, with its beginning; and the rest of the pattern."""
        pattern = pattern.lstrip()
        plain = plain_start(trigger(pattern))
        body = f"{text} {quoted(plain)}" if plain else text
        return self.lazy(body) if plain == trigger(pattern) else self.lexeme(body), pattern.removeprefix(plain)

    def _characters(self, text: str) -> str:
        ids = self.reply.control_ids
        return " ".join(f"<[{ids[self.reply.spelled(each)]}]>" if is_shown(each) else quoted(each) for each in text)

    def _named(self, initial: str, options: str, body: str) -> str:
        if (key := (initial, options, body)) not in self._names:
            self._names[key] = f"{initial}{len(self._names)}"
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def plain_start(pattern: str) -> str:
    """Up to the first control token."""
    return "".join(takewhile(lambda character: not is_shown(character), pattern))
