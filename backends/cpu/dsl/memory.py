"""Pointers, stack arrays, constant tables and mutable variables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ....errors import UnsupportedError
from .function import current
from .values import Element, Index, Operand, Value, as_index, boolean, i32, i64

POINTER = ir.PointerType()
CACHE_LINE = 64
MOST_STACK_BYTES = 768 << 10
"""A thread on Windows may have only 1 MiB."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets count elements. `p[i]` reads a scalar; `p[i] = value` writes a scalar or a vector."""

    llvm: Any
    element: Element

    @classmethod
    def at(cls, address: Value, element: Element) -> Pointer:
        return cls(current().builder.inttoptr(address.llvm, POINTER), element)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        moved = current().builder.gep(self.llvm, [as_index(offset).llvm], source_etype=self.element.llvm())
        return Pointer(moved, self.element)

    def view(self, element: Element) -> Pointer:
        return Pointer(self.llvm, element)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return Pointer(current().builder.select(condition.llvm, other.llvm, self.llvm), self.element)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load(None)

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Value) else self.element(value))

    def load(self, lanes: int | None, mask: Value | None = None) -> Value:
        """Lanes that are off in `mask` read as zero, and their memory is not touched."""
        kind = self.element.llvm(lanes)
        if mask is None:
            return Value(current().builder.load(self.llvm, typ=kind, align=1), self.element, lanes)
        name = f"llvm.masked.load.{self.element.suffix(lanes)}.p0"
        loaded = current().call(name, kind, [self.llvm, mask.llvm, self.element(0, lanes).llvm])
        return Value(loaded, self.element, lanes)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """Like `load`, with an i64 offset for each lane."""
        builder, lanes, kind = current().builder, len(offsets), self.element.llvm(offsets.lanes)
        addresses = Value(builder.ptrtoint(self.llvm, i64.llvm()), i64, None) + offsets * (self.element.bits // 8)
        pointers = builder.inttoptr(addresses.llvm, ir.VectorType(POINTER, lanes))
        wanted = boolean(1, lanes) if mask is None else mask
        name = f"llvm.masked.gather.{self.element.suffix(lanes)}.v{lanes}p0"
        return Value(
            current().call(name, kind, [pointers, wanted.llvm, self.element(0, lanes).llvm]), self.element, lanes
        )

    def store(self, value: Value, mask: Value | None = None) -> None:
        if value.element != self.element:
            raise TypeError(f"cannot store {value.element} through a pointer to {self.element}")
        if mask is None:
            current().builder.store(value.llvm, self.llvm, align=1)
        else:
            name = f"llvm.masked.store.{self.element.suffix(value.lanes)}.p0"
            current().call(name, ir.VoidType(), [value.llvm, self.llvm, mask.llvm])

    def prefetch(self, nbytes: int = 1) -> None:
        """Ask for these bytes to be cached. The address need not be valid."""
        read, keep, data = i32(0).llvm, i32(3).llvm, i32(1).llvm
        for offset in range(0, nbytes, CACHE_LINE):
            line = self + offset * 8 // self.element.bits
            current().call("llvm.prefetch.p0", ir.VoidType(), [line.llvm, read, keep, data])

    def load_atomic(self) -> Value:
        loaded = current().builder.load_atomic(self.llvm, "seq_cst", 8, typ=i64.llvm())
        return Value(loaded, i64, None)

    def store_atomic(self, value: Index) -> None:
        """A thread that loads this value also sees all that was written before it."""
        builder = current().builder
        # The builder's own method wants a typed pointer.
        builder._insert(ir.StoreAtomicInstr(builder.block, as_index(value).llvm, self.llvm, "release", 8))

    def exchange(self, value: Index) -> Value:
        """Atomic. Gives the old value."""
        return self._update("xchg", value)

    def fetch_add(self, value: Index) -> Value:
        """Atomic. Gives the old value."""
        return self._update("add", value)

    def _update(self, operation: str, value: Index) -> Value:
        return Value(current().builder.atomic_rmw(operation, self.llvm, as_index(value).llvm, "seq_cst"), i64, None)


def stack(element: Element, count: int) -> Pointer:
    """An array that lasts for the kernel's call."""
    current().stack_bytes += count * element.bits // 8
    if current().stack_bytes > MOST_STACK_BYTES:
        raise UnsupportedError(
            f"An op of this model needs more than {MOST_STACK_BYTES >> 10} KiB of stack on the cpu device, as its "
            "heads are too large. Use --devices reference."
        )
    slot = current().prologue.alloca(element.llvm(), count)
    slot.align, slot.type = CACHE_LINE, POINTER
    return Pointer(slot, element)


def table(element: Element, values: Iterable[float]) -> Pointer:
    """A constant array. Equal ones are one, and so share their place in the cache."""
    module, key = current().module, (element, tuple(values))
    if (array := current().tables.get(key)) is None:
        entries = element(key[1]).llvm.constant
        array = ir.GlobalVariable(module, ir.ArrayType(element.llvm(), len(entries)), module.get_unique_name("table"))
        array.initializer, current().tables[key] = ir.Constant(array.value_type, entries), array
        array.global_constant, array.linkage, array.type = True, "private", POINTER
    return Pointer(array, element)


class Variable:
    """A value that a loop carries from one turn to the next. It ends up in a register."""

    def __init__(self, initial: Index) -> None:
        self._like = initial if isinstance(initial, Value) else i64(initial)
        self._slot = current().prologue.alloca(self._like.llvm.type)
        self.value = self._like

    @property
    def value(self) -> Value:
        return self._like.like(current().builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        current().builder.store(value.llvm, self._slot)
