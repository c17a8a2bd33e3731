"""Writes the integers of a block as GGUF stores it, going by their description."""

from collections import defaultdict
from functools import reduce
from itertools import groupby
from operator import or_

from ....formats.quants import Integers, Piece
from ..dsl import Pointer, Value

_BYTES_AT_ONCE = 32


def write_integers(block: Pointer, *fields: tuple[Integers, Value]) -> None:
    """Each field's values are a vector of bytes. Fields that share a byte must be written together."""
    runs: dict[tuple[int, int], list[Value]] = defaultdict(list)
    for integers, values in fields:
        for first, packed in _packed(integers, values ^ integers.flip):
            runs[first, len(packed)].append(packed)
    for (first, _), parts in runs.items():
        (block + first).store(reduce(or_, parts))


def _packed(integers: Integers, values: Value) -> list[tuple[int, Value]]:
    """Runs of neighbouring bytes that are built alike. Several may cover the same bytes, each with its own bits."""
    contents: dict[int, list[tuple[int, int, Piece]]] = defaultdict(list)
    for index, pieces in enumerate(integers.pieces):
        for number, piece in enumerate(pieces):
            contents[piece.byte].append((index, sum(lower.bits for lower in pieces[:number]), piece))

    def pattern(byte: int) -> list[tuple[int, int, int]]:
        return [(lowest, piece.shift, piece.bits) for _, lowest, piece in contents[byte]]

    runs = []
    for layers, alike in groupby(sorted(contents), pattern):
        offsets = list(alike)
        for run in (offsets[start : start + _BYTES_AT_ONCE] for start in range(0, len(offsets), _BYTES_AT_ONCE)):
            for layer, (lowest, shift, bits) in enumerate(layers):
                picked = values.shuffle(contents[byte][layer][0] for byte in run)
                runs.append((run[0], (picked >> lowest & (1 << bits) - 1) << shift))
    return runs
