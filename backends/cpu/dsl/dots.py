"""Integer dot products, taken one pair of vectors at a time, so that a kernel can interleave many of them.

Each i32 lane of the total sums the products of the bytes, or the shorts, that lie in that lane.
"""

from collections.abc import Sequence
from typing import Protocol

from ..isa import ARM
from . import primitives
from .function import target
from .values import Value, i8, i16, i32, select, u16


class Dot(Protocol):
    def add(self, weights: Value, activations: Value) -> None: ...

    def total(self) -> Value: ...


def wants_signed_bytes() -> bool:
    """Whether weights that span a whole byte must come as i8, since no instruction takes them as u8."""
    return target().dot in ("maddubs", "sdot")


def byte_dot(largest: int, start: Value | None = None, *, signed: bool = False) -> Dot:
    """For i8 activations, and weights that are u8 up to `largest`, or i8. The total begins at `start`."""
    assert signed or largest <= 127 or not wants_signed_bytes()
    match target().dot:
        case "vnni" | "sdot":
            return _FourAtOnce(start)
        case "maddubs":
            return _SignMoved(128, start) if signed else _InPairs(largest, start)
    return _Widened(start)


def short_dot(start: Value | None = None) -> Dot:
    return _LongMultiplies(start) if target().architecture == ARM else _Shorts(start)


def dot_bytes(weights: Sequence[Value], activations: Sequence[Value], largest: int) -> Value:
    dot = byte_dot(largest)
    for pair in zip(weights, activations, strict=True):
        dot.add(*pair)
    return dot.total()


def even_and_odd(vector: Value) -> tuple[Value, Value]:
    """A vector of bytes as two of i16, each byte staying in its 32-bit lane."""
    shorts = vector.view(i16 if vector.element == i8 else u16)
    return (shorts << 8 >> 8).view(i16), (shorts >> 8).view(i16)


class _FourAtOnce:
    def __init__(self, start: Value | None) -> None:
        self._sums = i32(0, target().lanes) if start is None else start

    def add(self, weights: Value, activations: Value) -> None:
        self._sums = primitives.add_byte_quads(self._sums, weights, activations)

    def total(self) -> Value:
        return self._sums


class _Shorts(_FourAtOnce):
    def add(self, weights: Value, activations: Value) -> None:
        self._sums = primitives.settled(primitives.add_short_pairs(self._sums, weights, activations))


class _Widened(_Shorts):
    def add(self, weights: Value, activations: Value) -> None:
        for halves in zip(even_and_odd(weights), even_and_odd(activations), strict=True):
            super().add(*halves)


class _LongMultiplies:
    """These become Arm's smlal and smlal2. Neighbours are added once, at the end."""

    def __init__(self, start: Value | None) -> None:
        self._sums, self._start = i32(0, 2 * target().lanes), start

    def add(self, weights: Value, activations: Value) -> None:
        self._sums += weights.to(i32) * activations.to(i32)

    def total(self) -> Value:
        return primitives.add_neighbours(self._sums) + (0 if self._start is None else self._start)


class _InPairs:
    """Stays in 16 bits for as long as no sum can overflow: widening is the costly step."""

    def __init__(self, largest: int, start: Value | None) -> None:
        self._run = 32767 // (2 * largest * 127)
        self._wide = _Shorts(start)
        self._narrow, self._count = i16(0, 2 * target().lanes), 0

    def add(self, weights: Value, activations: Value) -> None:
        self._narrow += primitives.byte_pairs(weights, activations)
        self._count += 1
        if self._count == self._run:
            self._widen()
        elif self._count > 1:
            self._narrow = primitives.settled(self._narrow)

    def total(self) -> Value:
        if self._count:
            self._widen()
        return self._wide.total()

    def _widen(self) -> None:
        self._wide.add(self._narrow, i16(1, len(self._narrow)))
        self._narrow, self._count = i16(0, len(self._narrow)), 0


class _SignMoved(_InPairs):
    """x86 multiplies unsigned by signed, so the weight's sign moves to the activation."""

    def add(self, weights: Value, activations: Value) -> None:
        super().add(select(weights < 0, -weights, weights), primitives.with_sign_of(activations, weights))
