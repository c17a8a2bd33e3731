"""The inner loops for weights that are floats."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from ....graph.dtypes import BF16, F8_E4M3, F32
from ....graph.record import record
from ..dsl import (
    Index,
    Pointer,
    Value,
    Variable,
    both_ways,
    f32,
    fma,
    i64,
    join,
    loop,
    minimum,
    select,
    stack,
    target,
    u8,
    u32,
)
from ..layout import BAND_VECTORS, Layout
from .tiles import MOST_BANDS, Tile, tile_fetch_ahead
from .unpack import E4M3_FACTOR, load_floats, load_small_e4m3

_TOKENS_TOGETHER, _LAST_TOKENS = 6, 4
"""As many as keep their sums in registers, and fewer for a ragged end, such as that of a whole tile."""
_ACTIVATIONS_AHEAD = 64
_PANEL_WEIGHTS = 2048
"""Of each band. FP8 is widened this many at a time, for all the tokens of a tile."""


@record
class FloatProduct:
    layout: Layout

    def multiply(self, tile: Tile) -> None:
        for single in both_ways(tile.tokens.equals(1)):
            (self._one_token if single else self._any_tokens)(tile)
        dtype, rows = self.layout.dtype, self.layout.band_rows
        if dtype in (F8_E4M3, BF16):  # undo what made `_column` cheap
            for index in loop(tile.bands.number * tile.tokens):
                sums = (tile.sums + index * rows).load(rows)
                in_order = (row // 2 + row % 2 * self.layout.lanes for row in range(rows))
                tile.sums[index * rows] = sums.shuffle(in_order) if dtype == BF16 else sums * E4M3_FACTOR

    def _one_token(self, tile: Tile) -> None:
        """The bands go side by side. The last stands in for those that are lacking."""
        lanes, bands = self.layout.lanes, [tile.band(minimum(tile.bands.number - 1, n)) for n in range(MOST_BANDS)]
        running = [Variable(f32(0, lanes)) for _ in range(MOST_BANDS * BAND_VECTORS)]
        for column in loop(tile.x.width):
            self._add_column([running], bands, [tile.token(0)], column)
        for n, total in enumerate(running):
            tile.sums[n * lanes] = total.value

    def _any_tokens(self, tile: Tile) -> None:
        layout, together = self.layout, target().registers // 16
        if layout.dtype == F8_E4M3:
            tile.clear(layout.band_rows)
        for first in loop(0, tile.bands.number, together):
            # The last band and the last token stand in for those that a ragged end lacks.
            bands = [minimum(first + n, tile.bands.number - 1) for n in range(together)]
            if layout.dtype == F8_E4M3:
                self._through_panels(tile, bands)
            else:
                self._add_tokens(tile, bands, [tile.band(band) for band in bands], None)

    def _through_panels(self, tile: Tile, bands: Sequence[Value]) -> None:
        """Widening takes as long as six tokens' products, and the registers that their sums need."""
        layout, wide = self.layout, replace(self.layout, dtype=F32)
        width, panels = _PANEL_WEIGHTS // layout.band_rows, [stack(f32, _PANEL_WEIGHTS) for _ in bands]
        ahead = tile_fetch_ahead()
        for first in loop(0, tile.x.width, width):
            stop = minimum(first + width, tile.x.width)
            for column in loop(first, stop):
                for band, panel in zip(bands, panels, strict=True):
                    panel[(column - first) * layout.band_rows] = join(self._column(tile.band(band), column, ahead))
            starts = [panel.view(u8) + -first * wide.block_bytes for panel in panels]
            FloatProduct(wide)._add_tokens(tile, bands, starts, (first, stop))

    def _add_tokens(
        self, tile: Tile, bands: Sequence[Value], starts: Sequence[Pointer], columns: tuple[Index, Index] | None
    ) -> None:
        """Some columns are added to the sums so far. All of them replace the sums."""
        layout, lanes = self.layout, self.layout.lanes

        def sums_of(token: Value) -> list[Pointer]:
            places = product(bands, range(0, layout.band_rows, lanes))
            return [tile.sums + ((band * tile.tokens + token) * layout.band_rows + row) for band, row in places]

        ragged = tile.tokens % _TOKENS_TOGETHER
        whole = tile.tokens - select(ragged > _LAST_TOKENS, 0, ragged)
        for first, stop, count in ((i64(0), whole, _TOKENS_TOGETHER), (whole, tile.tokens, _LAST_TOKENS)):
            for top in loop(first, stop, count):
                tokens = [minimum(top + n, tile.tokens - 1) for n in range(count)]
                running = [
                    [Variable(at.load(lanes) if columns else f32(0, lanes)) for at in sums_of(t)] for t in tokens
                ]
                rows = [tile.token(token) for token in tokens]
                for column in loop(*(columns or (0, tile.x.width))):
                    if len(bands) > 1:  # a turn is then long enough to fetch the tokens too, one after another
                        fetched = tile.token(minimum(top + column % 8, tokens[-1])).view(f32)
                        (fetched + (column + _ACTIVATIONS_AHEAD)).prefetch()
                    self._add_column(running, starts, rows, column)
                for token, row in zip(tokens, running, strict=True):
                    for at, total in zip(sums_of(token), row, strict=True):
                        at.store(total.value)

    def _add_column(
        self, sums: Sequence[Sequence[Variable]], bands: Sequence[Pointer], tokens: Sequence[Pointer], column: Value
    ) -> None:
        ahead = tile_fetch_ahead() if len(tokens) > 1 else target().fetch_ahead
        weights = [vector for band in bands for vector in self._column(band, column, ahead)]
        for token, row in zip(tokens, sums, strict=True):
            activation = token.view(f32)[column]
            for running, weight in zip(row, weights, strict=True):
                running.value = fma(weight, activation, running.value)

    def _column(self, band: Pointer, column: Value, ahead: int) -> list[Value]:
        layout, start = self.layout, band + column * self.layout.block_bytes
        (start + ahead).prefetch(layout.block_bytes)
        if layout.dtype == F8_E4M3:  # as 16-bit integers, the whole column fits one register
            return load_small_e4m3(start, layout.band_rows).parts(layout.lanes)
        if layout.dtype == BF16:  # the even rows and the odd ones, which takes no shuffle
            pairs = start.view(u32).load(layout.lanes)
            return [(pairs << 16).view(f32), (pairs & 0xFFFF0000).view(f32)]
        vectors = range(0, layout.block_bytes, layout.block_bytes // BAND_VECTORS)
        return [load_floats(start + at, layout.dtype, layout.lanes) for at in vectors]
