"""Each quant format, described once: where its integers lie in a block, and what turns them into weights.

    weight = scale · group_scale · (step · code - zero)  -  minimum · group_minimum

Back ends read these descriptions to repack and to multiply, so a new format needs no new kernel.
`BLOCK_FORMATS` hold each code in bits of its own. `PACKED_FORMATS` do not fit that mould, and must be expanded first.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph import dtypes
from ..graph.dtypes import DType
from ..graph.record import record


class Piece(NamedTuple):
    """Where some bits of one integer lie. In a `PackedFormat` they may run on into the next byte."""

    byte: int
    shift: int
    bits: int


@record
class Integers:
    """A block's worth of unsigned integers, each in pieces, lowest first. They stand for `step · value - zero`."""

    pieces: tuple[tuple[Piece, ...], ...]
    zero: int = 0
    flip: int = 0
    """Bits to invert on reading: 0x80 with a zero of 128 reads a signed byte."""
    step: Literal[1, 2] = 1

    @property
    def bits(self) -> int:
        return sum(piece.bits for piece in self.pieces[0])

    def __len__(self) -> int:
        return len(self.pieces)


@record
class Factor:
    """One float per block."""

    byte: int
    encoding: Literal["f16", "half_e8m0"] = "f16"

    @property
    def size(self) -> int:
        return 2 if self.encoding == "f16" else 1


@record
class BlockFormat:
    dtype: DType
    codes: Integers
    scale: Factor | None
    group_scales: Integers | None = None
    minimum: Factor | None = None
    minimum_is_added: bool = False
    group_minimums: Integers | None = None
    code_book: tuple[int, ...] | None = None
    """Maps each 4-bit code to a signed byte."""
    group_encoding: Literal["integer", "half_e4m3"] = "integer"
    """The second is half of an FP8 number, whose sign is ignored. The byte 0x7F is 0."""

    @property
    def factors(self) -> dict[str, Factor]:
        return {name: each for name, each in (("scale", self.scale), ("minimum", self.minimum)) if each}

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        return len(self.codes) // len(self.group_scales) if self.group_scales else len(self.codes)


Locate = Callable[[int], Piece]


