"""Where a value's bytes lie on a card, and how the host reads a copy of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...graph.dtypes import I32
from ...graph.types import Sizes
from ..interface import Buffer, Tensor


@dataclass(eq=False)
class CardBuffer(Buffer):
    """The host cannot see it, so its `memory` is empty."""

    on_card: torch.Tensor

    @property
    def nbytes(self) -> int:
        return len(self.on_card)

    @property
    def address(self) -> int:
        return self.on_card.data_ptr()


def card_bytes(tensor: Tensor, nbytes: int) -> torch.Tensor:
    assert isinstance(tensor.buffer, CardBuffer)
    return tensor.buffer.on_card[tensor.offset : tensor.offset + nbytes]


def extent(tensor: Tensor, sizes: Sizes) -> int:
    """The bytes from a value's first element to its last, at this step's sizes."""
    shape = tensor.type.resolve(sizes)
    return 4 + 4 * sum((n - 1) * stride for n, stride in zip(shape, tensor.strides, strict=True)) if all(shape) else 0


def element_of(tensor: Tensor) -> type[np.generic]:
    return np.int32 if tensor.type.dtype == I32 else np.float32


def as_values(image: NDArray[np.uint8], tensor: Tensor, sizes: Sizes) -> NDArray[Any]:
    shape, strides = tensor.type.resolve(sizes), [4 * stride for stride in tensor.strides]
    element = element_of(tensor)
    return np.ndarray(shape, element, image, 0, strides) if len(image) else np.zeros(shape, element)
