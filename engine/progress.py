"""A progress bar on stderr, for work that may be long."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_WORTH_A_BAR = 1 << 28


def byte_progress(label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return count_progress(label, total, in_bytes=True)


@contextmanager
def count_progress(label: str, total: int | None, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. Shown only on a terminal."""
    if (in_bytes and (total or 0) < _WORTH_A_BAR) or not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    amount = DownloadColumn(binary_units=True) if in_bytes else MofNCompleteColumn()
    columns = (TextColumn(label), BarColumn(), amount, TimeRemainingColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    try:
        progress.start()  # it has hidden the cursor even if its thread cannot start
        task = progress.add_task(label, total=total)
        yield lambda amount: progress.advance(task, amount)
    finally:
        progress.stop()