def _plane(start: int, bits: int, span: int) -> Locate:
    """`span` bytes hold `span` integers in their lowest bits, the next `span` above them, and so on."""
    per_run = span * 8 // bits
    return lambda i: Piece(start + i // per_run * span + i % span, i % per_run // span * bits, bits)


def _integers(count: int, *planes: Locate, zero: int = 0) -> Integers:
    return Integers(tuple(tuple(plane(i) for plane in planes) for i in range(count)), zero)


def _signed_bytes(count: int, start: int) -> Integers:
    return Integers(tuple((Piece(start + i, 0, 8),) for i in range(count)), zero=128, flip=0x80)


def _six_bit_groups(start: int, minimums: bool) -> Integers:
    """Q4_K's and Q5_K's 12 bytes: four integers lie whole; four more have their top bits above those."""
    whole = start + 4 * minimums
    first = [(Piece(whole + i, 0, 4), Piece(whole + i, 4, 2)) for i in range(4)]
    last = [(Piece(start + 8 + i, 4 * minimums, 4), Piece(whole + i, 6, 2)) for i in range(4)]
    return Integers((*first, *last))


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_FORMATS = (
    BlockFormat(dtypes.Q8_0, _signed_bytes(32, 2), Factor(0)),
    BlockFormat(dtypes.Q4_0, _integers(32, _plane(2, 4, 16), zero=8), Factor(0)),
    BlockFormat(dtypes.Q4_1, _integers(32, _plane(4, 4, 16)), Factor(0), minimum=Factor(2), minimum_is_added=True),
    BlockFormat(dtypes.Q5_0, _integers(32, _plane(6, 4, 16), _plane(2, 1, 1), zero=16), Factor(0)),
    BlockFormat(
        dtypes.Q5_1,
        _integers(32, _plane(8, 4, 16), _plane(4, 1, 1)),
        Factor(0),
        minimum=Factor(2),
        minimum_is_added=True,
    ),
    BlockFormat(
        dtypes.Q2_K,
        _integers(256, _plane(16, 2, 32)),
        Factor(80),
        _integers(16, lambda i: Piece(i, 0, 4)),
        minimum=Factor(82),
        group_minimums=_integers(16, lambda i: Piece(i, 4, 4)),
    ),
    BlockFormat(
        dtypes.Q3_K,
        _integers(256, _plane(32, 2, 32), _plane(0, 1, 32), zero=4),
        Factor(108),
        _integers(16, _plane(96, 4, 8), _plane(104, 2, 4), zero=32),
    ),
    BlockFormat(
        dtypes.Q4_K,
        _integers(256, _plane(16, 4, 32)),
        Factor(0),
        _six_bit_groups(4, minimums=False),
        minimum=Factor(2),
        group_minimums=_six_bit_groups(4, minimums=True),
    ),
    BlockFormat(
        dtypes.Q5_K,
        _integers(256, _plane(48, 4, 32), _plane(16, 1, 32)),
        Factor(0),
        _six_bit_groups(4, minimums=False),
        minimum=Factor(2),
        group_minimums=_six_bit_groups(4, minimums=True),
    ),
    BlockFormat(
        dtypes.Q6_K, _integers(256, _plane(0, 4, 64), _plane(128, 2, 32), zero=32), Factor(208), _signed_bytes(16, 192)
    ),
    BlockFormat(dtypes.IQ4_NL, _integers(32, _plane(2, 4, 16)), Factor(0), code_book=_NON_LINEAR),
    BlockFormat(
        dtypes.IQ4_XS,
        _integers(256, _plane(8, 4, 16)),
        Factor(0),
        _integers(8, _plane(4, 4, 1), _plane(2, 2, 1), zero=32),
        code_book=_NON_LINEAR,
    ),
    BlockFormat(dtypes.MXFP4, _integers(32, _plane(1, 4, 16)), Factor(0, "half_e8m0"), code_book=_DOUBLED_E2M1),
    BlockFormat(dtypes.TQ2_0, _integers(256, _plane(0, 2, 32), zero=1), Factor(64)),
    BlockFormat(dtypes.Q2_0, _integers(64, _plane(2, 2, 1), zero=1), Factor(0)),
    BlockFormat(dtypes.Q1_0, replace(_integers(128, _plane(2, 1, 1), zero=1), step=2), Factor(0)),
    BlockFormat(
        dtypes.NVFP4,
        _integers(64, _plane(4, 4, 8)),
        None,
        _integers(4, _plane(0, 8, 1)),
        code_book=_DOUBLED_E2M1,
        group_encoding="half_e4m3",
    ),
)
BLOCK_FORMATS = {block_format.dtype: block_format for block_format in _FORMATS}


@record
class GridCodes:
    """Each index picks a run of four or eight codes from `grid_rows(grid)`."""

    grid: DType
    indices: Integers
    signs: Integers | None = None
    """Each negates some of eight codes, lowest bit first. If it has seven bits, the eighth makes their sum even."""


@record
class TernaryCodes:
    """A byte is a fraction of 256, and its digits in base 3 are the codes plus one."""

    digits: tuple[tuple[int, int], ...]
    """For each code: its byte, and how many digits come before it there."""


@record
class PackedFormat:
    """weight = scale · group_factors[group_scale] · code, where a code is a signed byte."""

    dtype: DType
    codes: GridCodes | TernaryCodes
    largest_code: int
    scale: tuple[Piece, ...]
    """The bits of an f16."""
    group_scales: Integers | None = None
    group_factors: tuple[float, ...] = ()


@cache
def grid_rows(grid: DType) -> NDArray[np.int8]:
    from gguf import quants

    definition = getattr(quants, grid.name.upper())
    definition.init_grid()
    rows = definition.grid[0, 0]
    if grid == dtypes.IQ1_S:  # counted in eighths, as the top bit of an index moves its row an eighth up or down
        rows = np.concatenate([8 * rows + 1, 8 * rows - 1])
    return np.asarray(rows, np.int8)


def _in_words(start: int, stride: int, per_word: int, bits: int, shift: int = 0, step: int | None = None) -> Locate:
    """Little-endian words, `stride` bytes apart. Each holds `per_word` integers from bit `shift` up, `step` apart."""

    def locate(i: int) -> Piece:
        bit = shift + i % per_word * (bits if step is None else step)
        return Piece(start + i // per_word * stride + bit // 8, bit % 8, bits)

    return locate


def _bytes(start: int) -> Locate:
    return _plane(start, 8, 1)


def _odd_multiples(count: int, unit: float) -> tuple[float, ...]:
    return tuple((2 * n + 1) * unit for n in range(count))


def _digits(start: int, span: int, count: int) -> list[tuple[int, int]]:
    return [(start + i, digit) for digit in range(count) for i in range(span)]


_LEADING_F16 = (Piece(0, 0, 16),)

_PACKED = (
    PackedFormat(
        dtypes.IQ1_S,
        GridCodes(dtypes.IQ1_S, _integers(32, _bytes(2), _in_words(34, 2, 4, 3), _in_words(34, 2, 4, 1, 15, step=0))),
        9,
        _LEADING_F16,
        _integers(8, _in_words(34, 2, 1, 3, shift=12)),
        _odd_multiples(8, 1 / 8),
    ),
    PackedFormat(
        dtypes.IQ1_M,
        GridCodes(dtypes.IQ1_S, _integers(32, _bytes(0), _plane(32, 4, 1))),
        9,
        tuple(Piece(byte, 4, 4) for byte in (49, 51, 53, 55)),
        _integers(16, _in_words(48, 2, 4, 3)),
        _odd_multiples(8, 1 / 8),
    ),
    PackedFormat(
        dtypes.IQ2_XXS,
        GridCodes(dtypes.IQ2_XXS, _integers(32, _in_words(2, 8, 4, 8)), _integers(32, _in_words(6, 8, 4, 7))),
        43,
        _LEADING_F16,
        _integers(8, _in_words(6, 8, 1, 4, shift=28)),
        _odd_multiples(16, 1 / 8),
    ),
    PackedFormat(
        dtypes.IQ2_XS,
        GridCodes(dtypes.IQ2_XS, _integers(32, _in_words(2, 2, 1, 9)), _integers(32, _in_words(2, 2, 1, 7, shift=9))),
        43,
        _LEADING_F16,
        _integers(16, _plane(66, 4, 1)),
        _odd_multiples(16, 1 / 8),
    ),
    PackedFormat(
        dtypes.IQ2_S,
        GridCodes(dtypes.IQ2_S, _integers(32, _bytes(2), _plane(66, 2, 1)), _integers(32, _bytes(34))),
        43,
        _LEADING_F16,
        _integers(16, _plane(74, 4, 1)),
        _odd_multiples(16, 1 / 8),
    ),
    PackedFormat(
        dtypes.IQ3_XXS,
        GridCodes(dtypes.IQ3_XXS, _integers(64, _bytes(2)), _integers(32, _in_words(66, 4, 4, 7))),
        62,
        _LEADING_F16,
        _integers(8, _in_words(66, 4, 1, 4, shift=28)),
        _odd_multiples(16, 1 / 4),
    ),
    PackedFormat(
        dtypes.IQ3_S,
        GridCodes(dtypes.IQ3_S, _integers(64, _bytes(2), _plane(66, 1, 1)), _integers(32, _bytes(74))),
        15,
        _LEADING_F16,
        _integers(8, _plane(106, 4, 1)),
        _odd_multiples(16, 1),
    ),
    PackedFormat(
        dtypes.TQ1_0,
        TernaryCodes((*_digits(0, 32, 5), *_digits(32, 16, 5), *_digits(48, 4, 4))),
        1,
        (Piece(52, 0, 16),),
    ),
)
PACKED_FORMATS = {packed_format.dtype: packed_format for packed_format in _PACKED}
