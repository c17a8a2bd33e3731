"""Checkpoints pair each rotary value with the one half a head away. Some architectures' GGUFs pair neighbours."""

import re

import numpy as np
from numpy.typing import NDArray

from ...backends.interface import WeightData
from ...models.common.params import Params
from .weight_data import Bytes, Derived

_BEFORE_ROPE = re.compile(r"blk\.([0-9]+)\.attn_(q|k|qkv|q_norm|k_norm)\.(weight|bias)")


def in_adjacent_order(name: str, weight: WeightData, params: Params) -> WeightData:
    match = _BEFORE_ROPE.fullmatch(name)
    if not match:
        return weight
    layer, outputs, size, pairs = int(match[1]), weight.type.bounds[0], params.head_size, params.rope.dims // 2
    rotated = (params.heads(layer) + params.kv_heads(layer)) * size if match[2] == "qkv" else outputs
    order = np.arange(outputs)
    heads = order[:rotated].reshape(-1, size)
    heads[:, : 2 * pairs] = heads[:, np.arange(2 * pairs).reshape(2, pairs).T.ravel()]
    return _reordered(weight, order)


def _reordered(weight: WeightData, order: NDArray[np.int64]) -> WeightData:
    """Along the first axis of a matrix or of a vector of floats."""

    def compute(start: int, stop: int) -> Bytes:
        if len(weight.type.shape) == 1:
            return weight.rows(slice(None)).reshape(len(order), -1)[order].reshape(1, -1)
        wanted = order[start:stop]
        first = int(wanted.min())
        return weight.rows(slice(first, int(wanted.max()) + 1))[wanted - first]

    return Derived(weight.type, [weight], compute)
