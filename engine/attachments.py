"""What a request brings beside its tokens: images, and its own scales of the adapters.

A cache knows a prefix by its keys. A key is a token's id, with a digest above it wherever more decides the position's
values: at each row of an image, and at the first token of a request whose scales are not the usual ones. So prefixes,
snapshots and the disk tell such requests apart without knowing why.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..text.chat.images import ImageRows

_ID_BITS = 32
ID_MASK = (1 << _ID_BITS) - 1


@dataclass(eq=False)
class Attachments:
    images: Sequence[tuple[int, ImageRows]] = ()
    """In order, each with the position of its first row."""
    scales: tuple[float, ...] | None = None
    """None for those that the model was loaded with."""
    encoded: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """By its position, the rows of an image that steps have read only a part of."""

    def keys(self, prompt: Sequence[int]) -> list[int]:
        keys = list(prompt)
        for start, rows in self.images:
            keys[start : start + rows.count] = [_key(keys[start], rows.digest)] * rows.count
        if self.scales is not None:
            keys[0] = _key(keys[0], repr(self.scales).encode())
        return keys

    def without_images(self, prompt: Sequence[int]) -> Sequence[int]:
        text = list(prompt)
        for start, rows in reversed(self.images):
            del text[start : start + rows.count]
        return text

    def image_at(self, position: int) -> range:
        """The positions of the image that has a row here, if there is one."""
        spans = (range(start, start + rows.count) for start, rows in self.images)
        return next((span for span in spans if position in span), range(0))

    def positions_on_axes(self, start: int, stop: int) -> NDArray[np.int32]:
        """Time, height and width. Text advances on all three, and goes on after an image's longer side."""
        positions = np.repeat(np.arange(start, stop, dtype=np.int32)[:, None], 3, axis=1)
        saved = 0
        for first, rows in self.images:
            inside = np.arange(max(first, start), min(first + rows.count, stop))
            offsets = np.stack([np.zeros_like(inside), *np.divmod(inside - first, rows.grid[1])], axis=1)
            positions[inside - start] = first - saved + offsets
            positions[max(first + rows.count - start, 0) :] -= rows.count - max(rows.grid)
            saved += rows.count - max(rows.grid)
        return positions


NOTHING_ATTACHED = Attachments()


def _key(key: int, content: bytes) -> int:
    digest = hashlib.sha256(f"{key} ".encode() + content).digest()
    return int.from_bytes(digest) << _ID_BITS | key & ID_MASK
