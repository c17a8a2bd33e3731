"""The images of one turn of a chat."""

from dataclasses import replace
from functools import lru_cache, partial

from .decoding import decode_image
from .projector import Inputs, Projector, Rows


class TurnImages:
    """It keeps one picture decoded at a time: a few kilobytes of a request can be hundreds of megabytes of pixels."""

    def __init__(self, projector: Projector) -> None:
        self.marker = projector.marker
        self._layout = lru_cache(maxsize=1)(lambda url: projector.layout(decode_image(url)))

    def layout_of(self, url: str) -> list[str | Rows]:
        return [
            part if isinstance(part, str) else replace(part, inputs=partial(self._inputs, url, index))
            for index, part in enumerate(self._layout(url))
        ]

    def _inputs(self, url: str, index: int) -> Inputs:
        rows = self._layout(url)[index]
        assert isinstance(rows, Rows)
        return rows.inputs()
