"""Gets the codes of a packed format out of a band, in registers."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_

from ....formats.quants import TernaryCodes
from ..bit_fields import QUADS
from ..dsl import (
    UNSIGNED,
    Element,
    Index,
    OnUse,
    Pointer,
    Value,
    f32,
    fma,
    i32,
    look_up_shorts,
    look_up_words,
    permutes_shorts,
    table,
    u8,
    u16,
    u32,
)
from ..grids import FLAG, STASHED_BITS, Grid, tables_of
from ..layout import Layout

Items = Callable[[Pointer, Element], Value]
"""Loads a field's items for one vector of rows."""
Places = Callable[[int], Value]
"""Gives a slab's words, each of two quads, without their flags."""

_FLAGS = FLAG * 0x11111111
_STASH = 32 - STASHED_BITS


class GridSlab:
    def __init__(self, layout: Layout, grid: Grid, start: Pointer, items: Items) -> None:
        self._grid, self.word = grid, cache(self._word)
        words, extra, place = [], [], 0
        for size in layout.grid_item_bytes:
            field, start = items(start, UNSIGNED[size]).to(u32), start + size * layout.band_rows
            if size == 4:
                words.append(field)
            else:
                extra.append(field << place)
                place += 8 * size
        self._indices, self._signs = words[: grid.pairs // 2], words[-1]
        if grid.has_parity:
            extra.append(self._signs >> _STASH << sum(map(len, grid.items(0)[len(words) :])))
            parity = reduce(lambda bits, up: bits ^ bits << up, (4, 8, 16), self._signs)
            self._signs ^= parity & (1 << STASHED_BITS) - 1 << _STASH
        self._extra = reduce(or_, extra)
        half = grid.first_flag // 2
        self._high = (self._extra & (1 << half) - 1 | self._extra >> half << 16).view(u16)
        find = _by_permutes if permutes_shorts(len(tables_of(grid)[0])) else _by_loads
        self._places = find(grid, [self._bytes_of(word) for word in range(grid.pairs // 2)])

    def group_factors(self, groups: int) -> list[Value]:
        form, first = self._grid.form, self._grid.first_flag + self._grid.flags
        assert form.group_scales
        bits, (least, second, *_) = form.group_scales.bits, form.group_factors
        integers = [self._extra >> first + group * bits & (1 << bits) - 1 for group in range(groups)]
        return [fma(each.view(i32).to(f32), second - least, least) for each in integers]

    def _word(self, index: int) -> Value:
        """The codes of two quads."""
        grid, places = self._grid, self._places(index)
        if grid.codes.signs:
            return places | self._signs << 3 - index & _FLAGS
        flag = self._extra << 31 - grid.first_flag - index % grid.flags
        return places | (flag.view(i32) >> 31).view(u32) & _FLAGS

    def _bytes_of(self, word: int) -> tuple[Value, Value]:
        """The low and the high ones of two pairs of indices."""
        bits = self._grid.high_bits
        even, odd = (self._high >> pair * bits & (1 << bits) - 1 for pair in (2 * word, 2 * word + 1))
        return self._indices[word].view(u8), (even | odd << 8).view(u8)


def _by_loads(grid: Grid, indices: Sequence[tuple[Value, Value]]) -> Places:
    found = [look_up_words(tables_of(grid)[0], *each) for each in indices]
    if grid.run == 8:
        return found[0]
    return lambda word: found[word // 2](word % 2 * 2) | found[word // 2](word % 2 * 2 + 1) << 4


def _by_permutes(grid: Grid, indices: Sequence[tuple[Value, Value]]) -> Places:
    """An entry's upper half is folded into the bits that its lower one leaves free, which halves the table."""
    width = 16 // grid.run
    entries = [(entry | entry >> 16 - width) & 0xFFFF for entry in tables_of(grid)[0]]
    found = [look_up_shorts(entries, *each) for each in indices]

    @cache
    def of_pair(pair: int) -> Value:
        """Of two runs, the second's just above the first's."""
        folded = found[pair // 2](pair % 2).view(u32)
        # The first run's upper half changes places with the second's lower half.
        swapped = (folded ^ folded >> 16 - width) & {4: 0xF0F0, 2: 0xCCCC}[width]
        return folded ^ swapped ^ swapped << 16 - width

    return of_pair if grid.run == 4 else lambda word: of_pair(word // 2) >> word % 2 * 2 & 0x33333333


def ternary_quads(layout: Layout, codes: TernaryCodes, words: Pointer, slab: Index, items: Items) -> Sequence[Value]:
    """A quad's four digits have the same place in four neighbouring bytes, each of which is a fraction of 256."""
    offsets = table(i32, (byte * layout.band_rows for byte, _ in codes.digits[::4]))
    factors = table(u32, (3**earlier * 0x01000100 for _, earlier in codes.digits[::4]))

    def quad(index: Index) -> Value:
        shorts = items(words + offsets[index], u32).view(u16)
        # The earlier digits overflow. Times three, the next one is the upper half of a product.
        factor = factors[index].broadcast(layout.lanes).view(u16)
        even, odd = (shorts * factor).to(u32) * 3, ((shorts >> 8) * factor).to(u32) * (3 << 8)
        return ((even >> 16).to(u16) | (odd >> 16).to(u16) & 0xFF00).view(u8)

    return OnUse(QUADS, lambda index: quad(slab * QUADS + index))
