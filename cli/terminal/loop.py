"""A conversation: read, obey or answer, and read again."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ...engine.conversation.conversation import Conversation, Turn
from ...errors import ContextFullError, OptionError, UnsupportedError
from ..output import notice
from .commands import Chat, is_unfinished
from .display import is_dumb, is_terminal, show


def converse(
    conversation: Conversation,
    first: str | None,
    unescape: Callable[[str], str],
    single_turn: bool,
    history: bool,
    images: Sequence[dict[str, Any]] = (),
) -> None:
    chat, read = Chat(conversation, unescape, images=[*images]), None
    while True:
        try:
            if first:
                text, first = first, None
                turn: Turn | None = chat.ask(text)
            else:
                read = read or _reader(history)
                turn = chat.take(text) if (text := read()).strip() else None
            if turn:
                _answer(conversation, turn)
                if single_turn:
                    return
        except (ContextFullError, OptionError, UnsupportedError) as error:
            notice(f"error: {error}")
        except KeyboardInterrupt:
            notice("(Ctrl-D ends the conversation.)")
        except EOFError:
            notice("")
            return


def _answer(conversation: Conversation, turn: Turn) -> None:
    if turn.dropped:
        turns = "turn was" if turn.dropped == 1 else f"{turn.dropped} turns were"
        notice(f"note: the context is full, so the oldest {turns} dropped.")
    show(turn.stream, conversation.llm.plan.context)
    conversation.record(turn)


def _reader(history: bool) -> Callable[[], str]:
    read = _plain_lines
    if is_dumb() or not (is_terminal(sys.stdout) or is_terminal(sys.stderr)):  # there is nothing to draw on
        with suppress(ImportError):
            import readline  # noqa: F401 - it gives input() line editing
    else:
        from .editor import Editor

        read = Editor(history).read
    notice("/help lists the commands. Ctrl-C stops a reply. Ctrl-D ends the conversation.")
    return read


def _plain_lines() -> str:
    text = input("> " if is_terminal(sys.stdout) else "")
    while is_unfinished(text):
        text += "\n" + input()
    return text
