"""GGUF files with a published model's exact shapes and quant mix, but not its weights."""

from .catalog import SHAPES, Shape, delta_keys
from .random_weights import random_matrix
from .tensors import tensor_dims
from .writing import MIXES, shape_gguf, write_shape

__all__ = ["MIXES", "SHAPES", "Shape", "delta_keys", "random_matrix", "shape_gguf", "tensor_dims", "write_shape"]
