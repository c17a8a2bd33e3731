"""Scalars and vectors, with Python's operators. A scalar or a Python number widens to fit a vector."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llvmlite import ir

from ....graph.record import record
from .function import current


@record
class Element:
    kind: Literal["f", "i", "u"]
    bits: int

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    def llvm(self, lanes: int | None = None) -> Any:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        scalar = floats[self.bits]() if self.is_float else ir.IntType(self.bits)
        return scalar if lanes is None else ir.VectorType(scalar, lanes)

    def suffix(self, lanes: int | None) -> str:
        """How intrinsics' names spell this type."""
        return f"{'' if lanes is None else f'v{lanes}'}{'f' if self.is_float else 'i'}{self.bits}"

    def __call__(self, value: float | Iterable[float], lanes: int | None = None) -> Value:
        """A constant."""
        number = float if self.is_float else int
        if isinstance(value, Iterable):
            values = [number(v) for v in value]
        elif lanes is None:
            return Value(ir.Constant(self.llvm(), number(value)), self, None)
        else:
            values = [number(value)] * lanes
        return Value(ir.Constant(self.llvm(len(values)), values), self, len(values))


f16, f32, f64 = Element("f", 16), Element("f", 32), Element("f", 64)
i8, i16, i32, i64 = Element("i", 8), Element("i", 16), Element("i", 32), Element("i", 64)
u8, u16, u32 = Element("u", 8), Element("u", 16), Element("u", 32)
UNSIGNED = {1: u8, 2: u16, 4: u32}
"""By size in bytes."""
boolean = Element("u", 1)


def _operator(*, f: str = "", i: str = "", u: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        instruction = {"f": f, "i": i, "u": u or i}[a.element.kind]
        if not instruction:
            raise TypeError(f"this operator does not apply to {a.element}")
        return a.like(getattr(current().builder, instruction)(a.llvm, b.llvm))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = unify(self, other)
        compare = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[a.element.kind]
        return Value(getattr(current().builder, compare)(symbol, a.llvm, b.llvm), boolean, a.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """Float arithmetic is strict: LLVM neither reorders nor fuses it, so the source fixes every bit."""

    llvm: Any
    element: Element
    lanes: int | None

    __add__ = __radd__ = _operator(f="fadd", i="add")
    __mul__ = __rmul__ = _operator(f="fmul", i="mul")
    __sub__, __rsub__ = _operator(f="fsub", i="sub"), _operator(f="fsub", i="sub", swap=True)
    __truediv__, __rtruediv__ = _operator(f="fdiv"), _operator(f="fdiv", swap=True)
    # Only sizes and indices are divided, and they are never negative.
    __floordiv__, __mod__ = _operator(i="udiv"), _operator(i="urem")
    __and__, __or__, __xor__ = _operator(i="and_"), _operator(i="or_"), _operator(i="xor")
    __lshift__, __rshift__ = _operator(i="shl"), _operator(i="ashr", u="lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return self.like(current().builder.fneg(self.llvm)) if self.element.is_float else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is written: use when() or select()")

    def __len__(self) -> int:
        return self.lanes or 1

    def __getitem__(self, lane: Index) -> Value:
        return Value(current().builder.extract_element(self.llvm, as_index(lane).llvm), self.element, None)

    def like(self, llvm: Any) -> Value:
        return Value(llvm, self.element, self.lanes)

    def to(self, element: Element) -> Value:
        """Convert each lane. A float must be in the integer's range, and is cut toward zero."""
        old = self.element
        if old.is_float and element.is_float:
            cast = "fpext" if element.bits > old.bits else "fptrunc"
        elif old.is_float:
            cast = "fptosi"
        elif element.is_float:
            cast = "sitofp" if old.kind == "i" else "uitofp"
        else:
            cast = "trunc" if element.bits < old.bits else "sext" if old.kind == "i" else "zext"
        return Value(getattr(current().builder, cast)(self.llvm, element.llvm(self.lanes)), element, self.lanes)

    def view(self, element: Element) -> Value:
        """The same bits, as lanes of another type."""
        lanes = self.lanes if element.bits == self.element.bits else len(self) * self.element.bits // element.bits
        return Value(current().builder.bitcast(self.llvm, element.llvm(lanes)), element, lanes)

    def broadcast(self, lanes: int) -> Value:
        if self.lanes is not None:
            return self
        empty = ir.Constant(self.element.llvm(1), ir.Undefined)
        single = Value(current().builder.insert_element(empty, self.llvm, i32(0).llvm), self.element, 1)
        return single.shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes. Those of `other` are numbered after this vector's."""
        picks = i32(lanes)
        second = self if other is None else other
        return Value(current().builder.shuffle_vector(self.llvm, second.llvm, picks.llvm), self.element, picks.lanes)

    def parts(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, len(self), lanes)]


class OnUse(Sequence[Value]):
    """Values that are loaded or worked out at each use, so that they take no register in between."""

    def __init__(self, length: int, make: Callable[[int], Value]) -> None:
        self._length, self._make = length, make

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Value:  # type: ignore[override]
        return self._make(range(self._length)[index])


Operand = Value | float
Index = Value | int


def as_index(index: Index) -> Value:
    return index.to(i64) if isinstance(index, Value) else i64(index)


def unify(*operands: Operand) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    element = values[0].element if values else i64
    lanes = max((value.lanes for value in values if value.lanes), default=None)
    if any(value.element != element or value.lanes not in (None, lanes) for value in values):
        raise TypeError(f"operands differ: {[(value.element, value.lanes) for value in values]}")
    unified = [operand if isinstance(operand, Value) else element(operand, lanes) for operand in operands]
    return [value.broadcast(lanes) for value in unified] if lanes else unified


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    if condition.lanes:
        a, b = a.broadcast(condition.lanes), b.broadcast(condition.lanes)
    return a.like(current().builder.select(condition.llvm, a.llvm, b.llvm))


def minimum(a: Value, b: Operand) -> Value:
    """`a`, if either is NaN."""
    return select(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    """`a`, if either is NaN."""
    return select(a < b, b, a)


def ceil_divide(a: Value, b: Index) -> Value:
    return (a + (b - 1)) // b


def join(vectors: Sequence[Value]) -> Value:
    """One vector from a power of two of equal ones."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * len(low)), high)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of a square, with at least four rows. Lanes move within fours first, as x86 does that cheaply."""
    size, rows = len(rows), list(rows)
    for _ in range(2):
        picks = [[n - n % 4 + 2 * half + n % 4 // 2 + n % 2 * size for n in range(size)] for half in range(2)]
        rows = [rows[n].shuffle(half, rows[n + 2]) for n in range(size) if n % 4 < 2 for half in picks]
    for step in (1 << power for power in range(2, size.bit_length() - 1)):
        picks = [[(n & ~step | half) + bool(n & step) * size for n in range(size)] for half in (0, step)]
        rows = [rows[n & ~step].shuffle(picks[bool(n & step)], rows[n | step]) for n in range(size)]
    return rows


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a vector to a scalar by halves, always in the same order."""
    while len(vector) > 1:
        vector = combine(*vector.parts(len(vector) // 2))
    return vector[0]


def total(vector: Value) -> Value:
    return fold(vector, lambda a, b: a + b)


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's lane-by-lane functions, such as `sqrt`."""
    values = unify(*operands)
    first = values[0]
    full_name = f"llvm.{name}.{first.element.suffix(first.lanes)}"
    return first.like(current().call(full_name, first.llvm.type, [value.llvm for value in values]))
