"""The cpu back end."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import llvmlite
import numpy as np

from ...formats.codec import encode
from ...graph.alias import alias_of, storage_of, weight_of
from ...graph.dtypes import I32
from ...graph.lazy import lazy
from ...graph.node import Node, Precision
from ...graph.ops import Cache, Weight
from ...graph.types import Sizes
from ..host_memory import ArrayWeight, HostMemoryBackend
from ..host_pages import switch_to_huge_pages
from ..interface import (
    FINISHED,
    SUPPORTED,
    Backend,
    Bindings,
    Buffer,
    DeviceSettings,
    Event,
    Executable,
    Support,
    Tensor,
    WeightData,
)
from .isa import Isa, best_isa
from .kernels.activations import TILE_TOKENS
from .layout import layout_of
from .lowering import lower
from .lowering.call import Call, Context, DeclinedError, Operand
from .pool import ThreadPool
from .restore import RepackedWeight
from .tasks import Offset, Stage, Task, TaskTable
from .uploads import Uploads

_LONGEST_CALL = 1 << 34
"""In the tasks' cost: a few tenths of a second on one core. A step can be abandoned only between native calls, so the
split of a large batch is cut into calls of about this size. Any other is one call."""
_LONG_CONTEXT = 768
"""From here on, attention reads enough of the cache to gain from huge pages."""


class _Lowered(NamedTuple):
    support: Support
    scratch_bytes: int = 0
    stages: Sequence[Stage] = ()
    """Their bases are the node's operands, its results, and last its scratch memory."""


class CpuBackend(HostMemoryBackend):
    is_host = True

    def __init__(self, settings: DeviceSettings, threads: int, isa: Isa | None = None) -> None:
        super().__init__(settings)
        self.threads = threads
        self.isa = isa or best_isa()
        self._lowered: dict[Call, _Lowered] = {}
        self._thread_owner: CpuBackend | None = None

    def _supports_op(self, node: Node) -> Support:
        return self._lower(node).support

    def arithmetic(self) -> str:
        return f"{super().arithmetic()} {self.isa.name} llvmlite {llvmlite.__version__}"

    def scratch_size(self, node: Node) -> int:
        return self._lower(node).scratch_bytes

    def _lower(self, node: Node, tensors: Sequence[Tensor] = ()) -> _Lowered:
        if not node.op.built_in:
            return _Lowered(Support(f"it has no kernel for {node.op.name}"))
        call = _call(node, tensors)
        lowered = self._lowered.get(call)
        if lowered is None:
            context = Context(self.isa, self.threads, Offset(len(call.operands) + len(call.results)))
            try:
                stages = lower(_with_offsets(call), context)
                lowered = _Lowered(SUPPORTED, context.scratch_bytes, stages)
            except DeclinedError as reason:
                lowered = _Lowered(Support(str(reason)))
            self._lowered[call] = lowered
        return lowered

    def stored_size(self, weight: Weight) -> int:
        if weight.dense:
            return 4 * prod(weight.type.bounds)
        *experts, rows, columns = weight.type.bounds
        return prod(experts) * layout_of(weight.type.dtype, self.isa.lanes).matrix_bytes(rows, columns)

    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> None:
        uploads = Uploads(self._run_stages, self.isa.lanes)
        uploads.add(tensor, data, experts)
        uploads.finish()

    def upload_weights(self, weights: Iterable[tuple[Tensor, WeightData]]) -> None:
        uploads = Uploads(self._run_stages, self.isa.lanes)
        for tensor, data in weights:
            uploads.add(tensor, data)
        uploads.finish()

    def download_weight(self, tensor: Tensor) -> WeightData:
        if tensor.dense_weight:
            stored = tensor.bytes(4 * prod(tensor.type.bounds))
            own_type = stored if tensor.type.dtype == I32 else encode(stored.view(np.float32), tensor.type.dtype)
            return ArrayWeight(tensor.type, own_type)
        stored = tensor.bytes(self.stored_size(Weight("", tensor.type)))
        return RepackedWeight(tensor.type, layout_of(tensor.type.dtype, self.isa.lanes), stored)

    def compile(self, nodes: Sequence[Node], bindings: Bindings) -> Executable:
        slices: list[list[Stage]] = [[]]
        cost = 0
        for node in nodes:
            operands, scratch = bindings.operands(node), bindings.scratch.get(node)
            bases = [*(x.address for x in (*operands, *bindings.results[node])), scratch.address if scratch else 0]
            lowered = self._lower(node, operands)
            if not lowered.support:
                raise DeclinedError(lowered.support.refusal)
            stages = [[task.at(bases) for task in stage] for stage in lowered.stages]
            if cost > _LONGEST_CALL and node.type.bounds[0] > TILE_TOKENS:
                slices, cost = [*slices, []], 0
            slices[-1] += stages
            cost += sum(task.cost for stage in stages for task in stage)
        tables = [TaskTable(stages, self.isa, self.threads) for stages in slices]
        caches = [buffer for buffer in self.buffers if buffer.kind == "cache"]
        return _CompiledSplit(self, tables, bindings, caches)

    def run_once(self, task: Task) -> None:
        self._run_stages([[task]])

    def _run_stages(self, stages: Sequence[Stage]) -> None:
        self._pool.run(TaskTable(stages, self.isa, self.threads))

    def share_threads(self, owner: Backend) -> None:
        assert isinstance(owner, CpuBackend)
        self._thread_owner = owner

    @lazy
    def _pool(self) -> ThreadPool:
        return self._thread_owner._pool if self._thread_owner else ThreadPool(self.threads, self.isa)

    def close(self) -> None:
        if (pool := self.__dict__.pop("_pool", None)) and not self._thread_owner:
            pool.close()
        super().close()


