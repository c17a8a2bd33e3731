"""Where a model's bytes come from: a file that is mapped here, or anything that can stand in for one."""

import mmap
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelFileError


class AbsentFileError(ModelFileError):
    """A file is not there, as opposed to damaged. The hub may still have it."""


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, start: int, count: int) -> bytes:
        """A copy of some bytes, fewer than `count` only at the end of the file."""

    def view(self, start: int, count: int) -> NDArray[np.uint8]:
        """Some bytes, read-only and not copied."""

    def release(self, start: int, count: int) -> None:
        """Drop those bytes from resident memory."""


class MappedFile:
    """A read-only mapping. It ends with the last reference to it or to one of its views."""

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.absolute()
        try:
            # Opening a pipe would wait for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelFileError(f"{path} is not a regular file. Save the model to disk and name that file.")
            with path.open("rb") as file:
                self.stat = os.fstat(file.fileno())
                self.size = self.stat.st_size
                self._map = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ) if self.size else None
        except FileNotFoundError:
            raise AbsentFileError(f"{path} does not exist. Check the path.") from None
        except OSError as error:
            raise ModelFileError(
                f"{path} cannot be read: {error.strerror}. Check its permissions and this process's limits."
            ) from error

    def close(self) -> None:
        """Give up the mapping and its descriptor, even though others still refer to this."""
        self._map = None

    def read(self, start: int, count: int) -> bytes:
        count = max(0, min(count, self.size - start))
        copy = self.view(start, count).tobytes()
        self.release(start, count)
        return copy

    def view(self, start: int, count: int) -> NDArray[np.uint8]:
        if self.size == 0 or count == 0:
            return np.frombuffer(b"", np.uint8)
        if self._map is None:
            raise ModelFileError(f"{self.name} is closed. Load it again.")
        # Touching a mapped page beyond the end of the file would kill the process.
        if self._map.size() < start + count:
            raise ModelFileError(f"{self.name} shrank after it was opened. Load it again once nothing writes to it.")
        return np.frombuffer(self._map, np.uint8, count, start)

    def release(self, start: int, count: int) -> None:
        if self._map is None or count == 0 or not hasattr(mmap, "MADV_DONTNEED"):
            return
        # Pages shared with a neighbour go too. That is harmless, as they come back from the file.
        lead = start % mmap.PAGESIZE
        with suppress(OSError):  # locked pages refuse the advice
            self._map.madvise(mmap.MADV_DONTNEED, start - lead, count + lead)
