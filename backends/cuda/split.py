"""A compiled split: its launches for each batch bucket, captured once and then replayed."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ...graph.node import Node
from ...graph.types import Sizes, Symbol
from ..interface import Bindings, Event
from .lowering import call_of
from .lowering.call import (
    Count,
    Counters,
    Generated,
    Launch,
    LibraryProduct,
    Pointer,
    Table,
    Work,
    leading_symbols,
    power_of_two,
)
from .lowering.tiles import BLACKWELL

if TYPE_CHECKING:
    from .backend import CudaBackend

Submit = Callable[[], None]
_GIVEN_ALL_REGISTERS = {
    "attention.attention": True,
    "convolution.convolve": True,
    "matmul.prepare": True,
    "matmul.quantize": True,
    "recurrence.prepare_chunks": False,
}
"""The kernels that would spill under the rule in `options_of`."""


class CompiledSplit:
    """Kernels read the step's sizes from device memory, and spare programs exit. So one graph serves every length."""

    def __init__(self, card: "CudaBackend", nodes: Sequence[Node], bindings: Bindings) -> None:
        self._card = card
        self._calls = [
            (call_of(n, bindings), bindings.scratch[n].address if n in bindings.scratch else 0) for n in nodes
        ]
        self._leading = {symbol.name for call, _ in self._calls for symbol in leading_symbols(call)}
        self._read_sizes: set[str] = set()
        self._by_bucket: dict[int, Submit] = {}

    def __call__(self, sizes: Sizes) -> Event:
        card = self._card
        bucket = power_of_two(max((sizes[name] for name in self._leading), default=1))
        submit = self._by_bucket.get(bucket)
        with card.failures():
            steps = [] if submit else [self._bound(work) for work in card.traits.work(self._calls, bucket)]
            card.tables.set_sizes(self._read_sizes, sizes)
            with card.hardware.current():
                if submit:
                    submit()
                else:
                    # The first step runs eagerly. That compiles and loads each kernel, which a capture may not do.
                    _submit(steps)
                    eager = partial(_submit, steps)
                    self._by_bucket[bucket] = card.captured(eager) if len(steps) > 1 else eager
        return card

    def close(self) -> None:
        self._by_bucket.clear()

    def _bound(self, work: Work) -> Submit:
        card = self._card
        if isinstance(work, LibraryProduct):
            x, weight = (card.view(pointer).view(-1, work.depth) for pointer in (work.x, work.weight))
            return partial(card.hardware.multiply, x, weight.t(), card.view(work.result).view(len(x), len(weight)))
        arguments = {name: self._argument(value) for name, value in work.arguments.items()}
        return partial(card.hardware.launch, kernel_of(work), work.grid, arguments | options_of(work, card.capability))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Generated):
            return import_module(".kernels.generated", __package__).functions_of(value.source)
        if type(value) is tuple:
            return tuple(map(self._argument, value))
        if isinstance(value, Count) and isinstance(value.dim, Symbol):
            self._read_sizes.add(value.dim.name)
        if isinstance(value, (Count, Counters, Table)):
            return self._card.tables.place(value)
        return self._card.view(value) if isinstance(value, Pointer) else value


def kernel_of(launch: Launch) -> Any:
    module, _, name = launch.kernel.partition(".")
    return getattr(import_module(f".kernels.{module}", __package__), name)


def options_of(launch: Launch, capability: int) -> dict[str, int]:
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "launch_pdl": launch.overlaps}
    # Left to itself, ptxas spills a few registers to reach a round number: in pipelined loops, and on Blackwell.
    all_registers = _GIVEN_ALL_REGISTERS.get(launch.kernel, launch.stages > 1 or capability >= BLACKWELL)
    registers = launch.registers or 255 * all_registers
    return options | {"maxnreg": registers} if registers else options


def _submit(steps: Sequence[Submit]) -> None:
    for step in steps:
        step()
