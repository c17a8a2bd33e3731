"""PEFT saves a whole copy of an embedding that it adapts, and loads that over the model's. It must be the model's."""

import numpy as np

from ....backends.interface import WeightData
from ....errors import UnsupportedError
from ....formats import ModelFile
from ....formats.codec import decode, row_chunks
from ....graph.dtypes import FLOATS
from ....models.common.checkpoint import Values
from ..weight_data import FileWeight
from .low_rank import Factors, LowRank
from .peft_config import MERGE_IT


def with_copy_checked(change: LowRank, file: ModelFile, name: str, weight: WeightData) -> LowRank:
    """The values are compared when the change is first read."""
    copy = FileWeight(file.tensors[name])
    unchecked = [copy]
    refusal = f"{file.name} replaces a weight of the model with its own {name[:200]!r}, which differs. {MERGE_IT}"
    if copy.type.shape != weight.type.shape or len(copy.type.shape) != 2 or copy.type.dtype not in FLOATS:
        raise UnsupportedError(refusal)

    def checked(left: Values, right: Values) -> Factors:
        if unchecked and not _alike(copy, weight):
            raise UnsupportedError(refusal)
        unchecked.clear()
        return left, right

    return change.changed(change.shape, checked)


def _alike(copy: WeightData, weight: WeightData) -> bool:
    dtype = weight.type.dtype
    allowed = min(
        0.025 + 5 * 2 ** (-8 * dtype.block_bytes / dtype.block_values), 0.6
    )  # of a row's length: its rounding
    for span in row_chunks(*weight.type.bounds):
        ours, theirs = (decode(each.rows(span), each.type.dtype) for each in (weight, copy))
        distance, length = (np.linalg.norm(each, axis=-1) for each in (ours - theirs, theirs))
        weight.release()
        copy.release()
        if not (distance <= allowed * length + 1e-3).all():
            return False
    return True
