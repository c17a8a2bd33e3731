"""Reads llama.cpp's GBNF into a graph of expressions, in which a reference to a rule is that rule's node."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...errors import OptionError

MAX_RULES, MAX_CHARACTERS, MAX_NESTING, MAX_REPEATS = 500, 20_000, 256, 1_000_000

Ranges = list[tuple[int, int]]
"""Both ends belong to a range."""


@dataclass(eq=False)
class Node:
    parts: list["Node"] = field(default_factory=list, kw_only=True, repr=False)


@dataclass(eq=False)
class Character(Node):
    ranges: Ranges


@dataclass(eq=False)
class Token(Node):
    ranges: Ranges


class Series(Node):
    pass


class Choice(Node):
    pass


class Rule(Choice):
    pass


@dataclass(eq=False)
class Repeat(Node):
    least: int
    most: int | None


_DEEPEST_TAIL = 8
_UNICODE = [(0, 0xD7FF), (0xE000, sys.maxunicode)]
_SPACE, _SPACE_IN_LINE = r"(?:[ \t\r\n]|#[^\r\n]*)*+", r"(?:[ \t]|#[^\r\n]*)*+"
_NAME = r"[\w-]+"
_CHARACTER = r"""[^\\]|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])"""
_COUNTS = rf"\{{{_SPACE}([0-9]+){_SPACE}(?:(,){_SPACE}([0-9]+)?{_SPACE})?\}}"
_TOKEN_IDS = r"[0-9]{1,10}(?:-[0-9]{1,10})?"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def read_gbnf(grammar: str, encode: Callable[[str], Sequence[int]], vocab_size: int) -> Node:
    """The rule `root`. `encode` gives the ids of a token's spelling, such as `<think>`."""
    if (rules := grammar.count("::=")) > MAX_RULES or len(grammar) > MAX_CHARACTERS:
        raise OptionError(
            f"grammar has {rules} rules in {len(grammar):,} characters; the limits are {MAX_RULES} and "
            f"{MAX_CHARACTERS:,}. Shorten it."
        )
    return _Reader(grammar.removeprefix("\ufeff"), encode, vocab_size).root()


