"""Runs the kernels of this architecture's instruction sets that this processor lacks.

Everything is as for the real set (lanes, tiles, layouts, masks), except that each x86 intrinsic is replaced by
its definition in plain vector operations, and the result is compiled for this processor.
"""

from dataclasses import replace
from functools import reduce
from operator import add

from llvmlite import ir

from seamline.backends.cpu import backend
from seamline.backends.cpu.dsl import Value, i8, i16, i32, join, maximum, minimum, primitives, select, stack, u8, u16
from seamline.backends.cpu.dsl.function import current
from seamline.backends.cpu.isa import HOST, ISAS, runnable_isas

OWN_ISAS = {name: isa for name, isa in ISAS.items() if isa.architecture == HOST}


def _sums_of(count, a, b):
    products = a.to(i32) * b.to(i32)
    return reduce(add, (products.shuffle(range(first, len(a), count)) for first in range(count)))


def _shuffle_bytes(entries, codes):
    table, picked = stack(u8, len(codes)), stack(u8, len(codes))
    table.store(entries)
    for lane in range(len(codes)):
        picked[lane] = table[codes[lane] & 15 | lane & ~15]
    return picked.load(len(codes))


def _permute_shorts(low, indices, high):
    table = stack(u16, 2 * len(low))
    table.store(join([low, high]))
    return table.gather((indices & 2 * len(low) - 1).to(i32))


DEFINITIONS = {
    "avx512.vpdpbusd.256": lambda sums, a, b: sums + _sums_of(4, a.view(u8), b.view(i8)),
    "avx2.pmadd.ub.sw": lambda a, b: maximum(minimum(_sums_of(2, a.view(u8), b.view(i8)), 32767), -32768).to(i16),
    "avx2.pmadd.wd": lambda a, b: _sums_of(2, a, b),
    "avx2.psign.b": lambda a, b: select(b < 0, -a, select(b > 0, a, 0)),
    "avx2.pshuf.b": _shuffle_bytes,
    "avx512.vpermi2var.hi.256": _permute_shorts,
}


def _out_of_line(name, result, operands):
    """One copy of a definition serves a whole kernel, which then compiles many times faster."""
    caller, lanes = current(), 32 * current().isa.lanes // result.bits
    name = ".".join([name, *(operand.element.kind for operand in operands)])
    if name not in caller.module.globals:
        signature = ir.FunctionType(result.llvm(lanes), [operand.llvm.type for operand in operands])
        function, outer = ir.Function(caller.module, signature, name), (caller.prologue, caller.builder)
        function.linkage = "internal"
        caller.prologue = caller.builder = ir.IRBuilder(function.append_basic_block())
        arguments = [operand.like(argument) for operand, argument in zip(operands, function.args, strict=True)]
        caller.builder.ret(DEFINITIONS[name.rsplit(".", len(operands))[0]](*arguments).llvm)
        caller.prologue, caller.builder = outer
    return Value(caller.call(name, result.llvm(lanes), [operand.llvm for operand in operands]), result, lanes)


def use_isa(monkeypatch, name):
    """Natively where this processor can."""
    isa = ISAS[name]
    if isa not in runnable_isas():
        isa = replace(isa, name=f"{name} by definition", features=runnable_isas()[0].features)
        native = primitives._x86

        def call(name_256, name_512, result, *operands):
            if primitives.target() != isa:
                return native(name_256, name_512, result, *operands)
            return _out_of_line(name_256, result, operands)

        monkeypatch.setattr(primitives, "_x86", call)
    monkeypatch.setattr(backend, "best_isa", lambda: isa)
