"""How a slab of a grid format (IQ1, IQ2, IQ3) lies in a band, at about its size in the file.

Looking its indices up gives codes of four bits, as IQ4_NL stores them: the place of a weight's size among the few
that the grid has, and a flag above that. A flag is a sign, or in IQ1 the direction in which a run is moved.

A slab holds words of the indices' low bytes, a word of signs, and then its extra bits: the rest of the indices,
IQ1's flags, and the groups' scales. Signs that come in sevens leave room in their word for the last four extra bits.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...formats.quants import GridCodes, Integers, PackedFormat, grid_rows
from ...graph.record import record
from .bit_fields import QUADS, SLAB, Bits, bits_of

FLAG = 8
STASHED_BITS = 4


@record
class Grid:
    form: PackedFormat
    codes: GridCodes

    @property
    def run(self) -> int:
        """The weights that an index stands for."""
        return self.form.dtype.block_values // len(self.codes.indices)

    @property
    def pairs(self) -> int:
        """In a slab. Two neighbouring runs share a word of indices, or of what permutes find for them."""
        return SLAB // self.run // 2

    @property
    def high_bits(self) -> int:
        """Of an index, beyond its low byte and without a flag."""
        return self.codes.indices.bits - 8 - (self.codes.signs is None)

    @property
    def has_parity(self) -> bool:
        return self.codes.signs is not None and self.codes.signs.bits < 8

    @property
    def first_flag(self) -> int:
        """Among the extra bits."""
        return 2 * self.pairs * self.high_bits

    @property
    def flags(self) -> int:
        """IQ1_S has one for all the runs of a slab."""
        return len(self._flags(0))

    def items(self, slab: int) -> list[Bits]:
        """What each row has in the slab's fields."""
        indices, extra = self._of_slab(self.codes.indices, slab), self._extra(slab)
        words = [[bit for n in (0, 2, 1, 3) for bit in indices[first + n][:8]] for first in range(0, len(indices), 4)]
        if self.codes.signs:
            runs = self._of_slab(self.codes.signs, slab)
            if self.has_parity:
                runs = [[*signs, bit] for signs, bit in zip(runs, extra[-STASHED_BITS:], strict=True)]
                del extra[-STASHED_BITS:]
            words.append([signs[column + half] for column in range(4) for half in (0, 4) for signs in runs])
        return [*words, *(extra[first : first + 16] for first in range(0, len(extra), 16))]

    def _extra(self, slab: int) -> list[int]:
        assert self.form.group_scales
        indices = self._of_slab(self.codes.indices, slab)
        high = [bit for index in (*indices[::2], *indices[1::2]) for bit in index[8 : 8 + self.high_bits]]
        return [*high, *self._flags(slab), *(bit for own in self._of_slab(self.form.group_scales, slab) for bit in own)]

    def _flags(self, slab: int) -> list[int]:
        tops = (index[-1] for index in self._of_slab(self.codes.indices, slab))
        return [] if self.codes.signs else list(dict.fromkeys(tops))

    def _of_slab(self, integers: Integers, slab: int) -> list[list[int]]:
        count = len(integers) * SLAB // self.form.dtype.block_values
        return [bits_of(pieces) for pieces in integers.pieces[slab * count : (slab + 1) * count]]


@cache
def tables_of(grid: Grid) -> tuple[Sequence[int], Sequence[int]]:
    """For each index, the word of its run's quads, without flags; and for each code, its weight."""
    rows = grid_rows(grid.codes.grid)
    plain, flagged = (rows, -rows) if grid.codes.signs else np.split(rows, 2)
    places = np.searchsorted(np.unique(plain), plain)
    book = np.zeros(2 * FLAG, int)
    book[places], book[places + FLAG] = plain, flagged
    quads, columns = np.divmod(np.arange(grid.run), 4)
    return (places << 8 * columns + 32 // QUADS * quads).sum(-1).tolist(), book.tolist()
