"""A folder of entries, each a file that is whole or absent. Processes share it without a lock or an index.

docs/prompt-cache.md describes the format. A file's modification time is when it was last used.
"""

import errno
import os
import re
import stat
import struct
import tempfile
import time
import zlib
from contextlib import suppress
from typing import NamedTuple

from ...errors import OptionError
from ...formats.atomic import hold, remove_if_abandoned

FORMAT = 1
_MAGIC = b"SEAMLINE"
_HEADER = struct.Struct("<8sIIQ")
_ENTRY = re.compile(r"[0-9a-f]{32}-([0-9]{1,10})-[a-z0-9]+\.seamline")
_PARTIAL = re.compile(r"seamline-\w+\.partial")
_BLOCK = 4096
_CLOCK_SKEW = 3600
_SCANS_PER_LIMIT = 16
"""What other processes have written is noticed at a scan."""
_READING = sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK"))


def entry_name(digest: bytes, length: int, part: str) -> str:
    return f"{digest[:16].hex()}-{length}-{part}.seamline"


class _Rank(NamedTuple):
    """The lowest goes first. A chain's head is used whenever its tail is, so it outranks it."""

    used: int
    shortness: int


class Store:
    """Any thread may ask, read and remove. One at a time may touch, write and trim."""

    def __init__(self, folder: str, limit: int) -> None:
        self.folder, self._limit = os.path.abspath(os.path.expanduser(folder)), limit
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):  # the first write warns of those
                reason = getattr(error, "strerror", error)
                raise OptionError(f"prompt_cache cannot make the folder {folder} ({reason}). Name another.") from None
        self._victims: list[tuple[_Rank, int, str]] = []
        """As of the latest scan, the lowest last."""
        self._held = self._written = 0
        self._is_current = False

    def has(self, name: str) -> bool:
        return os.access(self._path(name), os.F_OK)

    def read(self, name: str, payload: memoryview) -> bool:
        """Whether it is there, intact, and of just this size. If it is damaged, it is removed, to be written anew."""
        try:
            with open(self._path(name), "rb", opener=lambda path, flags: os.open(path, flags | _READING)) as file:
                facts = os.fstat(file.fileno())
                if not stat.S_ISREG(facts.st_mode) or not self._trusts(facts.st_uid):
                    return False
                if facts.st_size == _HEADER.size + len(payload):
                    header = file.read(_HEADER.size)
                    if file.readinto(payload) == len(payload) and header == _header(name, payload):
                        return True
        except OSError:
            return False
        self.remove(name)
        return False

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._path(name))

    def touch(self, name: str, used: int) -> bool:
        """Whether it is there. `used` is a time in nanoseconds."""
        try:
            facts = os.lstat(path := self._path(name))
        except OSError:
            return False
        if stat.S_ISREG(facts.st_mode) and facts.st_mtime_ns < used:
            self._is_current = False
            with suppress(OSError):
                os.utime(path, ns=(used, used))
        return True

    def write(self, name: str, payload: memoryview, used: int) -> None:
        """Unless it is there, or only what outranks it could make room. Raises OSError."""
        size = _on_disk(_HEADER.size + len(payload))
        if size > self._limit or self.touch(name, used) or not self._make_room(size, _rank(name, used)):
            return
        try:
            self._publish(name, payload, used)
        except FileNotFoundError:  # the user has deleted the folder, or a scan came just before or after the lock
            os.makedirs(self.folder, 0o700, exist_ok=True)
            self._publish(name, payload, used)
        self._held, self._written, self._is_current = self._held + size, self._written + size, False

    def trim(self) -> None:
        """Drop what exceeds the limit, and what killed writers have left."""
        self._scan()
        self._make_room(0, None)

    def _publish(self, name: str, payload: memoryview, used: int) -> None:
        """There is no fsync: what a power cut leaves half written fails its checksum."""
        descriptor, partial = tempfile.mkstemp(".partial", "seamline-", self.folder)
        try:
            with open(descriptor, "wb") as file:
                hold(file)
                file.write(_header(name, payload))
                file.write(payload)
            os.utime(partial, ns=(used, used))
            os.replace(partial, self._path(name))
        except BaseException:
            with suppress(OSError):
                os.unlink(partial)
            raise

    def _make_room(self, size: int, rank: _Rank | None) -> bool:
        if self._written > self._limit // _SCANS_PER_LIMIT:
            self._scan()
        while self._held + size > self._limit:
            if self._victims and (rank is None or self._victims[-1][0] < rank):
                self._drop(*self._victims.pop())
            elif self._is_current:
                return False
            else:
                self._scan()
        return True

    def _drop(self, rank: _Rank, size: int, name: str) -> None:
        try:
            if os.lstat(self._path(name)).st_mtime_ns != rank.used:
                self._is_current = False
                return
            os.unlink(self._path(name))
        except FileNotFoundError:  # another process was quicker
            pass
        except OSError:
            return
        self._held -= size

    def _scan(self) -> None:
        found = []
        with suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with suppress(OSError):
                    if _ENTRY.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        if (facts := file.stat(follow_symlinks=False)).st_mtime > time.time() + _CLOCK_SKEW:
                            os.utime(file.path, (0, 0))  # or it would outrank all that is new
                            facts = os.lstat(file.path)
                        found.append((_rank(file.name, facts.st_mtime_ns), _on_disk(facts.st_size), file.name))
                    elif _PARTIAL.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        remove_if_abandoned(file.path)
        self._victims = sorted(found, reverse=True)
        self._held, self._written, self._is_current = sum(size for _, size, _ in found), 0, True

    def _trusts(self, owner: int) -> bool:
        """Whoever writes an entry steers the reply. Some network file systems show one owner for everything."""
        return not hasattr(os, "geteuid") or owner in (os.geteuid(), os.stat(self.folder).st_uid)

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)


def _header(name: str, payload: memoryview) -> bytes:
    """The checksum covers the name, so that an entry is good only under its own."""
    return _HEADER.pack(_MAGIC, FORMAT, zlib.crc32(payload, zlib.crc32(name.encode())), len(payload))


def _rank(name: str, used: int) -> _Rank:
    return _Rank(used, -int(name.split("-")[1]))


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
