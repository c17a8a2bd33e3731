"""Sends a step's inputs. The card idles meanwhile, so a step like the last one reuses all that was worked out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...graph.types import Sizes, Symbol
from ..interface import SMALL_INPUT, Tensor, aligned
from .tensors import as_values, card_bytes, element_of, extent
from .transfers import Bytes, Transfers

_MOST_KEPT = 64 << 10
"""Larger images are not kept between steps, as the plan has no room for them."""


class _Run(NamedTuple):
    """Neighbours go in one copy, with the little that lies between their values and their bounds."""

    target: torch.Tensor
    image: Bytes
    places: list[NDArray[Any]]
    """Of each value in the image. None is needed for a lone one that lies as on the host."""


class Uploads:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._tensors: list[Tensor] = []
        self._sizes: dict[str, int] = {}
        self._runs: list[_Run] = []

    def send(self, values: Sequence[tuple[Tensor, NDArray[Any]]], sizes: Sizes) -> None:
        tensors, runs = [tensor for tensor, _ in values], self._runs
        if tensors != self._tensors or not self._sizes.items() <= sizes.items():
            runs = [_run(each, sizes) for each in _neighbours(tensors, sizes)]
            if sum(len(run.image) for run in runs) <= _MOST_KEPT:
                names = {dim.name for tensor in tensors for dim in tensor.type.shape if isinstance(dim, Symbol)}
                self._tensors, self._sizes, self._runs = tensors, {name: sizes[name] for name in names}, runs
        remaining = iter(values)
        for target, image, places in runs:
            for place in places:
                place[...] = next(remaining)[1]
            self._transfers.send(target, image if places else _bytes_of(*next(remaining)))


def _neighbours(tensors: Sequence[Tensor], sizes: Sizes) -> list[list[Tensor]]:
    runs: list[list[Tensor]] = []
    for tensor in tensors:
        if runs and _adjoins(runs[-1][-1], tensor, sizes):
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
    return runs


def _adjoins(first: Tensor, second: Tensor, sizes: Sizes) -> bool:
    size = aligned(first.type.nbytes)
    touches = first.buffer is second.buffer and first.offset + size == second.offset
    return touches and size - extent(first, sizes) <= SMALL_INPUT


def _run(tensors: Sequence[Tensor], sizes: Sizes) -> _Run:
    first, last = tensors[0], tensors[-1]
    target = card_bytes(first, last.offset - first.offset + extent(last, sizes))
    if first is last and first.strides == first.type.strides and first.type.resolve(sizes)[1:] == first.type.bounds[1:]:
        return _Run(target, np.zeros(0, np.uint8), [])
    image = np.zeros(len(target), np.uint8)
    return _Run(target, image, [as_values(image[each.offset - first.offset :], each, sizes) for each in tensors])


def _bytes_of(tensor: Tensor, values: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(values, element_of(tensor)).reshape(-1).view(np.uint8)