class _CompiledSplit:
    def __init__(
        self, device: CpuBackend, tables: Sequence[TaskTable], bindings: Bindings, caches: list[Buffer]
    ) -> None:
        self._device, self._tables, self._pool = device, tables, device._pool
        self._bindings = bindings  # the tables hold bare addresses, so this keeps their memory mapped
        self._caches_in_small_pages = caches

    def __call__(self, sizes: Sizes) -> Event:
        while self._caches_in_small_pages and max(sizes.values(), default=0) > _LONG_CONTEXT:
            switch_to_huge_pages(self._caches_in_small_pages.pop().memory)
        for table in self._tables:
            self._device.may_abandon()
            table.set_sizes(sizes)
            self._pool.run(table)
        return FINISHED


def _call(node: Node, tensors: Sequence[Tensor]) -> Call:
    """Every address is 0. `tensors` are the operands, once they have their places."""
    operands = [_operand(source) for source in node.inputs]
    for number, tensor in enumerate(tensors):
        if operands[number].form == "file":
            *_, matrix, row, _ = (0, *tensor.stored().strides)
            operands[number] = operands[number]._replace(file_steps=(matrix, row))
    results = [Operand(kind, kind.strides) for kind in node.types]
    return Call(node.op, tuple(operands), tuple(results), node.precision or Precision(wide=True))


def _with_offsets(call: Call) -> Call:
    every = tuple(x._replace(address=Offset(base)) for base, x in enumerate((*call.operands, *call.results)))
    return call._replace(operands=every[: len(call.operands)], results=every[len(call.operands) :])


def _operand(node: Node) -> Operand:
    match weight_of(node) or storage_of(node).node.op:
        case Weight(in_file=in_file, dense=False):
            return Operand(node.type, node.type.strides, "file" if in_file else "bands")
        case Cache(holds=holds):
            return Operand(node.type, node.type.strides, holds)
    alias = alias_of(node)
    assert alias is not None
    return Operand(node.type, alias.strides)
