"""The images of one turn of a chat."""

from dataclasses import replace
from functools import lru_cache, partial

from .decoding import decode_image
from .projector import Inputs, Projector, Rows


class TurnImages:
    """A request that waits holds no pixels, since a few kilobytes of it can be hundreds of megabytes of those.

    So a picture is decoded once to be checked and named, and again if its rows are not in the cache.
    """

    def __init__(self, projector: Projector) -> None:
        self.marker, self._projector = projector.marker, projector
        self._being_read = lru_cache(maxsize=1)(partial(_layout, projector))

    def layout_of(self, url: str) -> list[str | Rows]:
        return [
            part if isinstance(part, str) else replace(part, inputs=partial(self._inputs, url, index))
            for index, part in enumerate(_layout(self._projector, url))
        ]

    def _inputs(self, url: str, index: int) -> Inputs:
        rows, *later = (part for part in self._being_read(url)[index:] if isinstance(part, Rows))
        if not later:
            self._being_read.cache_clear()
        return rows.inputs()


def _layout(projector: Projector, url: str) -> list[str | Rows]:
    return projector.layout(decode_image(url))
