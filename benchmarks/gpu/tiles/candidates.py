"""The tiles that are worth timing."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from seamline.backends.cuda.layout import SLAB
from seamline.backends.cuda.lowering.call import power_of_two
from seamline.backends.cuda.lowering.tiles import METHODS, SMALL_BATCH
from seamline.backends.cuda.lowering.tuned import TUNED
from seamline.backends.cuda.lowering.tuning import Question

Tile = Mapping[str, Any]
KINDS = ("matvec", "matmul", "attention")


def candidates(question: Question) -> list[Tile]:
    """Each gives every value, so that it means the same when the usual ones change."""
    usual, known = dict(question.usual), TUNED.get(question.capability, {}).get(question.key, {})
    tiles = [usual | dict(changes) for changes in (known, *_changes(question))]
    return list({label(tile): tile for tile in tiles if tile != usual and tile.keys() == usual.keys()}.values())


def label(tile: Tile) -> str:
    return " ".join(f"{name}={value}" for name, value in tile.items())


def _changes(question: Question) -> Iterator[Tile]:
    usual, few = question.usual, question.shape["tokens"] <= SMALL_BATCH
    if question.kind == "matvec":
        yield from _all_of(rows=(2, 4, 8, 16), threads=(32, 64, 128), turns=(1,))
        yield {"threads": 256}
        whole_row = power_of_two(question.shape["columns"] // SLAB)
        if question.shape["int8"] and 32 <= whole_row <= 512:
            yield from _all_of(rows=(4, 8), threads=(whole_row,), turns=(2, 4, 8))
        return
    yield from ({"stages": stages} for stages in (2, 3, 4))
    yield from ({"warps": warps} for warps in (4, 8))
    if question.kind == "attention":
        yield from _all_of(cells=(32, 64, 128), **{"programs": (128, 256, 512)} if few else {"rows": (64, 128)})
        return
    yield {"method": "library"}
    methods = tuple(method for method in METHODS if method != "library")
    if few:
        yield from _all_of(method=methods, rows=(32, 64))
        yield from _all_of(parts=(1, 2, 4, 8))
        yield {"depth": 2 * usual["depth"]}
        return
    for tokens, rows, depth in ((128, 128, 64), (128, 64, 128), (256, 64, 64), (64, 128, 64)):
        yield from _all_of(method=methods, tokens=(tokens,), rows=(rows,), depth=(depth,))


def _all_of(**choices: tuple[Any, ...]) -> Iterator[Tile]:
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
