"""How weights lie on a card. Floats stay as they are. A quantized tensor is split into planes, for aligned, wide loads.

A slab is 32 columns of one row, and a quad is four of them. A plane of b bits has b words for each slab: quad q lies
in word q % b, one column to a byte, shifted by q // b * b. Indices into a code book lie in plain order instead, as
the selectors of a byte permutation. Two more planes hold each block's factors, and each slab's group scales and
minimums. Repacking only moves bits, so one table describes it, in both directions.
"""

from dataclasses import replace
from functools import cache, lru_cache
from math import prod

import numpy as np

from ...formats.quants import BLOCK_FORMATS, PACKED_FORMATS, BlockFormat, Integers
from ...graph.dtypes import DType
from ...graph.record import record
from ...graph.types import TensorType
from .packed import Packing, packing_of

SLAB = 32
PIECE_BYTES = 2 << 20
"""Transfers go in pieces of at most this size, so that the host fills one while the card takes another."""
_PLANE_ALIGNMENT = 128


@record
class Layout:
    """Kernels are specialised to it. Places count bytes from the tensor's start."""

    rows: int
    """Of one matrix of a stack."""
    columns: int
    nbytes: int
    stride: int = 0
    """Between rows of floats."""
    bits: int = 0
    """Of a code; 0 for floats."""
    at8: int = 0
    at4: int = 0
    at2: int = 0
    at1: int = 0
    at_factors: int = 0
    at_groups: int = 0
    signed: bool = False
    """Whether the codes are signed bytes, once they are looked up."""
    zero: int = 0
    step: int = 1
    book: bool = False
    book0: int = 0
    book1: int = 0
    book2: int = 0
    book3: int = 0
    block_slabs: int = 1
    scale_encoding: str = "f16"
    """Of a block's scale, or of its groups' if it has none."""
    factor_bytes: int = 0
    minimum_sign: int = 0
    halves: bool = False
    """Whether each half of a slab has a scale of its own."""
    group_bytes: int = 0
    group_bits: int = 0
    group_zero: int = 0
    group_minimums: bool = False
    packing: Packing | None = None
    at_tables: int = 0


Bit = tuple[str, int, int]
"""A field of the block format, which of its integers, and which bit of that."""


def has_layout(dtype: DType) -> bool:
    return not dtype.quantized or dtype in BLOCK_FORMATS or dtype in PACKED_FORMATS


@cache
def planes_of(dtype: DType) -> dict[str, list[Bit | None]]:
    """What each bit of one block's share of each plane holds, lowest first."""
    form = BLOCK_FORMATS[dtype]
    slabs, lowest = range(dtype.block_values // SLAB), 0
    planes: dict[str, list[Bit | None]] = {}
    for bits in (8, 4, 2, 1):
        if form.codes.bits & bits:
            planes[f"at{bits}"] = [
                ("codes", slab * SLAB + 4 * (word + bit // bits * bits) + byte, lowest + bit % bits)
                for slab in slabs
                for word, byte, bit in np.ndindex(bits, 4, 8)
            ]
            lowest += bits
    if form.code_book:
        planes["at4"] = [("codes", column, bit) for column in range(dtype.block_values) for bit in range(4)]
    planes["at_factors"] = [(name, 0, bit) for name, factor in form.factors.items() for bit in range(8 * factor.size)]
    if form.group_scales:
        fields = [(name, integers) for name in ("group_scales", "group_minimums") if (integers := getattr(form, name))]
        groups: list[Bit | None] = [
            (name, group, bit) if bit < integers.bits else None
            for group in range(len(form.group_scales))
            for name, integers in fields
            for bit in range(_group_bits(form))
        ]
        if _group_bits(form) == 6:  # a slab's twelve bits are a byte, and a nibble that follows the block's factors
            planes["at_factors"] += [None] * (32 - len(planes["at_factors"]))
            planes["at_factors"] += [bit for place, bit in enumerate(groups) if place % 12 >= 8]
            groups = [bit for place, bit in enumerate(groups) if place % 12 < 8]
        planes["at_groups"] = groups
    return planes


def cache_planes(kind: TensorType) -> list[int]:
    """Their bytes. A quantized cache keeps all its codes first, and its f16 scales after them."""
    if not kind.dtype.quantized:
        return [kind.nbytes]
    scales = 2 * prod(kind.bounds) // kind.dtype.block_values
    return [kind.nbytes - scales, scales]


def _group_bits(form: BlockFormat) -> int:
    paired = form.group < SLAB or form.group_minimums is not None
    return form.group_scales.bits if form.group_scales and paired else 8


def stays_signed(name: str, integers: Integers) -> bool:
    """Codes that are signed bytes stay so, as dp4a takes them. All else is stored unsigned."""
    return name == "codes" and integers.bits == 8


@lru_cache(maxsize=1024)
def layout_of(kind: TensorType) -> Layout:
    dtype, (*_, rows, columns) = kind.dtype, (1, *kind.bounds)
    if not dtype.quantized:
        return Layout(rows, columns, kind.nbytes, stride=columns)
    slabs = dtype.block_values // SLAB
    if dtype in PACKED_FORMATS:
        (packing, tables), at_tables = packing_of(dtype), -(-kind.nbytes // 16) * 16
        expanded = Layout(rows, columns, at_tables + len(tables), bits=8, signed=True, block_slabs=slabs, halves=True)
        return replace(expanded, scale_encoding="f32", packing=packing, at_tables=at_tables)
    form, planes, blocks = BLOCK_FORMATS[dtype], planes_of(dtype), prod(kind.bounds) // dtype.block_values
    places, end = {}, 0
    for name, bits in planes.items():
        places[name] = -(-end // _PLANE_ALIGNMENT) * _PLANE_ALIGNMENT
        end = places[name] + blocks * len(bits) // 8
    book = np.array(form.code_book or [0] * 16, np.int8).view(np.int32).tolist()
    signed = bool(form.code_book) or stays_signed("codes", form.codes)
    return Layout(
        rows,
        columns,
        -(-end // 16) * 16,
        bits=form.codes.bits,
        at8=places.get("at8", 0),
        at4=places.get("at4", 0),
        at2=places.get("at2", 0),
        at1=places.get("at1", 0),
        at_factors=places["at_factors"],
        at_groups=places.get("at_groups", 0),
        signed=signed,
        zero=0 if signed else form.codes.zero,
        step=form.codes.step,
        book=bool(form.code_book),
        book0=book[0],
        book1=book[1],
        book2=book[2],
        book3=book[3],
        block_slabs=slabs,
        scale_encoding=form.scale.encoding if form.scale else form.group_encoding,
        factor_bytes=len(planes["at_factors"]) // 8,
        minimum_sign=0 if form.minimum is None else -1 if form.minimum_is_added else 1,
        halves=form.group < SLAB,
        group_bytes=len(planes.get("at_groups", ())) // 8 // slabs,
        group_bits=_group_bits(form),
        group_zero=form.group_scales.zero if form.group_scales else 0,
        group_minimums=form.group_minimums is not None,
    )
