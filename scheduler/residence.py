"""The buffers of a loaded model, and each value's place in them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from ..backends.host_memory import ArrayWeight
from ..backends.interface import Backend, Bindings, Buffer, BufferKind, Tensor, WeightData, host_beside
from ..graph.alias import Storage, alias_of, own_results, weight_of
from ..graph.node import Node
from ..graph.ops import Cache, Input, Weight
from ..passes.memory import SCRATCH
from ..passes.phase import Phase
from .footprint import Footprint

Progress = Callable[[int], None]
"""Told the bytes of each weight once it is loaded."""


class Residence:
    def __init__(self, devices: Mapping[str, Backend], footprints: Mapping[str, Footprint]) -> None:
        """Allocates exactly the footprints. In a cluster, they are those of this rank."""
        self._devices, self._footprints = devices, footprints
        self.arenas: dict[str, Buffer] = {}
        self.mailboxes: dict[str, Buffer] = {}
        self.disk_staging: list[Buffer] = []
        self._lasting: dict[tuple[str, Weight | Cache], Tensor] = {}
        for name, footprint in footprints.items():
            sizes: dict[BufferKind, int] = {**footprint.sizes, "compute": footprint.arena}
            buffers = {kind: devices[name].allocate(kind, size) for kind, size in sizes.items() if size}
            if any(footprint.staging):
                devices[host_beside(devices, name)].buffers.append(devices[name].allocate_staging(footprint.staging))
            if footprint.mailbox_bytes:
                self.mailboxes[name] = devices[name].allocate("compute", footprint.mailbox_bytes)
            self.disk_staging += [devices[name].allocate("compute", size) for size in footprint.disk_staging]
            if "compute" in buffers:
                self.arenas[name] = buffers["compute"]
            for op, offset in footprint.offsets.items():
                buffer = buffers["weights" if isinstance(op, Weight) else "cache"]
                self._lasting[name, op] = Tensor(buffer, offset, op.type, op.type.strides, _is_dense(op))

    def load(self, weights: Mapping[str, WeightData], progress: Progress) -> None:
        for name, footprint in self._footprints.items():
            device = self._devices[name]
            device.upload_weights(self._to_upload(name, weights, progress))
            for op in footprint.in_file:
                self._lasting[name, op] = device.map_weight(weights[op.key])

    def _to_upload(
        self, name: str, weights: Mapping[str, WeightData], progress: Progress
    ) -> Iterator[tuple[Tensor, WeightData]]:
        for op in self._footprints[name].offsets:
            if isinstance(op, Weight):
                yield self._lasting[name, op], _as_read(op, weights[op.key])
                progress(self._devices[name].stored_size(op))

    def bind(self, phase: Phase, arenas: Mapping[str, Buffer]) -> Bindings:
        nodes = phase.graph.nodes
        stored: dict[Storage, Tensor] = {}
        scratch: dict[Node, Tensor] = {}
        freed: dict[Node, list[Tensor]] = defaultdict(list)
        for name, arena in phase.arenas.items():
            for block in arena.blocks if name in self._footprints else ():
                kind, dense = block.storage.type, _is_dense(weight_of(block.storage.node))
                tensor = stored[block.storage] = Tensor(arenas[name], block.offset, kind, kind.strides, dense)
                if block.storage.result == SCRATCH:
                    scratch[block.storage.node] = tensor
                elif block.last < len(nodes) and not isinstance(block.storage.node.op, Input):
                    freed[nodes[block.last]].append(tensor)
        results: dict[Node, tuple[Tensor, ...]] = {}
        for node in (node for node in nodes if node.device in self._footprints):
            if isinstance(node.op, (Weight, Cache)):
                stored[Storage(node)] = self._lasting[node.device, node.op]
            if node.op.is_view:
                alias = alias_of(node)
                assert alias is not None
                whole = stored[alias.storage]
                results[node] = (Tensor(whole.buffer, whole.offset + 4 * alias.offset, node.type, alias.strides),)
            else:
                caches = [results[written][0] for written in node.inputs[: node.op.caches_written]]
                results[node] = (*caches, *(stored[Storage(node, result)] for result in own_results(node)))
        return Bindings(results, scratch, freed)


def _is_dense(op: Weight | Cache | None) -> bool:
    return isinstance(op, Weight) and op.dense


def _as_read(op: Weight, data: WeightData) -> WeightData:
    """In the shape that the graph reads it in."""
    if data.type == op.type:
        return data
    reshaped = ArrayWeight(op.type, data.rows(slice(None)).copy())
    data.release()
    return reshaped
