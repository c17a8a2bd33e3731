"""The adapters that a model is loaded with."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ....backends.interface import WeightData
from ....errors import NumericsError, UnsupportedError
from ....formats import ModelFile
from ....formats.codec import all_finite, decode, encode
from ....graph.dtypes import F8_E4M3, F16, F32, NVFP4
from ....graph.node import Graph
from ....graph.types import TensorType
from ....models.common.checkpoint import Values
from ....passes.adapters import Use, apply_adapters
from ....passes.weight_scales import is_scale_of
from ..hadamard_keys import has_transform
from ..weight_data import Bytes, Derived, array_weights, scaled
from .choice import as_f32, chosen_scales
from .low_rank import Factors, LowRank, flipped, summed, values_of, worked_out
from .matching import EMBEDDING, HEAD, Base, Match, in_terms_of, match, weight_for

_UNTIED = {EMBEDDING: HEAD, "token_embd.scale": "output.scale"}


class Adapters:
    """All that change one weight share two matrices, in which their ranks follow each other."""

    def __init__(self, files_and_scales: Sequence[tuple[ModelFile, float]], model: Base) -> None:
        self.paths = tuple(file.name for file, _ in files_and_scales)
        self.scales = as_f32([scale for _, scale in files_and_scales])
        """Those of a request that chooses none."""
        self.weights: dict[str, WeightData] = {}
        self.notes: tuple[str, ...] = ()
        self.left_out: tuple[str, ...] = ()
        """Tensors for a vision tower. They change nothing in text, but rule out images."""
        self._base, self._params, self._stored = model.file, model.params, model.stored_weights
        self._checkpoint_names = model.architecture.checkpoint.names
        self._changes: dict[str, list[tuple[int, LowRank]]] = {}
        self._stems: dict[tuple[str, Use], str] = {}
        for number, (file, _) in enumerate(files_and_scales):
            found = match(file, model)
            for name, change in found.changes:
                self._changes.setdefault(name, []).append((number, change))
            self.left_out += tuple(found.left_out)
            self.notes += (*file.notes, _note(number, file, self.scales[number], found))
        for name, owned in self._changes.items():
            self._add_weights(name, owned)

    def apply(self, graph: Graph) -> Graph:
        """Before weights are rotated or scaled: an adapter takes a product's plain input, and adds to its result."""
        types = {name: weight.type for name, weight in self.weights.items()}
        return apply_adapters(graph, self._stems, types, len(self.paths))

    def scales_for(self, value: object) -> tuple[float, ...]:
        """From a request's `lora`."""
        return self.scales if value is None else chosen_scales(value, self.paths)

    def merged(self, weights: Mapping[str, WeightData]) -> dict[str, WeightData]:
        """`weights`, which are as stored, with the adapters added at their scales. Those that change become f32."""
        if has_transform(self._base):
            raise UnsupportedError(f"{self._base.name} has rotated weights. Merge the adapter into the plain model.")
        parts, merged = dict[str, list[LowRank]](), dict(weights)
        for name, owned in self._changes.items():
            for change in (change.times(self.scales[number]) for number, change in owned if self.scales[number]):
                for held, part in in_terms_of(weights, name, change, self._params):
                    parts.setdefault(held, []).append(part)
        if EMBEDDING in weights and HEAD not in weights and parts.keys() & {EMBEDDING, HEAD}:  # they now differ
            merged |= {new: weights[old] for old, new in _UNTIED.items() if old in weights}
        for name in [name for name in parts if name in merged]:
            weight, scale = merged[name], _scale_name(name)
            if scale in merged and is_scale_of(weight.type, merged[scale].type) and not self._has_own_scale(name):
                weight = scaled(weight, merged.pop(scale))
            merged[name] = _plus(weight, summed(parts[name]))
        return merged

    def _add_weights(self, name: str, owned: Sequence[tuple[int, LowRank]]) -> None:
        change, base = summed([each for _, each in owned]), weight_for(name, self._stored)
        assert base is not None
        use: Use = "rows" if change.looked_up else "values" if len(base.type.shape) == 1 else "product"
        if self._has_own_scale(name):
            if base.type.dtype in (F8_E4M3, NVFP4):
                raise UnsupportedError(f"{name} has two scales in one, so it takes no adapter. Use the plain model.")
            scales = self._stored[_scale_name(name)]
            change = change.changed(change.shape, lambda b, a: (b * values_of(scales).reshape(-1, 1, 1), a))
        *stack, rows, columns = change.shape
        rank, dtype = change.rank, F32 if base.type.dtype == F32 else F16

        def factor(shape: Sequence[int], pick: Callable[[Factors], Values]) -> WeightData:
            def compute() -> Bytes:
                with np.errstate(all="ignore"):
                    stored = encode(pick(change.read()), dtype)
                if not all_finite(stored, dtype):
                    raise NumericsError(
                        f"The adapter's change of {name} is not finite, or too large for {dtype}. "
                        "Check its alpha, or use an earlier checkpoint of its training."
                    )
                return stored

            return worked_out(TensorType(dtype, tuple(shape)), compute)

        if use == "product":
            a, b = factor((*stack, rank, columns), lambda f: f[1]), factor((*stack, rows, rank), lambda f: f[0])
        else:  # the left factor is looked up, and then multiplied by the right one
            a = factor((rows, rank) if use == "rows" else (rank,), lambda f: f[0])
            b = factor((columns, rank), lambda f: flipped(f[1]))
        self.weights |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        if len(self.paths) > 1:
            owners = np.repeat([number for number, _ in owned], [each.rank for _, each in owned])
            self.weights |= array_weights({f"{name}.lora_owners": owners})
        self._stems[name if name in self._stored else EMBEDDING, use] = name

    def _has_own_scale(self, name: str) -> bool:
        """A part of the model, which multiplies the adapted product. Any other scale belongs to a quant type."""
        scale, stem = _scale_name(name), _scale_name(name).split(".", 2)[-1]
        stacked = name in self._stored and len(self._stored[name].type.shape) == 3
        return stacked and scale in self._stored and f"blk.{{layer}}.{stem}" in self._checkpoint_names


def _scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def _plus(weight: WeightData, change: LowRank) -> WeightData:
    *_, rows, columns = change.shape
    kept: list[Factors] = []

    def compute(start: int, stop: int) -> Bytes:
        left, right = kept.pop() if kept else change.read()
        left, right = left.reshape(-1, change.rank), right.reshape(-1, change.rank, columns)
        kept.extend([(left, right)] * (stop < len(left)))
        values = np.array(decode(weight.rows(slice(start, stop)), weight.type.dtype))
        with np.errstate(all="ignore"):  # what is not finite is reported later
            for matrix in range(start // rows, -(-stop // rows)):
                low, high = max(start, matrix * rows), min(stop, (matrix + 1) * rows)
                values[low - start : high - start] += left[low:high] @ right[matrix]
        return values.view(np.uint8)

    return Derived(TensorType(F32, weight.type.shape), [weight], compute)


def _note(number: int, file: ModelFile, scale: float, found: Match) -> str:
    changes, others = found.changes, found.left_out
    ranks = sorted({change.rank for _, change in changes})
    shown = f"{ranks[0]} to {ranks[-1]}" if ranks[1:] else ranks[0]
    note = f"adapter {number} is {file.name}: rank {shown} on {len(dict(changes))} weights, at scale {scale:g}"
    return note + (f"; {len(others)} more are outside the language model, and left out" if others else "")
