"""From a decoded picture to the patches of its views."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...models.vision.params import TowerParams, by_channel
from ...models.vision.patches import View

if TYPE_CHECKING:
    from PIL.Image import Image


class Pixels:
    """The tiles of a picture share its resized copy."""

    def __init__(self, image: "Image", params: TowerParams) -> None:
        self._image, self._params = image, params
        self._resized: dict[tuple[tuple[int, int], ...], Image] = {}

    def patches(self, view: View) -> NDArray[np.float32]:
        """Line after line, each by channel, line and column."""
        image, patch = self._resize(view.sizes), self._params.patch
        if view.tile:
            top, left, side = view.tile
            image = image.crop((left, top, left + side, top + side))
        squares = np.asarray(image).reshape(image.height // patch, patch, image.width // patch, patch, 3)
        values = squares.transpose(0, 2, 4, 1, 3).reshape(-1, 3, patch**2).astype(np.float32)
        mean, deviation = (np.array(by_channel(self._params, key), np.float32) for key in ("image_mean", "image_std"))
        values /= 255
        values -= mean[:, None]
        values /= deviation[:, None]
        return values.reshape(len(values), -1)

    def _resize(self, sizes: tuple[tuple[int, int], ...]) -> "Image":
        if sizes and sizes not in self._resized:
            height, width = sizes[-1]
            self._resized[sizes] = self._resize(sizes[:-1]).resize((width, height), self._params.filter)
        return self._resized[sizes] if sizes else self._image
