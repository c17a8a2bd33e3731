"""Matmuls by a stack of matrices: by each token's chosen experts, or by a matrix for each head."""

from collections.abc import Iterator
from typing import NamedTuple

from ..dsl import Int, Ints, Kernel, Pointer, Size, Value, Work, i32, i64, loop, minimum, stack
from .activations import TILE_TOKENS
from .expressions import Source
from .matmul import Job, Operands, Product, Tokens


class Routing(NamedTuple):
    """A pair is a token and one of its experts, numbered token × used + choice."""

    chosen: Ints
    experts: Int
    pairs_per_input: Int
    """How many pairs read the same row of activations."""
    starts: Ints
    pairs: Ints
    """Sorted by expert: `starts` says where each expert's begin."""

    def expert(self, pair: Value, routed: bool) -> Value:
        """Unless `routed`, every token has every expert: they are its heads."""
        return self.chosen[pair].to(i64) if routed else pair % self.experts


@Kernel
def sort_pairs(work: Work, routing: Routing, pairs: Size, *, routed: bool) -> None:
    """A counting sort, in a single unit."""
    starts = routing.starts
    for expert in loop(routing.experts + 1):
        starts[expert] = 0
    for pair in loop(pairs):
        starts[routing.expert(pair, routed)] += 1
    for expert in loop(routing.experts):
        starts[expert + 1] += starts[expert]
    for countdown in loop(pairs):
        pair = pairs - 1 - countdown
        expert = routing.expert(pair, routed)
        starts[expert] -= 1
        routing.pairs[starts[expert]] = pair.to(i32)


@Kernel
def expert_matmul(
    work: Work, operands: Operands, routing: Routing, others: Iterator[Source], *, product: Product
) -> None:
    """A unit is one tile of rows of one expert, for all the tokens that chose it."""
    offsets, sources, row_tiles = stack(i64, TILE_TOKENS), product.epilogue.sources(others), operands.first.row_tiles
    for unit in work.units():
        expert = unit // row_tiles
        job, stop = Job(product, operands, sources, work.thread, expert), routing.starts[expert + 1].to(i64)
        for first in loop(routing.starts[expert], stop, TILE_TOKENS):
            count = minimum(stop - first, TILE_TOKENS)
            job.run(unit % row_tiles, _listed(job, routing, routing.pairs + first, count, offsets))


def _listed(job: Job, routing: Routing, pairs: Pointer, count: Value, offsets: Pointer) -> Tokens:
    x = job.operands.x
    for index in loop(count):
        offsets[index] = x.offset(pairs[index].to(i64) // routing.pairs_per_input, job.product.bits)
    return Tokens(count, x.data, offsets.__getitem__, lambda index: pairs[index].to(i64))


@Kernel
def expert_matvec(
    work: Work, operands: Operands, routing: Routing, others: Iterator[Source], *, product: Product, routed: bool
) -> None:
    """For one token. A unit is one tile of rows of one chosen expert."""
    x, sources, row_tiles = operands.x, product.epilogue.sources(others), operands.first.row_tiles
    for unit in work.units():
        pair = unit // row_tiles
        job = Job(product, operands, sources, work.thread, routing.expert(pair, routed))
        job.run(unit % row_tiles, _lone(x.data + x.offset(pair // routing.pairs_per_input, product.bits), pair))


def _lone(start: Pointer, pair: Value) -> Tokens:
    return Tokens(i64(1), start, lambda _: i64(0), lambda _: pair)
