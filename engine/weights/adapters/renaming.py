"""Takes an adapter's changes through the `Source`s that the model's own weights go through."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from ....backends.interface import WeightData
from ....errors import ModelFileError
from ....models.common.checkpoint import Indices, Names, Source
from ....models.common.params import Params
from ..tensor_finder import TensorFinder
from ..weight_data import array_weights
from .low_rank import LowRank, stack_of, values_of


def renamed(changes: Mapping[str, LowRank], names: Names, params: Params) -> tuple[dict[str, LowRank], list[str]]:
    """The changes by GGUF's names without `.weight`, and the names of those that no Source takes."""
    found, claimed = dict[str, LowRank](), set[str]()
    experts = params.integer("expert_count", 0, lowest=0)
    for pattern, sources in names.items():
        listed = [sources] if isinstance(sources, str | Source) else sources
        choices = [Source(each) if isinstance(each, str) else each for each in listed]
        for layer in range(0 if pattern.endswith(".bias") else params.layers if "{layer}" in pattern else 1):
            for source in choices:
                by_expert = "{expert}" in source.name
                wanted = {n: source._name_for(layer, n) for n in range(experts if by_expert else 1)}
                parts = {n: changes[name] for n, name in wanted.items() if name in changes}
                shapes = {part.shape for part in parts.values()}
                if len(shapes) != 1 or (by_expert and len(*shapes) != 2):
                    continue
                if change := _through(source, stack_of(parts, experts) if by_expert else parts[0], params):
                    found[pattern.format(layer=layer).removesuffix(".weight")] = change
                    claimed.update(wanted.values())
                    break
    return found, [name for name in changes if name not in claimed]


def _through(source: Source, change: LowRank, params: Params) -> LowRank | None:
    """None if the result would not be of low rank, or if the sizes do not suit."""
    if source.function or source.add or source.stacked_with or source.layer_rows:
        return None
    if source.shape is not None:
        *leading, last = source.shape(params) if callable(source.shape) else source.shape
        count = prod(leading[:-1])
        if len(change.shape) != 2 or last not in (-1, change.shape[1]) or count < 1 or change.shape[0] % count:
            return None
        change = change.as_stack(count) if leading[1:] else change
        # Without a shape, `transpose` says that the module stores its inputs first. A LoRA never does.
        change = change.transposed() if source.transpose else change
    of_rows = replace(source, shape=None, transpose=False, column_order=None)
    try:
        if source.half is not None or source.rows or source.row_order:
            change = change.rows(_chosen(of_rows, change.shape[-2], params))
        if source.column_order:
            change = change.columns(_chosen(Source("", row_order=source.column_order), change.shape[-1], params))
    except ModelFileError:
        return None
    return change


def _chosen(source: Source, size: int, params: Params) -> Indices:
    source = replace(source, name="numbers")
    return order_of(lambda numbers: TensorFinder({"numbers": numbers}, params).first_of([source], 0)["weight"], size)


def order_of(rearrange: Callable[[WeightData], WeightData], size: int) -> Indices:
    """Which rows it takes, found by giving it their numbers."""
    (numbers,) = array_weights({"": np.arange(size, dtype=np.float32)}).values()
    return values_of(rearrange(numbers)).astype(np.int64)
