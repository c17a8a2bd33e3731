"""`seamline embed`"""

import os
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from io import BufferedReader
from itertools import chain
from typing import TYPE_CHECKING, Any

from ..errors import OptionError
from ..options import Options
from .command import Count, command, flag, takes_model
from .output import notice, result

if TYPE_CHECKING:
    from ..engine.vector_files import Rows

_BATCH_LINES, _BATCH_CHARACTERS = 2048, 1 << 21
"""Enough to fill many steps, and little beside a model."""


@command
@takes_model
@flag("file", str, "One text to a line. Default: stdin.", "--file", "-f")
@flag("out", str, "FILE.npy or FILE.jsonl. Default: JSON lines on stdout.", "--output", "-o")
@flag("truncate", bool, "Cut a line that is too long for the model.")
@flag("dimensions", Count(1), "Keep only a vector's first values.")
@flag("prompt_name", str, "One of the model's own prompts, such as query.")
@flag("normalize", bool, "Give each vector the length 1.", "--normalize/--no-normalize", default=True)
def embed(
    model: str,
    options: Options,
    file: str | None,
    out: str | None,
    truncate: bool,
    dimensions: int | None,
    prompt_name: str | None,
    normalize: bool,
) -> None:
    """Write a vector for each line of text."""
    from ..engine.vector_files import json_lines, write_vectors

    keywords = {"truncate": truncate, "dimensions": dimensions, "prompt_name": prompt_name, "normalize": normalize}
    file, out = (None if name == "-" else name for name in (file, out))
    with _opened(file) as stream, closing(_vectors(model, options, stream, file, keywords, out is None)) as batches:
        if out is None:
            for line in json_lines(batches):
                result(line)
            return
        if _is_same_file(stream, out):
            raise OptionError(f"{out} is the input. Give the vectors another name.")
        write_vectors(out, batches)
    notice(f"Wrote {out}.")


@contextmanager
def _opened(file: str | None) -> Iterator[Any]:
    if file is None:
        if not sys.stdin or sys.stdin.isatty():
            raise OptionError("There are no lines to embed. Name a file with -f, or pipe them in.")
        with suppress(OSError, AttributeError):  # or a read would end at the writer's first pause
            os.set_blocking(sys.stdin.fileno(), True)
        yield sys.stdin.buffer
        return
    try:
        stream = open(os.path.expanduser(file), "rb")  # noqa: SIM115 - only its own failure is to be caught
    except OSError as error:
        raise OptionError(f"Cannot read the file {file} given for -f: {error.strerror}.") from None
    with stream:
        yield stream


def _is_same_file(stream: BufferedReader, path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(os.path.expanduser(path)))
    return False


def _vectors(
    model: str, options: Options, stream: BufferedReader, file: str | None, keywords: dict[str, Any], is_printed: bool
) -> Generator["Rows", None, None]:
    from ..engine.loading import load_for_text
    from ..engine.progress import count_progress
    from ..engine.text_files import read_lines
    from .terminal.display import counted, is_terminal

    what, total = file or "the piped text", None
    if stream.seekable():  # a first reading finds a garbled line before any work is done
        start, total = stream.tell(), sum(1 for _ in read_lines(stream, what))
        stream.seek(start)
    batches = _batches(read_lines(stream, what))
    if not (first := next(batches, None)):
        raise OptionError(f"There are no lines in {what}. Give one text to a line.")
    with load_for_text(model, **vars(options)) as llm:
        for choice in llm.plan.choices:
            notice(f"note: {choice}")
        lines, tokens, started = 0, 0, time.perf_counter()
        has_room = not (is_printed and is_terminal(sys.stdout))
        with count_progress("Embedding", total) if has_room else nullcontext() as advance:
            for batch in chain([first], batches):
                name_of = partial(_line_name, what, lines + 1)
                vectors, count = llm._embed(batch, **keywords, progress=advance, name_of=name_of)
                lines, tokens = lines + len(batch), tokens + count
                yield vectors
    seconds = time.perf_counter() - started
    notice(f"[{counted(lines, 'line')}, {counted(tokens, 'token')} in {seconds:.2f} s; {vectors.shape[1]} values each]")


def _line_name(what: str, first: int, index: int) -> str:
    return f"Line {first + index} of {what}"


def _batches(lines: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for line in lines:
        batch.append(line)
        if (characters := characters + len(line)) >= _BATCH_CHARACTERS or len(batch) == _BATCH_LINES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
