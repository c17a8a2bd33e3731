"""The inner loops for weights that are floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ..dsl import (
    Index,
    Pointer,
    Variable,
    both_ways,
    f32,
    fma,
    loop,
    minimum,
    target,
)
from ..layout import BAND_VECTORS, Layout
from .tiles import Tile
from .unpack import load_floats

_TOKENS_TOGETHER = 6
"""As many as keep their sums in registers."""
_COLUMNS_PER_TURN = 8
"""For one token, the bands take turns."""


@dataclass(frozen=True)
class FloatProduct:
    layout: Layout

    def multiply(self, tile: Tile) -> None:
        for single in both_ways(tile.tokens.equals(1)):
            (self._one_token if single else self._any_tokens)(tile)

    def _one_token(self, tile: Tile) -> None:
        layout, lanes = self.layout, self.layout.lanes
        tile.clear(layout.band_rows)
        for first in loop(0, tile.x.width, _COLUMNS_PER_TURN):
            columns = first, minimum(first + _COLUMNS_PER_TURN, tile.x.width)
            for band in loop(tile.bands.number):
                sums = tile.sums + band * layout.band_rows
                running = [Variable((sums + row).load(lanes)) for row in range(0, layout.band_rows, lanes)]
                self._add_columns([running], [tile.band(band)], [tile.token(0)], columns)
                for n, total in enumerate(running):
                    sums[n * lanes] = total.value

    def _any_tokens(self, tile: Tile) -> None:
        layout, lanes = self.layout, self.layout.lanes
        together, height = target().registers // 16, _TOKENS_TOGETHER
        for first in loop(0, tile.bands.number, together):
            # The last band and the last token stand in for those that a ragged end lacks.
            bands = [minimum(first + n, tile.bands.number - 1) for n in range(together)]
            for top in loop(0, tile.tokens, height):
                tokens = [minimum(top + n, tile.tokens - 1) for n in range(height)]
                running = [[Variable(f32(0, lanes)) for _ in range(BAND_VECTORS * together)] for _ in tokens]
                rows = [tile.token(token) for token in tokens]
                self._add_columns(running, [tile.band(band) for band in bands], rows, (0, tile.x.width))
                for token, row in zip(tokens, running, strict=True):
                    for (band, vector), total in zip(product(bands, range(BAND_VECTORS)), row, strict=True):
                        tile.sums[(band * tile.tokens + token) * layout.band_rows + vector * lanes] = total.value

    def _add_columns(
        self,
        sums: Sequence[Sequence[Variable]],
        bands: Sequence[Pointer],
        tokens: Sequence[Pointer],
        columns: tuple[Index, Index],
    ) -> None:
        layout = self.layout
        vectors = range(0, layout.block_bytes, layout.block_bytes // BAND_VECTORS)
        for column in loop(*columns):
            starts = [band + column * layout.block_bytes for band in bands]
            for start in starts:
                (start + target().fetch_ahead).prefetch(layout.block_bytes)
            weights = [load_floats(start + at, layout.dtype, layout.lanes) for start in starts for at in vectors]
            for token, row in zip(tokens, sums, strict=True):
                activation = token.view(f32)[column]
                for running, weight in zip(row, weights, strict=True):
                    running.value = fma(weight, activation, running.value)
