"""The inner loops for quantized weights and rounded activations."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ....graph.record import record
from ..bit_fields import QUADS, SLAB
from ..dsl import (
    Dot,
    Index,
    OnUse,
    Pointer,
    Value,
    both_ways,
    broadcast_item,
    byte_dot,
    even_and_odd,
    f32,
    fma,
    i8,
    i16,
    i32,
    i64,
    loop,
    minimum,
    select,
    short_dot,
    stack,
    target,
    u8,
    wants_signed_bytes,
)
from ..dsl.memory import CACHE_LINE
from ..layout import BAND_VECTORS, Layout
from .activations import FACTS, FIRST_HALF_START, SCALE, START, SUM, ZERO, code_bytes
from .tiles import MOST_BANDS, Tile, tile_fetch_ahead
from .unpack import Block, Slab, code_range

_TOKENS_TOGETHER = (4, 2, 1)
"""As many as keep their sums in registers, and then fewer for a ragged end."""
_STREAMS_AHEAD = 2048
"""In bytes, for each of several bands that a few tokens read side by side."""


class _Token(NamedTuple):
    """A slab of activations. Each word of its codes, and each of its facts, fills a vector."""

    words: Sequence[Value]
    facts: Sequence[Value]

    def start(self, group: int, groups: int, zero: int) -> Value:
        """Minus `zero` times the sum of a group's codes. A dot that starts there spares the multipliers a step."""
        start = self.facts[START if groups == 1 else FIRST_HALF_START].view(i32)
        return (self.facts[START].view(i32) - start if group else start) >> (ZERO // zero).bit_length() - 1

    def sum(self, group: int, groups: int) -> Value:
        if groups == 1:
            return self.facts[SUM]
        minus_first = self.start(0, groups, 1).to(f32)
        return self.facts[SUM] + minus_first if group else -minus_first


@record
class IntegerProduct:
    layout: Layout
    bits: int

    def multiply(self, tile: Tile) -> None:
        one_token = self._one_token_of_packed if self.layout.packed else self._one_token
        for streams in both_ways(tile.tokens.equals(1) & (tile.bands.number >= MOST_BANDS - 1)):
            (one_token if streams else self._any_tokens)(tile)

    def _one_token(self, tile: Tile) -> None:
        """The last band stands in for one that is lacking."""
        layout = self.layout
        bands = [tile.band(minimum(tile.bands.number - 1, band)) for band in range(MOST_BANDS)]
        tile.sums.store(f32(0, MOST_BANDS * layout.band_rows))
        for column in loop(tile.x.width // SLAB):
            token, (block, slab, read) = self._token(tile, 0, column), self._place(column)
            if self.bits == 8 or target().registers >= 32:
                token = _Token(list(token.words), list(token.facts))  # they stay in registers for all the bands
            # Fetching goes fastest at an even pace, and with the bands taking turns line by line.
            lines = [
                start + read + (line + target().fetch_ahead)
                for line in range(0, self._slab_share, CACHE_LINE)
                for start in bands
            ]
            count = MOST_BANDS * BAND_VECTORS
            for index, (band, vector) in enumerate(product(bands, range(BAND_VECTORS))):
                weights = self._slab(band + block, slab, vector)
                for line in lines[index * len(lines) // count : (index + 1) * len(lines) // count]:
                    line.prefetch()
                self._accumulate([weights], [token], tile.sums + index * layout.lanes)

    def _one_token_of_packed(self, tile: Tile) -> None:
        """Unpacking is the limit, and is fastest in short code. The last band stands in for one that is lacking."""
        rows = self.layout.band_rows
        tile.sums.store(f32(0, MOST_BANDS * rows))
        for column in loop(tile.x.width // SLAB):
            token, (block, slab, read) = self._token(tile, 0, column), self._place(column)
            for first in loop(0, MOST_BANDS, 2):
                bands = [tile.band(first), tile.band(minimum(tile.bands.number - 1, first + 1))]
                for start in bands:
                    (start + read + target().fetch_ahead).prefetch(self._slab_share)
                # All look-ups begin before the first is needed.
                slabs = [[self._slab(start + block, slab, vector) for vector in range(BAND_VECTORS)] for start in bands]
                for n, vectors in enumerate(slabs):
                    self._accumulate(vectors, [token], tile.sums + (first + n) * rows)

    def _any_tokens(self, tile: Tile) -> None:
        """Each slab is unpacked once for the whole tile."""
        rows = self.layout.band_rows
        tile.clear(rows)
        stops = [tile.tokens - tile.tokens % count for count in _TOKENS_TOGETHER]
        for column, start, sums, ahead in self._in_reading_order(tile):
            block, slab, read = self._place(column)
            (start + read + ahead).prefetch(self._slab_share)
            vectors = self._unpacked(start + block, slab)
            for first, stop, count in zip((i64(0), *stops), stops, _TOKENS_TOGETHER, strict=False):
                for top in loop(first, stop, count):
                    # An expert's tokens lie apart, and so do the slabs of a few: the processor sees no stream in them.
                    for n in range(count):
                        (tile.token(top + n) + (column + 1) * tile.x.stride).prefetch()
                    tokens = [self._token(tile, top + n, column) for n in range(count)]
                    self._accumulate(vectors, tokens, sums + top * rows)

    def _in_reading_order(self, tile: Tile) -> Iterator[tuple[Value, Pointer, Pointer, Index]]:
        """Loops over the slabs. Gives each one's column, its band, that band's sums, and how far to fetch ahead."""

        def of_band(band: Value) -> tuple[Pointer, Pointer]:
            return tile.band(band), tile.sums + band * tile.tokens * self.layout.band_rows

        if target().streaming_tokens == 1:
            for start, sums in map(of_band, loop(tile.bands.number)):
                for column in loop(tile.x.width // SLAB):
                    yield column, start, sums, tile_fetch_ahead()
            return
        few = tile.tokens <= target().streaming_tokens
        together, ahead = select(few, tile.bands.number, 1), select(few, i64(_STREAMS_AHEAD), tile_fetch_ahead())
        for first in loop(0, tile.bands.number, together):
            for column in loop(tile.x.width // SLAB):
                for band in loop(first, first + together):
                    yield column, *of_band(band), ahead

    def _token(self, tile: Tile, index: Index, column: Value) -> _Token:
        slab = tile.token(index) + column * tile.x.stride
        words, facts = slab.view(i32), (slab + code_bytes(self.bits)).view(f32)
        return _Token(
            OnUse(QUADS * self.bits // 8, lambda n: broadcast_item(words, n).view(i8 if self.bits == 8 else i16)),
            OnUse(FACTS, lambda n: broadcast_item(facts, n)),
        )

    def _place(self, column: Value) -> tuple[Value, Value, Value]:
        """For a column of slabs: its block's offset in a band, its number in the block, and the bytes before it."""
        block, slab = column // self.layout.slabs * self.layout.block_bytes, column % self.layout.slabs
        return block, slab, block + slab * self._slab_share

    @property
    def _slab_share(self) -> int:
        """A block's bytes for each of its slabs."""
        return -(-self.layout.block_bytes // self.layout.slabs)

    def _slab(self, block: Pointer, index: Value, vector: Index) -> Slab:
        slab = Block(self.layout, block, vector, signed=self._signed).slab(index)
        if self.bits == 8:
            return slab
        return slab._replace(quads=[half for quad in slab.quads for half in even_and_odd(quad)])

    def _unpacked(self, block: Pointer, slab: Value) -> list[Slab]:
        """A slab of the whole band: in registers, if they have room for it beside the sums."""
        if target().registers >= 32 and self.bits == 8:
            return [Slab(*map(list, self._slab(block, slab, vector))) for vector in range(BAND_VECTORS)]
        width = 4 * self.layout.lanes
        room = (QUADS * self.bits // 8 + 4) * width
        waiting = stack(u8, BAND_VECTORS * room)
        for vector in loop(BAND_VECTORS):
            quads, scales, offsets = map(list, self._slab(block, slab, vector))
            for place, value in enumerate((*quads, *scales, *offsets)):
                (waiting + (vector * room + place * width)).view(value.element).store(value)

        def reloaded(vector: int, first: int, like: Sequence[Value]) -> OnUse:
            start = waiting + (vector * room + first * width)
            return OnUse(len(like), lambda n: (start + n * width).view(like[n].element).load(like[n].lanes))

        parts = [(0, quads), (len(quads), scales), (len(quads) + len(scales), offsets)]
        return [Slab(*(reloaded(vector, *part) for part in parts)) for vector in range(BAND_VECTORS)]

    def _accumulate(self, vectors: Sequence[Slab], tokens: Sequence[_Token], sums: Pointer) -> None:
        lanes = self.layout.lanes
        for index, (token, products) in enumerate(zip(tokens, self._products(vectors, tokens), strict=True)):
            scale = token.facts[SCALE]
            for vector, share in enumerate(products):
                own = sums + (index * self.layout.band_rows + vector * lanes)
                own.store(fma(share, scale, own.load(lanes)))

    def _products(self, vectors: Sequence[Slab], tokens: Sequence[_Token]) -> list[list[Value]]:
        """One slab's share of each output, [token, vector], before the activations' scale."""
        groups, zero = len(vectors[0].scales), 0 if self._signed else code_range(self.layout)[0]
        per_group = len(vectors[0].quads) // groups
        products: dict[tuple[int, int], Value] = {}
        for group in range(groups):
            starts = [token.start(group, groups, zero) if zero else None for token in tokens]
            dots = self._dots(vectors, tokens, range(group * per_group, (group + 1) * per_group), starts)
            for t, token in enumerate(tokens):
                for v, weights in enumerate(vectors):
                    dot, scale = dots[t][v].total().to(f32), weights.scales[group]
                    products[t, v] = fma(dot, scale, products[t, v]) if group else dot * scale
                    if weights.offsets:
                        products[t, v] = fma(weights.offsets[group], token.sum(group, groups), products[t, v])
        return [[products[t, v] for v in range(len(vectors))] for t in range(len(tokens))]

    def _dots(
        self, vectors: Sequence[Slab], tokens: Sequence[_Token], words: range, starts: Sequence[Value | None]
    ) -> list[list[Dot]]:
        """Word by word, so that each vector of weights is loaded once for all the tokens."""
        dots = [[self._dot(start) for _ in vectors] for start in starts]
        for word in words:
            weights = [vector.quads[word] for vector in vectors]
            for token, row in zip(tokens, dots, strict=True):
                codes = token.words[word]
                for dot, weight in zip(row, weights, strict=True):
                    dot.add(weight, codes)
        return dots

    def _dot(self, start: Value | None) -> Dot:
        return byte_dot(code_range(self.layout)[1], start, signed=self._signed) if self.bits == 8 else short_dot(start)

    @property
    def _signed(self) -> bool:
        return self.bits == 8 and wants_signed_bytes() and code_range(self.layout)[1] > 127
