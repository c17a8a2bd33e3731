"""What a reply may consist of. Its grammar and its parser are both made from this."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property

from ...formats import record
from .call_forms import HERMES, CallForm, Layout, Tags
from .patterns import shown_character, trigger
from .tools import Toolbox


@record
class ReplyFormat:
    toolbox: Toolbox
    form: CallForm = HERMES
    layout: Layout = field(default_factory=Layout)
    may_think: bool = False
    """Whether a grammar leaves room for thinking. A parser always does."""
    is_thinking: bool = False
    """Whether the prompt has opened the tag."""
    is_answering: bool = False
    """Whether the prompt has opened the answer, in a layout that has an opener for it."""
    is_begun: bool = False
    """Whether the prompt holds the start of the thinking, or else of the answer."""
    control_ids: Mapping[str, int] = field(default_factory=dict)
    """The control tokens within the markers. Their spellings in plain text are only text."""

    @property
    def think_tags(self) -> Tags:
        """Each may be several tokens."""
        return self.layout.think_tags

    @property
    def has_unprinted_marks(self) -> bool:
        """Whether thinking and answer would run together in text that is not parsed."""
        return any(self.shown(mark) != mark for mark in (*self.think_tags, *self.layout.answer_openers))

    def shown(self, pattern: str) -> str:
        """How it appears in the reply's text."""
        for character, spelling in sorted(self._spellings.items(), key=lambda pair: -len(pair[1])):
            pattern = pattern.replace(spelling, chr(character))
        return pattern

    def spelled(self, text: str) -> str:
        """The reverse of `shown`."""
        return text.translate(self._spellings) if self._spellings else text

    def is_found_in_text(self, start: str) -> bool:
        """Whether a call with this start may follow text. If not, it must begin a message."""
        first = trigger(start)[:1]
        return bool(first) and not (first.isalnum() and self.layout.answer_openers)

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {ord(shown_character(index)): spelling for index, spelling in enumerate(self.control_ids)}
