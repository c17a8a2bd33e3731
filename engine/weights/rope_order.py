"""Checkpoints pair each rotary value with the one half a head away. Some architectures' GGUFs pair neighbours."""

import re

import numpy as np

from ...backends.interface import WeightData
from ...models.common.params import Params
from .weight_data import rows_in_order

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
    return rows_in_order(weight, order)