class _Reader:
    def __init__(self, text: str, encode: Callable[[str], Sequence[int]], vocab_size: int) -> None:
        self._text, self._encode, self._vocab_size = text, encode, vocab_size
        self._position = 0
        self._rules: dict[str, Choice] = {}

    def root(self) -> Node:
        while self._take(rf"{_SPACE}(?!\Z)"):
            name = self._expect(_NAME, "a rule's name")[0]
            self._expect(f"{_SPACE_IN_LINE}::={_SPACE}", "`::=`")
            self._rule(name).parts = self._alternatives(0)  # a later definition replaces an earlier one
            self._expect(r"[\r\n]|\Z", "the end of the line")
        root = self._rule("root")
        for name, rule in self._rules.items():
            if not rule.parts:
                raise _invalid(f"the rule `{name[:100]}` is not defined")
            loops, exits = self._split_at_tail(Choice(parts=rule.parts), rule, _DEEPEST_TAIL)
            if loops and exits:  # to llguidance, a rule that calls itself last costs more with every call
                rule.parts = [Series(parts=[Repeat(0, None, parts=[Choice(parts=loops)]), Choice(parts=exits)])]
        return root

    def _split_at_tail(self, node: Node, rule: Node, depth: int) -> tuple[list[Node], list[Node]]:
        """The ways through `node` that end by calling `rule`, without that call; and its other ways."""
        if node is rule:
            return [Series()], []
        is_optional = isinstance(node, Repeat) and (node.least, node.most) == (0, 1)
        loops, exits = list[Node](), list[Node]([Series()] if is_optional else [])
        if depth and isinstance(node, Series) and node.parts:
            *head, last = node.parts
            for ways, tails in zip((loops, exits), self._split_at_tail(last, rule, depth - 1), strict=True):
                ways += [Series(parts=[*head, Choice(parts=tails)])] if tails else []
        elif depth and (is_optional or (isinstance(node, Choice) and not isinstance(node, Rule))):
            for its_loops, its_exits in (self._split_at_tail(part, rule, depth - 1) for part in node.parts):
                loops += its_loops
                exits += its_exits
        return (loops, exits) if loops else ([], [node])

    def _rule(self, name: str) -> Choice:
        return self._rules.setdefault(name, Rule())

    def _alternatives(self, depth: int) -> list[Node]:
        if depth > MAX_NESTING:
            raise _invalid(f"it is nested more than {MAX_NESTING} deep")
        alternatives: list[Node] = []
        while not alternatives or self._take(rf"\|{_SPACE}"):
            items: list[Node] = []
            while self._take(_SPACE if depth else _SPACE_IN_LINE):
                if self._take(r"\("):
                    items.append(Choice(parts=self._alternatives(depth + 1)))
                    self._expect(r"\)", "`)`")
                elif item := self._atom():
                    items.append(item)
                elif items and (counts := self._counts()):
                    items.append(Repeat(*counts, parts=[items.pop()]))
                else:
                    break
            alternatives.append(items[0] if len(items) == 1 else Series(parts=items))
        return alternatives

    def _atom(self) -> Node | None:
        if name := self._take(_NAME):
            return self._rule(name[0])
        if self._take(r"\."):
            return Character(_UNICODE)
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._code('`"`'))
            return Series(parts=[Character(_within(_UNICODE, [(code, code)])) for code in codes])
        if opening := self._take(r"\[(\^?)"):
            ranges = []
            while not self._take(r"\]"):
                first = self._code("`]`")
                ranges.append((first, self._code("`]`") if self._take(r"-(?!\])") else first))
            return Character(_within(_UNICODE, ranges, negated=bool(opening[1]))) if ranges else Series()
        if opening := self._take("(!?)(?=<)"):
            return Token(_within([(0, self._vocab_size - 1)], self._token_ranges(), negated=bool(opening[1])))
        return None

    def _code(self, closer: str) -> int:
        spelled = self._expect(_CHARACTER, f"a character, a known escape or {closer}")[0]
        if len(spelled) > 2:
            return int(spelled[2:], 16)
        return ord(_ESCAPES.get(spelled[1:], spelled[-1]))

    def _token_ranges(self) -> Ranges:
        if self._take(r"<\["):
            listed = self._expect(rf"({_TOKEN_IDS}(?:,{_TOKEN_IDS})*)\]>", "token ids, as in `<[1,5-9]>`")[1]
            ranges = [(int(ends[0]), int(ends[-1])) for ends in (each.split("-") for each in listed.split(","))]
            if any(first > last for first, last in ranges):
                raise _invalid(f"a range of tokens in `{listed[:100]}` ends before it begins")
            return ranges
        spelling = self._expect("<[^>]*>", "a token, as in `<think>`")[0]
        if len(ids := self._encode(spelling)) != 1:
            raise _invalid(f"`{spelling[:100]}` is not one token of this model")
        return [(ids[0], ids[0])]

    def _counts(self) -> tuple[int, int | None] | None:
        if sign := self._take("[*+?]"):
            return _REPEATS[sign[0]]
        if not (counts := self._take(_COUNTS)):
            return None
        least, most = float(counts[1]), float((counts[3] or "inf") if counts[2] else counts[1])
        if least > min(most, MAX_REPEATS):
            raise _invalid(f"`{counts[0][:100]}` asks for more repetitions than its own limit, or {MAX_REPEATS:,}")
        return int(least), int(most) if most <= MAX_REPEATS else None

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._text, self._position):
            self._position = found.end()
        return found

    def _expect(self, pattern: str, wanted: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        line, rest = self._text.count("\n", 0, self._position) + 1, self._text[self._position :]
        raise _invalid(f"line {line} needs {wanted} at {ascii(rest[:20]) if rest else 'its end'}")


def _within(universe: Ranges, ranges: Ranges, negated: bool = False) -> Ranges:
    """What `ranges` hold of the `universe`, or leave of it."""
    if negated:
        gaps, start = [], 0
        for first, last in sorted(each for each in ranges if each[0] <= each[1]):
            gaps.append((start, first - 1))
            start = max(start, last + 1)
        ranges = [*gaps, (start, sys.maxsize)]
    clipped = [(max(first, low), min(last, high)) for first, last in ranges for low, high in universe]
    return [(first, last) for first, last in clipped if first <= last]


def _invalid(reason: str) -> OptionError:
    return OptionError(f'grammar is not valid GBNF ({reason}). An example is: root ::= "yes" | "no"')
