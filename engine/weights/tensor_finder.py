"""Looks up the tensor that a `Source` names, and makes the changes that it asks for."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from .weight_data import reshaped, rows_in_order, scaled, some_columns, some_rows, stacked, transposed, value_by_value

_ENDINGS = {"weight": ("", ".weight", ".gamma"), "bias": (".bias", "_bias", ".beta"), "scale": (".scale",)}
"""A bare parameter, as stacks of experts often are, has no suffix, and its bias lies beside it."""


class TensorFinder:
    def __init__(self, tensors: Mapping[str, WeightData], params: Params) -> None:
        self._tensors, self._params = tensors, params
        self._claimed: set[str] = set()

    def unclaimed(self) -> Iterator[tuple[str, WeightData]]:
        return ((name, weight) for name, weight in self._tensors.items() if name not in self._claimed)

    def first_of(
        self, choices: Sequence[Source], layer: int, wanted: Sequence[str] = ("weight", "bias")
    ) -> dict[str, WeightData]:
        """By GGUF's suffixes: the first weight that there is, with any scale, and the first bias."""
        found: dict[str, WeightData] = {}
        for source in choices:
            own_rows = source.layer_rows(self._params, layer) if source.layer_rows else None
            if own_rows is not None and not len(own_rows):
                continue
            if "weight" in wanted and "weight" not in found and (names := self._names(source, layer, "weight")):
                weight, scales = self._claim(names, source, 2), self._names(source, layer, "scale")
                if self._are_scales(scales, names):
                    scale = self._claim(scales, source, 1)
                    found["scale"] = reshaped(scale, TensorType(scale.type.dtype, (prod(scale.type.bounds),)))
                    if source.function or source.add or source.shape is not None:  # it would not hold after these
                        weight = scaled(weight, found.pop("scale"))
                found["weight"] = self._changed(weight, source, names[0], own_rows)
            if "bias" in wanted and "bias" not in found and (names := self._names(source, layer, "bias")):
                bias = self._part(self._claim(names, source, 1), source, names[0], -1)
                found["bias"] = self._ordered(bias, source.row_order, names[0], -1)
        return dict(sorted(found.items(), reverse=True))

    def _claim(self, names: list[str], source: Source, rank: int) -> WeightData:
        self._claimed.update(names)
        return self._stack(names, rank) if "{expert}" in source.name or len(names) > 1 else self._tensors[names[0]]

    def _names(self, source: Source, layer: int, suffix: str) -> list[str]:
        def stored_name(expert: int) -> str:
            stem = source._name_for(layer, expert)
            return next((stem + ending for ending in _ENDINGS[suffix] if stem + ending in self._tensors), "")

        names = list(takewhile(bool, map(stored_name, count() if "{expert}" in source.name else [0])))
        further = source.stacked_with if names and suffix == "weight" else ()
        return [*names, *further] if all(name in self._tensors for name in further) else []

    def _are_scales(self, scales: list[str], weights: list[str]) -> bool:
        """Some models give the name `scale` to a norm's weight."""
        pairs = ((self._tensors[w].type, self._tensors[s].type) for w, s in zip(weights, scales, strict=True))
        return len(scales) == len(weights) and all(is_scale_of(*pair) for pair in pairs)

    def _changed(self, weight: WeightData, source: Source, name: str, own_rows: Sequence[int] | None) -> WeightData:
        if source.shape is not None:
            weight = self._reshaped(weight, source, name)
        if own_rows is not None:
            self._require(len(weight.type.shape) == 2, name, "a matrix")
            weight = self._ordered(weight, lambda _, __: np.asarray(own_rows), name, -2)
        if source.transpose(self._params, weight.type.bounds) if callable(source.transpose) else source.transpose:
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
