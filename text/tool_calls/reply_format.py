"""What a reply may consist of. Its grammar and its parser are both made from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..stream import shown_character
from .call_forms import HERMES, THINK, CallForm, Tags
from .tools import Toolbox


@dataclass(frozen=True)
class ReplyFormat:
    toolbox: Toolbox
    form: CallForm = HERMES
    think_tags: Tags = THINK
    may_think: bool = False
    """Whether a grammar leaves room for thinking. A parser always does."""
    is_thinking: bool = False
    """Whether the prompt has opened the tag."""
    is_begun: bool = False
    """Whether the prompt holds the start of the thinking, or else of the answer."""
    control_ids: Mapping[str, int] = field(default_factory=dict)
    """The markers that are control tokens. Their spellings in plain text are only text."""

    def shown(self, marker: str) -> str:
        """How the marker appears in the reply's text."""
        return shown_character(list(self.control_ids).index(marker)) if marker in self.control_ids else marker
