"""Tensors that lie in a file, and the checks that let kernels trust their extents."""

from collections.abc import Mapping
from math import prod

import numpy as np
from numpy.typing import NDArray

from ..errors import UnsupportedError
from ..graph.dtypes import DTYPES
from ..graph.record import record
from ..graph.types import TensorType
from .diagnosis import cut_short, damaged, quoted
from .sources import Source

# The file's size bounds the shape of any other tensor.
_LARGEST_EMPTY_SHAPE = 1 << 24


@record
class FileTensor:
    name: str
    type: TensorType
    source: Source
    start: int

    def data(self) -> NDArray[np.uint8]:
        dtype, shape = self.type.dtype, self.type.bounds or (1,)
        if dtype.name not in DTYPES:
            raise UnsupportedError(
                f"Tensor {quoted(self.name)} of {self.source.name} has type {dtype}, which Seamline cannot read. "
                "Use a version of the model in f32, f16, bf16 or a GGUF quant type."
            )
        return self.raw().reshape(*shape[:-1], dtype.nbytes(shape[-1]))

    def raw(self) -> NDArray[np.uint8]:
        return self.source.view(self.start, self.type.nbytes)

    def release(self) -> None:
        self.source.release(self.start, self.type.nbytes)


def check_extents(source: Source, tensors: Mapping[str, FileTensor]) -> None:
    """Every tensor is whole blocks, inside the file, and apart from the others."""
    end, previous = 0, ""
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.type.nbytes)):
        dtype, shape = tensor.type.dtype, tensor.type.bounds or (1,)
        if shape[-1] % dtype.block_values:
            fault = f"rows of {shape[-1]} values are not whole {dtype} blocks of {dtype.block_values}"
            raise damaged(source.name, f"in tensor {quoted(tensor.name)}, {fault}")
        if 0 in shape and prod(size or 1 for size in shape) > _LARGEST_EMPTY_SHAPE:
            raise damaged(source.name, f"tensor {quoted(tensor.name)} has the impossible shape {quoted(shape)}")
        # Overlaps would let a small file ask for any amount of memory.
        if tensor.start < end:
            raise damaged(source.name, f"tensors {quoted(previous)} and {quoted(tensor.name)} overlap")
        end, previous = tensor.start + tensor.type.nbytes, tensor.name
    if end > source.size:
        raise cut_short(source, end)
