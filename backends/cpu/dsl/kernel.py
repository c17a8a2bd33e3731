"""Turns an annotated Python function into a kernel.

Positional parameters arrive at run time, in 64-bit slots; their annotations say how to read them.
The last may be an `Iterator`, from which the kernel takes as many as its fixed parameters call for.
Keyword-only parameters are fixed when the kernel is compiled.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import count
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from ....graph.lazy import lazy
from ....graph.record import record
from ..isa import Isa
from .control import loop
from .function import Function, writing
from .memory import POINTER, Pointer
from .values import Value, f32, f64, i32, i64, u8

Floats = Annotated[Pointer, f32]
Ints = Annotated[Pointer, i32]
Longs = Annotated[Pointer, i64]
Bytes = Annotated[Pointer, u8]
Int = Annotated[Value, "int"]
Float = Annotated[Value, "float"]
Size = Annotated[Value, "size"]
"""A number that may change from step to step. Its two slots hold an address, and a factor for what is there."""


Form = str | tuple["Form", ...] | list["Form"]
"""How an argument goes into slots: as "size", "float" or "int"; field by field; or, for a list, item by item."""


class Work(NamedTuple):
    """A kernel's first parameter: the units of work that this call does, and on which thread."""

    first: Value
    stop: Value
    thread: Value

    def units(self) -> Iterator[Value]:
        return loop(self.first, self.stop)


@record
class Kernel:
    body: Callable[..., None]

    @lazy
    def parameters(self) -> dict[str, Any]:
        """The annotation of each run-time parameter."""
        hints = get_type_hints(self.body, include_extras=True)
        declared = inspect.signature(self.body).parameters.values()
        return {p.name: hints[p.name] for p in declared if p.kind != p.KEYWORD_ONLY and hints[p.name] is not Work}

    @lazy
    def forms(self) -> dict[str, Form]:
        return {name: _form_of(annotation) for name, annotation in self.parameters.items()}

    def __call__(self, **fixed: object) -> "Specialised":
        return Specialised(self, tuple(sorted(fixed.items())))


@record
class Specialised:
    """A kernel with its fixed parameters. In C: `void kernel(int64_t *slots, first, stop, thread)`."""

    kernel: Kernel
    fixed: tuple[tuple[str, object], ...]

    def write(self, symbol: str, isa: Isa) -> str:
        """Its LLVM IR."""
        function = Function(symbol, [POINTER, *[i64.llvm()] * 3], isa)
        with writing(function):
            slots, *work = function.llvm.args
            next_slot = (Pointer(slots, i64)[index] for index in count())
            arguments = {name: _read(kind, next_slot) for name, kind in self.kernel.parameters.items()}
            self.kernel.body(Work(*(Value(value, i64, None) for value in work)), **arguments, **dict(self.fixed))
        return str(function.module)


def _fields_of(annotation: Any) -> list[Any] | None:
    """The annotations inside a parameter that is a named tuple."""
    if get_origin(annotation) is Annotated:
        return None
    return list(annotation.__annotations__.values())


def _form_of(annotation: Any) -> Form:
    if get_origin(annotation) is Iterator:
        return [_form_of(get_args(annotation)[0])]
    if fields := _fields_of(annotation):
        return tuple(map(_form_of, fields))
    kind = get_args(annotation)[1]
    return kind if isinstance(kind, str) else "int"


def _read(annotation: Any, slots: Iterator[Value]) -> object:
    if get_origin(annotation) is Iterator:
        return (_read(get_args(annotation)[0], slots) for _ in count())
    if fields := _fields_of(annotation):
        return annotation(*(_read(field, slots) for field in fields))
    match get_args(annotation)[1]:
        case "int":
            return next(slots)
        case "float":
            return next(slots).view(f64).to(f32)
        case "size":
            return Pointer.at(next(slots), i64)[0] * next(slots)
        case element:
            return Pointer.at(next(slots), element)
