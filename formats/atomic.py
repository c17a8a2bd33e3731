"""Writes a file whole or not at all."""

import errno
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import OptionError

_REMEDIES = {
    errno.ENOSPC: "Free some space, or choose a path on another disk.",
    errno.EDQUOT: "Free some space, or choose a path on another disk.",
    errno.ENOENT: "Create the folder, or choose another path.",
}


@contextmanager
def replace_when_done(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block ends without an error."""
    try:
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():
            raise OptionError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
        _remove_abandoned(target)
        partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as held:
                hold(held)
                yield partial
                os.fsync(held.fileno())  # some file systems report a full disk only now
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Choose another path.")
        raise OptionError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def _remove_abandoned(target: Path) -> None:
    """What killed processes left of earlier attempts."""
    earlier = re.compile(rf"\.{re.escape(target.name[:40])}\.[0-9a-f]{{8}}\.partial")
    for path in target.parent.glob(".*.partial"):
        if earlier.fullmatch(path.name):
            remove_if_abandoned(path)


def hold(file: BinaryIO) -> None:
    """Show that its writer lives, until it is closed."""
    with suppress(OSError):  # where nothing can be locked, nothing counts as abandoned
        _lock(file)


def remove_if_abandoned(path: str | os.PathLike[str]) -> None:
    with suppress(OSError):
        with open(path, "r+b") as file:
            _lock(file)
        os.unlink(path)


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":  # there, a file that is open cannot be removed
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
