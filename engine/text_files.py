"""Prompts and templates from files, and pages to them."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import OptionError
from ..formats.atomic import replace_when_done

MAX_BYTES = 64 << 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_text_file(path: str, option: str) -> str:
    """As people save them: with or without a byte-order mark, in UTF-8 or UTF-16, with any line ends."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = read_text(file, f"The file {path}")
    except OSError as error:
        raise OptionError(f"Cannot read the file {path} given for {option}: {error.strerror}.") from None
    if not text or text.isspace():
        raise OptionError(f"The file {path} given for {option} is empty. Name a file with text in it.")
    return text


def read_text(stream: BinaryIO, what: str) -> str:
    data = stream.read(MAX_BYTES + 1)  # a pipe may never end
    if len(data) > MAX_BYTES:
        raise OptionError(f"{what} has more than {MAX_BYTES >> 20} MiB, which is the limit. Give a shorter text.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), _encoding_of(data)).read()
    except UnicodeDecodeError as error:
        raise OptionError(f"{what} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8 too
        raise OptionError(f"{what} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_lines(stream: io.BufferedReader, what: str) -> Iterator[str]:
    """Without their ends, one at a time, so that a file may have any size."""
    number, text = 0, None
    try:
        text = io.TextIOWrapper(stream, _encoding_of(_next_bytes(stream)), "surrogateescape")
        for number, line in enumerate(iter(lambda: text.readline(MAX_BYTES + 1), ""), 1):
            if _NOT_TEXT.search(line):
                raise OptionError(f"Line {number} of {what} is not UTF-8 text. Save it as UTF-8.")
            if len(line) > MAX_BYTES:
                raise OptionError(f"Line {number} of {what} has more than {MAX_BYTES:,} characters. Split it.")
            yield line.removesuffix("\n")
    except UnicodeError:
        raise OptionError(f"After line {number}, {what} is not valid UTF-16. Save it as UTF-8.") from None
    except OSError as error:
        raise OptionError(f"Cannot read {what} after line {number}: {error.strerror}.") from None
    finally:
        if text and not text.closed:
            text.detach()  # the stream is the caller's to close


def _next_bytes(stream: io.BufferedReader) -> bytes:
    if not stream.seekable():
        return stream.peek(2)
    start = stream.read(2)
    stream.seek(-len(start), os.SEEK_CUR)
    return start


def _encoding_of(start: bytes) -> str:
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as Windows PowerShell's `>` writes
    return "utf-16" if is_wide else "utf-8-sig"


def write_page(path: str, text: str) -> None:
    """It replaces an earlier page, but nothing else: `--html model.gguf` is an easy slip."""
    with replace_when_done(path) as partial:
        target = Path(os.path.expanduser(path))
        if target.exists() and target.suffix.lower() not in (".html", ".htm"):
            raise OptionError(f"{path} exists, and is not a web page. Give a name that ends in .html.")
        partial.write_text(text, "utf-8", errors="replace")
