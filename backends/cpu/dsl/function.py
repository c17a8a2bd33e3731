"""The LLVM function being written. It is ambient, so that kernels read like plain loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from ..isa import Isa


class Function:
    def __init__(self, name: str, parameters: Sequence[Any], isa: Isa) -> None:
        self.isa = isa
        self.stack_bytes = 0
        self.tables: dict[object, Any] = {}
        self.module = ir.Module(name)
        self.llvm = ir.Function(self.module, ir.FunctionType(ir.VoidType(), parameters), name)
        self.llvm.attributes.add("nounwind")
        if isa.schedule_for:
            set.add(self.llvm.attributes, f'"tune-cpu"="{isa.schedule_for}"')  # its own `add` knows only plain names
        # The loader keeps the addresses of C functions beside a module's variables, and finds no room if it has none.
        ir.GlobalVariable(self.module, ir.IntType(8), f"{name}_data").initializer = ir.IntType(8)(1)
        # Stack slots go in a block of their own at the top, where LLVM can turn them into registers.
        self.prologue = ir.IRBuilder(self.llvm.append_basic_block())
        self.body = self.llvm.append_basic_block()
        self.builder = ir.IRBuilder(self.body)

    def call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        """Call an intrinsic."""
        declared = self.module.globals.get(name)
        if declared is None:
            declared = ir.Function(self.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(declared, arguments)


_current: ContextVar[Function] = ContextVar("function")


def current() -> Function:
    return _current.get()


def target() -> Isa:
    return _current.get().isa


@contextmanager
def writing(function: Function) -> Iterator[None]:
    token = _current.set(function)
    try:
        yield
        function.prologue.branch(function.body)
        function.builder.ret_void()
    finally:
        _current.reset(token)
