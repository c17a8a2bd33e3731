"""How a model lays out its reply and spells a tool call, as data. The texts are patterns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...formats import record
from ..chat.quoting import Quoted
from .patterns import INDEX, NAME, atoms

Tags = tuple[str, str]
THINK: Tags = ("<think>", "</think>")


@record
class Layout:
    """What stands around the thinking and the answer."""

    think_tags: Tags = THINK
    thinks: bool = False
    """Whether the template knows the tags."""
    lead: str = ""
    """White space before the thinking."""
    may_skip: bool = False
    """Whether the closer alone, at a reply's start, says that there is no thinking."""
    answer_openers: tuple[str, ...] = ()
    answer_closers: tuple[str, ...] = ()
    has_channels: bool = False
    """Whether the thinking is a message of its own, so that its closer also ends any other."""

    @property
    def patterns(self) -> tuple[str, ...]:
        return (*self.think_tags, *self.answer_openers, *self.answer_closers)


@record
class JsonArguments:
    """`{"city": "Oslo"}`"""


@record
class JsonCall:
    """`{"name": "weather", "arguments": {"city": "Oslo"}}`"""

    head: str = f'{{"name": "{NAME}", "arguments": '
    name_key: str = "name"
    arguments_key: str = "arguments"
    padding: str = ""
    """Before the last brace."""


@record
class LiteralArguments:
    """Python's `(city="Oslo")`, or the like with other punctuation."""

    brackets: str = "()"
    equals: str = "="
    comma: str = ", "
    quote: str = ""
    """A marker on both sides of a string that has no escapes. Without one, strings are Python's."""
    is_sorted: bool = False


@record
class TaggedValue:
    types: tuple[str, ...]
    """JSON's names for what is written like this."""
    opener: str
    """With the key. White space at its end, and at the closer's start, is not part of the value."""
    closer: str


@record
class TaggedArguments:
    """`<parameter=city>Oslo</parameter>`, or `<key>city</key><value>Oslo</value>`. Strings stand as they are."""

    values: tuple[TaggedValue, ...]
    """The first is for ordinary strings."""
    item_key: str = ""
    """If lists and objects are tags too, and not JSON, the key of a list's items."""


@record
class CallForm:
    """Calls are written as: a start, a body, for each further call `between` and a body, and `end`."""

    starts: tuple[str, ...]
    """The first is the template's own."""
    body: JsonArguments | JsonCall | LiteralArguments | TaggedArguments
    between: str | None
    """None if a reply has one call at most."""
    end: str = ""
    slips: tuple[str, ...] = ()
    """Starts that are understood, but that a forced call does not use."""

    @property
    def patterns(self) -> tuple[str, ...]:
        inner = [self.body.quote] if isinstance(self.body, LiteralArguments) else []
        if isinstance(self.body, TaggedArguments):
            inner = [tag for value in self.body.values for tag in (value.opener, value.closer)]
        return (*self.starts, *self.slips, self.between or "", self.end, *inner)

    def spell(self, content: str, calls: Sequence[Mapping[str, Any]]) -> Quoted:
        """An assistant's message as the model would have written it, for templates that print no calls."""
        pieces = [content, "\n" if content and self.starts[0].endswith("\n") else ""]
        for index, call in enumerate(calls):
            slots = {NAME: call["name"], INDEX: str(index)}
            before = atoms((self.between or "") if index else self.starts[0])
            pieces += [slots.get(atom, Quoted.trusting(atom)) for atom in before]
            pieces.append(self._spelled_body(call["name"], call["arguments"]))
        return Quoted.joined(*pieces, Quoted.trusting(self.end))

    def _spelled_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        match self.body:
            case JsonCall(_, name_key, arguments_key):
                return _dumped({name_key: name, arguments_key: arguments})
            case LiteralArguments(brackets, equals, comma):
                spelled = {key: _dumped(each) if isinstance(each, str) else each for key, each in arguments.items()}
                return comma.join(f"{key}{equals}{value}" for key, value in spelled.items()).join(brackets)
        return _dumped(arguments)


HERMES = CallForm(("<tool_call>\n",), JsonCall(), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
