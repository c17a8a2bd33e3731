"""Shows a reply as it is written, and then its figures."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, TextIO

from ...engine.batching.events import TextDelta, ThinkingDelta
from ...engine.batching.streams import Stream
from ...engine.progress import count_progress
from ..output import notice, printable, result

_PATIENCE_SECONDS, _REDRAW_SECONDS = 1.0, 0.1


def is_terminal(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty())


def is_dumb() -> bool:
    return os.environ.get("TERM", "").lower() in ("dumb", "unknown")


def show(stream: Stream[Any], context: int) -> bool:
    """Text is written as it is, and events as a terminal shows them. False if Ctrl-C stopped the reply."""
    start, first, finished, screen = time.perf_counter(), None, False, Screen()
    with suppress(KeyboardInterrupt), closing(stream):
        for item in _after_prefill(stream):
            if text := item if isinstance(item, str) else screen.text_of(item):
                first = first or (time.perf_counter(), len(stream.reply().tokens))
                result(text, end="")
        finished = True
    result("")
    reply, end = stream.reply(), time.perf_counter()
    if reply.finish_reason == "length" and reply.prompt_tokens + len(reply.tokens) > context:
        notice(f"note: the reply stops here because the context of {context} is full. Raise it with -c.")
    if first:
        cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
        later = len(reply.tokens) - first[1]
        speed = f", {later / (end - first[0]):.1f} a second" if later else ""
        prompt = f"{counted(reply.prompt_tokens, 'token')}{cached} in {first[0] - start:.2f} s"
        notice(f"[prompt: {prompt}; reply: {counted(len(reply.tokens), 'token')}{speed}]")
    return finished


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Screen:
    """Thinking is dimmed, or where there is no colour it stands between tags."""

    def __init__(self) -> None:
        self._dims = is_terminal(sys.stdout) and not (os.environ.get("NO_COLOR") or is_dumb())
        self._is_thinking = self._has_text = False

    def text_of(self, event: object) -> str:
        if not isinstance(event, TextDelta | ThinkingDelta):
            return ""
        is_thinking, text, gap = isinstance(event, ThinkingDelta), printable(event.text.replace("\r", "")), ""
        if is_thinking != self._is_thinking:
            gap = "\n\n" * self._has_text
            if not self._dims:
                gap = f"{gap}<think>" if is_thinking else f"</think>{gap}"
        self._is_thinking, self._has_text = is_thinking, True
        # Each piece undoes its own style, since Ctrl-C may come after any.
        return gap + (f"\x1b[2m{text}\x1b[0m" if is_thinking and self._dims else text)


def _after_prefill(stream: Stream[Any]) -> Iterator[object]:
    if is_terminal(sys.stderr) and not is_dumb():
        item = stream.poll(_PATIENCE_SECONDS)
        (done, total), shown = stream.prefill(), 0
        if item is None and done < total and not stream.is_over:
            with count_progress("Reading the prompt", total) as advance:
                while item is None and done < total and not stream.is_over:
                    advance(done - shown)
                    item = stream.poll(_REDRAW_SECONDS)
                    shown, done = done, stream.prefill()[0]
        if item is not None:
            yield item
    yield from stream
