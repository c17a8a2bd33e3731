"""Chooses the largest values of each row."""

from ..dsl import Int, Kernel, Value, Variable, Work, fold, i32, i64, loop, maximum, select, target, vector_loop
from .expressions import Formula, Row, Source
from .rows import Extent

_LARGEST_I32 = 0x7FFFFFFF


@Kernel
def top_k(work: Work, extent: Extent, count: Int, indices: Source, x: Source, *, keys: Formula) -> None:
    """A unit is one row."""
    lanes, width = target().lanes, x.width
    for unit in work.units():
        index = extent.indices(unit, keys.axes)
        ranked, ceiling = Row(keys, [x], index), Variable(2**63 - 1)
        for choice in loop(count):
            best = Variable(i64(-(2**63), lanes))
            for offset, mask in vector_loop(width):
                ranks = _ranks(ranked.at(offset, lanes, mask), width - 1 - offset - i64(range(lanes)))
                wanted = (ranks > best.value) & (ranks < ceiling.value)
                best.value = select(wanted if mask is None else wanted & mask, ranks, best.value)
            ceiling.value = fold(best.value, maximum)
            indices.row(index).view(i32)[choice] = (width - 1).to(i32) - ceiling.value.to(i32)


def _ranks(keys: Value, columns_after: Value) -> Value:
    """One integer for each, the key's bits above its place, so that even equal keys and NaNs give distinct indices."""
    bits = (keys + 0.0).view(i32)
    ordered = select(keys.equals(keys), bits ^ (bits >> 31 & _LARGEST_I32), _LARGEST_I32)
    return ordered.to(i64) << 32 | columns_after
