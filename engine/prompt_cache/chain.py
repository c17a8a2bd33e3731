"""Names the entries of a sequence by all that comes before their end, so that texts share what they have in common."""

import hashlib
import struct
from collections.abc import Sequence

from ...graph.ops import PAGE_CELLS
from ...scheduler.cache.parts import STATE, Part
from ..attachments import ID_MASK
from .store import entry_name


class Chain:
    def __init__(self, key: bytes, tokens: Sequence[int]) -> None:
        """`tokens` may grow. They are the cache's keys, and so stand for a request's images and scales too."""
        self._tokens, self._digests = tokens, [key]

    def name(self, part: Part, length: int) -> str:
        """Of the page that holds the last of so many tokens, or of the state after it."""
        page = (length - 1) // PAGE_CELLS
        while len(self._digests) <= page:
            self._digests.append(self._digest(len(self._digests) - 1, len(self._digests) * PAGE_CELLS))
        label = STATE if part == STATE else f"kv{part or ''}"
        return entry_name(self._digest(page, length), length, label)

    def _digest(self, page: int, stop: int) -> bytes:
        keys = self._tokens[page * PAGE_CELLS : stop]
        ids = struct.pack(f"<{len(keys)}I", *(key & ID_MASK for key in keys))
        attached = " ".join(map(str, keys)).encode() if max(keys, default=0) > ID_MASK else b""
        return hashlib.sha256(self._digests[page] + ids + attached).digest()
