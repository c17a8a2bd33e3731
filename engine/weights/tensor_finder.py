"""Looks up the tensor that a `Source` names, and makes the changes that it asks for."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from itertools import count, takewhile
from math import prod

import numpy as np

from ...backends.interface import WeightData
from ...graph.dtypes import I32
from ...graph.types import TensorType
from ...models.common.checkpoint import Indices, Source
from ...models.common.mismatch import mismatch
from ...models.common.params import Params
from ...passes.weight_scales import is_scale_of
from .weight_data import reshaped, rows_in_order, some_columns, some_rows, stacked, transposed, value_by_value

_ENDINGS = {"weight": ("", ".weight"), "bias": (".bias", "_bias"), "scale": (".scale",)}
"""A bare parameter, as stacks of experts often are, has no suffix, and its bias lies beside it."""


class TensorFinder:
    def __init__(self, tensors: Mapping[str, WeightData], params: Params) -> None:
        self._tensors, self._params = tensors, params
        self._claimed: set[str] = set()

    def unclaimed(self) -> Iterator[tuple[str, WeightData]]:
        return ((name, weight) for name, weight in self._tensors.items() if name not in self._claimed)

    def find(self, source: Source, layer: int, suffix: str) -> WeightData | None:
        def stored_name(expert: int) -> str:
            stem = source.name.format(layer=layer, expert=expert)
            return next((stem + ending for ending in _ENDINGS[suffix] if stem + ending in self._tensors), "")

        is_stack = "{expert}" in source.name
        names = list(takewhile(bool, map(stored_name, count() if is_stack else [0])))
        if not names or (suffix == "scale" and not self._scales_a_matrix(source, names)):
            return None
        self._claimed.update(names)
        name = names[0]
        weight = self._stack(names, 2 if suffix == "weight" else 1) if is_stack else self._tensors[name]
        if suffix == "scale":  # whichever rows and columns are taken
            return reshaped(weight, TensorType(weight.type.dtype, (prod(weight.type.bounds),)))
        if suffix == "bias":
            return self._ordered(self._part(weight, source, name, -1), source.row_order, name, -1)
        if source.shape is not None:
            weight = self._reshaped(weight, source, name)
        if source.transpose:
            self._require(len(weight.type.shape) >= 2 and all(weight.type.shape), name, "a matrix, or a stack of them")
            weight = transposed(weight)
        outputs = -2 if len(weight.type.shape) > 1 else -1
        weight = self._ordered(self._part(weight, source, name, outputs), source.row_order, name, outputs)
        weight = self._ordered(weight, source.column_order, name, -1)
        if source.function or source.add:
            self._require(weight.type.dtype != I32, name, "of floating-point numbers")
            function = source.function or np.asarray
            weight = value_by_value(weight, lambda values: function(values) + np.float32(source.add))
        return weight

    def _scales_a_matrix(self, source: Source, names: list[str]) -> bool:
        """Some models give the name `scale` to a norm's weight."""
        stems = [name.removesuffix(".scale") for name in names]
        weights = [self._tensors.get(f"{stem}.weight") or self._tensors.get(stem) for stem in stems]
        suit = (w and is_scale_of(w.type, self._tensors[name].type) for w, name in zip(weights, names, strict=True))
        return all(suit) and not (source.function or source.add)

    def _stack(self, names: list[str], rank: int) -> WeightData:
        parts = [self._tensors[name] for name in names]
        first, noun = parts[0].type, "matrix" if rank == 2 else "vector"
        for name, part in zip(names, parts, strict=True):
            alike = part.type == first and len(first.shape) == rank
            self._require(alike, name, f"a {noun} like the first expert's, {first}")
        return stacked(parts)

    def _reshaped(self, weight: WeightData, source: Source, name: str) -> WeightData:
        wanted = list(source.shape(self._params) if callable(source.shape) else source.shape or ())
        values, dtype = prod(weight.type.bounds), weight.type.dtype
        shape = [values // max(-prod(wanted), 1) if size == -1 else size for size in wanted]
        fits = prod(shape) == values and min(shape, default=0) > 0 and shape[-1] % dtype.block_values == 0
        self._require(fits, name, f"of a size that gives the shape {reprlib.repr(wanted)}")
        return reshaped(weight, TensorType(dtype, tuple(shape)))

    def _part(self, weight: WeightData, source: Source, name: str, axis: int) -> WeightData:
        """`axis` is that of the outputs: a matrix's rows, or a bias's values."""
        if source.half is None and source.rows is None:
            return weight
        shape = weight.type.bounds
        whole = bool(shape) and all(shape) and (axis == -2 or not weight.type.dtype.quantized)
        self._require(whole, name, "a matrix, or a vector of floats")
        size = shape[axis]
        if source.half is not None:
            self._require(size % 2 == 0, name, "two halves, one above the other")
            chosen = range(source.half * size // 2, (source.half + 1) * size // 2)
        else:
            rows = source.rows(self._params) if callable(source.rows) else source.rows
            if not isinstance(rows, slice) or (rows.step or 1) < 1:
                raise TypeError(f"the rows of the Source {source.name} must be a slice that runs forwards, not {rows}")
            chosen = range(size)[rows]
            self._require(bool(chosen) and (rows.stop or 0) <= size, name, f"tall enough to have the rows {rows}")
        return some_rows(weight, chosen) if axis == -2 else some_columns(weight, chosen)

    def _ordered(
        self, weight: WeightData, arrange: Callable[[Params, Indices], Indices] | None, name: str, axis: int
    ) -> WeightData:
        if arrange is None:
            return weight
        self._require(bool(weight.type.shape) and all(weight.type.shape), name, "a matrix or a vector")
        numbers = np.arange(weight.type.bounds[axis])
        try:
            order = np.ravel(arrange(self._params, numbers))
        except (ValueError, IndexError):  # NumPy's, for a size that does not divide as the hyper-parameters say
            order = numbers[:0]
        self._require(order.size > 0 and bool(np.isin(order, numbers).all()), name, "of a size that suits the config")
        if np.array_equal(order, numbers):
            return weight
        return rows_in_order(weight, order) if axis == -2 else some_columns(weight, order)

    def _require(self, condition: bool, name: str, expected: str) -> None:
        if not condition:
            kind = self._tensors[name].type
            raise mismatch(
                f"In {self._params.source}, the tensor {name} is {kind}, but it must be {expected}.",
                "Correct its Source in the Checkpoint's `names`.",
            )
