"""How matrices lie in memory: in bands of rows, interleaved so that each vector lane is one output row.

No kernel then needs a sum across lanes, and an output's summation order is the same whatever the tile.

A band is two vectors of rows high. Each of its fields has an item for every row, and the fields lie in the order in
which they are read. A float band has a field for each column. A quantized band has, for each block of its format:
the block's factors; then for each slab of 32 columns, its groups' integers and its codes. An item of codes is a
word whose bytes hold four consecutive columns (a quad), and further quads in their higher bits.

A packed format keeps its size too. After its scale come the slabs of a grid (see `grids.py`), or the words of
ternary digits in the file's order.
"""

from functools import cache

from ...formats.quants import BLOCK_FORMATS, PACKED_FORMATS, BlockFormat, Factor, GridCodes, PackedFormat, TernaryCodes
from ...graph.dtypes import F8_E4M3, FLOATS, DType
from ...graph.lazy import lazy
from ...graph.record import record
from .bit_fields import SLAB
from .grids import Grid

BAND_VECTORS = 2


def has_layout(dtype: DType) -> bool:
    return dtype in (*FLOATS, F8_E4M3) or dtype in BLOCK_FORMATS or dtype in PACKED_FORMATS


@record
class Layout:
    dtype: DType
    lanes: int

    @lazy
    def band_rows(self) -> int:
        """Matrices are padded to whole bands."""
        return BAND_VECTORS * self.lanes

    def bands(self, rows: int) -> int:
        return -(-rows // self.band_rows)

    @lazy
    def block_bytes(self) -> int:
        """Of one band, for one block of the format. A float format's block is one column."""
        if not self.dtype.quantized:
            return self.band_rows * self.dtype.block_bytes
        return self.slab_offset(self.slabs) + 4 * self.band_rows * self.ternary_words

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return self.bands(rows) * (columns // self.dtype.block_values) * self.block_bytes

    @lazy
    def format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.dtype]

    @lazy
    def packed(self) -> PackedFormat | None:
        return PACKED_FORMATS.get(self.dtype)

    @lazy
    def grid(self) -> Grid | None:
        form = self.packed
        return Grid(form, form.codes) if form and isinstance(form.codes, GridCodes) else None

    @lazy
    def grid_item_bytes(self) -> tuple[int, ...]:
        """For each field of a slab."""
        return tuple(-(-len(bits) // 8) for bits in self.grid.items(0)) if self.grid else ()

    @lazy
    def ternary_words(self) -> int:
        codes = self.packed.codes if self.packed else None
        return max(codes.digits)[0] // 4 + 1 if isinstance(codes, TernaryCodes) else 0

    @lazy
    def slabs(self) -> int:
        return self.dtype.block_values // SLAB

    @lazy
    def factors(self) -> list[tuple[Factor, int]]:
        """The block's scale and minimum, where it has them, each with its offset in the block."""
        factors = list(self.format.factors.values())
        return [(factor, n * factors[0].size * self.band_rows) for n, factor in enumerate(factors)]

    def slab_offset(self, slab: int) -> int:
        factors = 2 if self.packed else sum(factor.size for factor, _ in self.factors)
        return factors * self.band_rows + slab * self.slab_bytes

    @lazy
    def slab_bytes(self) -> int:
        if self.packed:
            return sum(self.grid_item_bytes) * self.band_rows
        return self.word_offset(self.format.codes.bits)

    def word_offset(self, field: int) -> int:
        """Where, in its slab, a field of 32-bit items lies."""
        return self.group_offset(self.slab_groups) + field * 4 * self.band_rows

    @lazy
    def slab_groups(self) -> int:
        scales = (self.packed or self.format).group_scales
        return len(scales) // self.slabs if scales else 1

    def group_offset(self, group: int) -> int:
        """Where, in its slab, the field of a group's scales lies. That of its minimums follows, if it is apart."""
        fields = bool(self.format.group_scales) + (bool(self.format.group_minimums) and not self.nibble_groups)
        return group * fields * self.band_rows

    @lazy
    def nibble_groups(self) -> bool:
        """Whether a group's scale and minimum share a byte. Otherwise each is one signed byte."""
        return self.format.group_minimums is not None and self.format.group_minimums.bits == 4


@cache
def layout_of(dtype: DType, lanes: int) -> Layout:
    """One that remembers its sizes from node to node."""
    return Layout(dtype, lanes)
