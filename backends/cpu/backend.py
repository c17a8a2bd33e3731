"""The cpu back end."""

from collections.abc import Iterable, Sequence
from math import prod

import llvmlite
import numpy as np

from ...formats.codec import decode, encode
from ...graph.alias import alias_of, storage_of, weight_of
from ...graph.dtypes import I32
from ...graph.lazy import lazy
from ...graph.node import Node, Precision
from ...graph.ops import Cache, Weight
from ...graph.types import Sizes
from ..host_memory import ArrayWeight, HostMemoryBackend, upload_spans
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
from .kernels.repack import repack
from .layout import layout_of
from .lowering import lower
from .lowering.call import Call, Context, DeclinedError, Operand
from .pool import ThreadPool
from .restore import RepackedWeight
from .tasks import Count, Stage, Task, TaskTable

_LONGEST_CALL = 1 << 34
"""In the tasks' cost: a few tenths of a second on one core. A step can be abandoned only between native calls, so the
split of a large batch is cut into calls of about this size. Any other is one call."""
_LONG_CONTEXT = 768
"""From here on, attention reads enough of the cache to gain from huge pages."""


class CpuBackend(HostMemoryBackend):
    is_host = True

    def __init__(self, settings: DeviceSettings, threads: int, isa: Isa | None = None) -> None:
        super().__init__(settings)
        self.threads = threads
        self.isa = isa or best_isa()
        self._answers: dict[Call, tuple[Support, int]] = {}
        self._thread_owner: CpuBackend | None = None

    def _supports_op(self, node: Node) -> Support:
        return self._answer(node)[0]

    def arithmetic(self) -> str:
        return f"{super().arithmetic()} {self.isa.name} llvmlite {llvmlite.__version__}"

    def scratch_size(self, node: Node) -> int:
        return self._answer(node)[1]

    def _answer(self, node: Node) -> tuple[Support, int]:
        if not node.op.built_in:
            return Support(f"it has no kernel for {node.op.name}"), 0
        call = _call(node)
        answer = self._answers.get(call)
        if answer is None:
            context = Context(self.isa, self.threads)
            try:
                lower(call, context)
                answer = SUPPORTED, context.scratch_bytes
            except DeclinedError as reason:
                answer = Support(str(reason)), 0
            self._answers[call] = answer
        return answer

    def stored_size(self, weight: Weight) -> int:
        if weight.dense:
            return 4 * prod(weight.type.bounds)
        *experts, rows, columns = weight.type.bounds
        return prod(experts) * layout_of(weight.type.dtype, self.isa.lanes).matrix_bytes(rows, columns)

    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> None:
        dtype, shape = tensor.type.dtype, tensor.type.bounds
        if tensor.dense_weight:
            values = tensor.bytes(4 * prod(shape)).reshape(-1, 4 * shape[-1])
            for _, _, span in upload_spans(tensor.type, None):
                values[span] = data.rows(span) if dtype == I32 else decode(data.rows(span), dtype).view(np.uint8)
                data.release()
            return
        layout, (height, columns) = layout_of(dtype, self.isa.lanes), shape[-2:]
        for matrix, first, span in upload_spans(tensor.type, experts):
            source = np.ascontiguousarray(data.rows(span))
            bands = tensor.address + matrix * layout.matrix_bytes(height, columns) + layout.matrix_bytes(first, columns)
            arguments = {"source": source.ctypes.data, "bands": bands, "rows": len(source), "columns": columns}
            self.run_once(
                Task(repack(layout=layout), arguments, [Count(len(source), per=layout.band_rows)], source.nbytes)
            )
            data.release()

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
            scratch = bindings.scratch.get(node)
            stages = lower(_call(node, bindings), Context(self.isa, self.threads, scratch.address if scratch else 0))
            if cost > _LONGEST_CALL and node.type.bounds[0] > TILE_TOKENS:
                slices, cost = [*slices, []], 0
            slices[-1] += stages
            cost += sum(task.cost for stage in stages for task in stage)
        tables = [TaskTable(stages, self.isa, self.threads) for stages in slices]
        caches = [buffer for buffer in self.buffers if buffer.kind == "cache"]
        return _CompiledSplit(self, tables, bindings, caches)

    def run_once(self, task: Task) -> None:
        self._pool.run(TaskTable([[task]], self.isa, self.threads))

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


def _call(node: Node, bindings: Bindings | None = None) -> Call:
    """Without bindings, every address is 0."""
    operands = [_operand(source) for source in node.inputs]
    results = [Operand(kind, kind.strides) for kind in node.types]
    if bindings:
        operands = [_bound(*pair) for pair in zip(operands, bindings.operands(node), strict=True)]
        results = [r._replace(address=t.address) for r, t in zip(results, bindings.results[node], strict=True)]
    return Call(node.op, tuple(operands), tuple(results), node.precision or Precision(wide=True))


def _bound(operand: Operand, tensor: Tensor) -> Operand:
    if operand.form == "file":
        *_, matrix, row, _ = (0, *tensor.stored().strides)
        operand = operand._replace(file_steps=(matrix, row))
    return operand._replace(address=tensor.address)


def _operand(node: Node) -> Operand:
    match weight_of(node) or storage_of(node).node.op:
        case Weight(in_file=in_file, dense=False):
            return Operand(node.type, node.type.strides, "file" if in_file else "bands")
        case Cache(holds=holds):
            return Operand(node.type, node.type.strides, holds)
    alias = alias_of(node)
    assert alias is not None
    return Operand(node.type, alias.strides)
