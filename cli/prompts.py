"""Where `run` finds its prompt: in an argument, a file or a pipe."""

import errno
import os
import re
import select
import stat
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..engine.text_files import read_text, read_text_file
from ..errors import OptionError
from .output import notice

_PATIENCE_SECONDS = 2
_BLOCK = re.compile(rb".{1,65536}[^\\]*", re.DOTALL)
_LONE_BACKSLASH = re.compile(rb"""\\(?![nrt'"]|x[0-9a-fA-F]{2})""")


def on_a_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def given_prompt(argument: str | None, flag: str | None, file: str | None, escape: bool) -> str | None:
    """None on a terminal, if there is none."""
    sources = {"The argument after the model": argument, "-p": flag, "-f": file}
    given = [name for name, source in sources.items() if source is not None]
    if len(given) > 1:
        raise OptionError(f"{given[0]} and {given[1]} both give the prompt. Use one of them.")
    if not given and on_a_terminal():
        return None
    read = unescape if escape else str
    if file is not None:
        flag = file_text(file, "-f")
    if flag is not None:
        if _holds_unread_input(file):
            notice(f'note: {given[0]} leaves stdin unread. To add piped text, write `seamline run MODEL "prompt"`.')
        return read(flag)
    piped = "" if on_a_terminal() else _piped_text().removesuffix("\n")
    if not piped or piped.isspace():
        if not argument:
            raise OptionError("The prompt is empty. Give one after the model, or run in a terminal for a conversation.")
        return read(argument)
    return f"{read(argument)}\n\n{piped}" if argument else read(piped)


def file_text(path: str, flag: str) -> str:
    return read_text_file(path, flag).removesuffix("\n")  # editors and `echo` add it


def image_part(path: str) -> dict[str, Any]:
    """A file that is no image is refused now, before a model loads or a question is typed."""
    from ..engine.images.decoding import image_url_of

    return {"type": "image_url", "image_url": {"url": image_url_of(path)}}


def with_images(images: Sequence[dict[str, Any]], text: str) -> str | list[dict[str, Any]]:
    """A message's content. Models are trained with the images first."""
    return [*images, {"type": "text", "text": text}] if images else text


def unescape(text: str) -> str:
    r"""llama.cpp's escapes: \n, \r, \t, \', \", \\ and the bytes \xNN. Any other backslash stays."""

    def unescaped(block: re.Match[bytes]) -> bytes:
        return _LONE_BACKSLASH.sub(rb"\\\\", block[0]).decode("unicode_escape").encode("latin-1")

    # Without pairs of backslashes a block may end before any of them. Blocks bound the memory that `sub` takes.
    data = _BLOCK.sub(unescaped, text.encode(errors="surrogateescape").replace(rb"\\", rb"\x5c"))
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise OptionError(
            f"With --escape the text is not UTF-8 (see byte {error.start}). Spell whole characters, as in \\xc3\\xa9."
        ) from None


def _piped_text() -> str:
    if not sys.stdin:
        return ""
    # A slow writer looks like a pipe that was only inherited, and to give up would lose its text.
    hint = "note: waiting for the piped text to end. If there is none, use -p, or add < /dev/null."
    reminder = threading.Timer(_PATIENCE_SECONDS, notice, [hint])
    reminder.daemon = True
    with suppress(RuntimeError):  # no thread can start, which loading will report
        reminder.start()
    with suppress(OSError, AttributeError):  # or a read would end at the writer's first pause
        os.set_blocking(sys.stdin.fileno(), True)
    try:
        return read_text(sys.stdin.buffer, "The piped text")
    except OSError as error:
        if error.errno == errno.EBADF:  # as nohup leaves it
            return ""
        raise OptionError(f"Cannot read stdin: {error.strerror}. Give the prompt with -p or -f.") from None
    finally:
        reminder.cancel()


def _holds_unread_input(prompt_file: str | None) -> bool:
    """Or may yet get some. This neither waits nor reads."""
    if not sys.stdin or on_a_terminal():
        return False
    stream = sys.stdin.buffer
    with suppress(OSError):
        if prompt_file and os.path.samestat(os.stat(prompt_file), os.fstat(stream.fileno())):
            return False
    with suppress(OSError):
        if stream.seekable():
            position, end = stream.tell(), stream.seek(0, os.SEEK_END)
            return stream.seek(position) < end
        if not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode) or not hasattr(select, "poll"):
            return True
        poller = select.poll()
        poller.register(stream, select.POLLIN)
        return [events for _, events in poller.poll(0)] != [select.POLLHUP]
    return False
