"""The `seamline` command. This file imports nothing of weight until a Ctrl-C can be caught."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn

INTERRUPTED = 130


def main() -> "NoReturn":
    try:
        from .signals import exit_after

        exit_after(_run_process)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def execute(arguments: "Sequence[str]") -> int:
    """The exit status."""
    from .dispatch import dispatch

    return dispatch(arguments)


def _run_process() -> int:
    import gc
    import io
    import os

    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or NumPy's threads spin on every core while we start
    gc.set_threshold(1_000_000)  # imports and passes make many objects and little garbage
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal that is not UTF-8
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then refuses that one line
    status = execute(sys.argv[1:])
    gc.freeze()  # or the interpreter would search every graph for garbage on its way out
    return status
