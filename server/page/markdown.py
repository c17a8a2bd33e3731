"""Markdown as HTML that runs nothing and loads nothing, whoever wrote it."""

from collections.abc import Sequence
from time import thread_time

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from ..refusals import ApiError

LONGEST = 1 << 17
MOST_SECONDS = 1.0
_MOST_NESTING = 40
_LINK_SCHEMES = ("http://", "https://", "mailto:")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_LINK_SCHEMES)


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it first at each block and each piece of a line."""
    if thread_time() > state.env["deadline"]:
        raise ApiError(400, f"This Markdown takes more than {MOST_SECONDS:g} s to read. Show it as plain text.")
    if isinstance(state, StateBlock) and state.level > _MOST_NESTING:  # at its own limit the parser drops the text
        raise ApiError(400, f"This Markdown is nested more than {_MOST_NESTING} levels deep. Show it as plain text.")
    return False


# A reference repeats its address at each use, which would let a short text make gigabytes.
_PARSER = _Parser("js-default", {"html": False, "breaks": True}).disable(["image", "reference"])
_PARSER.block.ruler.before("table", "limits", _check_limits)
_PARSER.inline.ruler.before("text", "limits", _check_limits)


def to_html(text: str) -> str:
    if len(text) > LONGEST:
        raise ApiError(413, f"This Markdown has more than {LONGEST:,} characters. Show it as plain text.")
    tokens = _PARSER.parse(text, {"deadline": thread_time() + MOST_SECONDS})
    _adjust(tokens)
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _adjust(tokens: Sequence[Token]) -> None:
    for token in tokens:
        if token.type == "link_open":
            token.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        if style := token.attrs.pop("style", None):  # a column's alignment; the page's policy forbids inline styles
            token.attrs["class"] = str(style).removeprefix("text-align:")
        _adjust(token.children or ())
