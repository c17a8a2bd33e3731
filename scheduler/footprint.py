"""What a set of compiled phases keeps on one device. The plan reports this, and the runner allocates it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..backends.interface import Backend, BufferKind, Staging, aligned, host_beside, rank_of
from ..errors import GraphError
from ..graph.ops import Cache, Input, Transfer, Weight
from ..passes.phase import Phase
from .crossings import crossings, steps_in_flight

CachePart = Literal["kv_cache", "state", "snapshots"]


@dataclass
class Footprint:
    sizes: dict[BufferKind, int] = field(default_factory=lambda: {"weights": 0, "cache": 0, "compute": 0})
    offsets: dict[Weight | Cache, int] = field(default_factory=dict)
    """Within the buffer of weights, or that of caches."""
    cache_parts: Counter[CachePart] = field(default_factory=Counter)
    in_file: dict[Weight, None] = field(default_factory=dict)
    by_layer: Counter[int | None] = field(default_factory=Counter)
    """The bytes of weights and cache."""
    arena: int = 0
    staging: Staging = field(default_factory=Staging)
    """With the arena and the mailboxes, and on the host with other devices' staging, it makes up compute."""
    outboxes: dict[int, int] = field(default_factory=dict)
    """By the rank that receives: the bytes in which a value waits to be sent."""
    inboxes: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By the rank that sends: how many values may be waiting here, and the bytes for each."""
    disk_staging: tuple[int, ...] = ()
    """What a prompt cache reads into, and what it writes from. They count as compute."""

    @property
    def mailbox_bytes(self) -> int:
        return sum(self.outboxes.values()) + sum(count * size for count, size in self.inboxes.values())

    @property
    def total(self) -> int:
        return sum(self.sizes.values())


def footprints(phases: Collection[Phase], devices: Mapping[str, Backend]) -> dict[str, Footprint]:
    """Phases share their weights and caches, and take turns in one arena."""
    result = {name: Footprint() for name in devices}
    cache_homes: dict[str, str] = {}
    incoming: Counter[str] = Counter()
    for phase in phases:
        arriving: Counter[str] = Counter()
        for node in phase.graph.nodes:
            op, own = node.op, result[node.device]
            if isinstance(op, Input) or (isinstance(op, Transfer) and not isinstance(node.inputs[0].op, Weight)):
                arriving[node.device] += aligned(node.type.nbytes)
            elif isinstance(op, Weight) and op.in_file:
                own.in_file[op] = None
            elif isinstance(op, (Weight, Cache)) and op not in own.offsets:
                kind: BufferKind = "weights" if isinstance(op, Weight) else "cache"
                if kind == "cache" and cache_homes.setdefault(op.key, node.device) != node.device:
                    raise GraphError(f"the phases put {op.key} on different devices")
                size = aligned(devices[node.device].stored_size(op) if isinstance(op, Weight) else op.type.nbytes)
                own.offsets[op] = own.sizes[kind]
                own.sizes[kind] += size
                own.by_layer[node.layer] += size
                if isinstance(op, Cache):
                    spare = op.type.nbytes // op.type.bounds[0] * op.for_snapshots
                    own.cache_parts["state" if op.holds == "state" else "kv_cache"] += size - spare
                    own.cache_parts["snapshots"] += spare
        for name, arena in phase.arenas.items():
            result[name].sizes["compute"] = result[name].arena = max(result[name].arena, arena.size)
        if _flows_one_way(phase):
            incoming |= arriving
    _add_staging(result, devices, incoming)
    if any(map(rank_of, devices)):
        _add_mailboxes(result, devices, phases)
    return result


def _flows_one_way(phase: Phase) -> bool:
    """Whether a step passes through several accelerators once each, so that the next can follow at its heels."""
    devices = phase.target.devices
    if sum(not devices[name].is_host for name in phase.arenas) < 2:
        return False
    later = [split.device for split in phase.splits][1:]
    return len(later) == len(set(later)) and not any(devices[name].is_host for name in later)


def _add_staging(result: Mapping[str, Footprint], devices: Mapping[str, Backend], incoming: Mapping[str, int]) -> None:
    """While the nth card of a pipeline works on one step, the inputs of n more are on their way to it."""
    used = [name for name, own in result.items() if own.total and not devices[name].is_host]
    for place, name in enumerate(used, 1):
        depth = sum(rank_of(other) == rank_of(name) for other in used[:place])
        staging = result[name].staging = devices[name].staging_size(depth * incoming[name])
        result[name].sizes["compute"] += staging.on_device
        if staging.on_host:
            result[host_beside(devices, name)].sizes["compute"] += staging.on_host


def _add_mailboxes(result: Mapping[str, Footprint], devices: Mapping[str, Backend], phases: Collection[Phase]) -> None:
    """A host has room for what every step in flight sends it, so no sender waits for a receiver that is busy."""
    steps = steps_in_flight(phases)
    for phase in phases:
        counts: Counter[tuple[int, int]] = Counter()
        for crossing in crossings(phase):
            size, sender, receiver = aligned(crossing.nbytes), crossing.sender, crossing.receiver
            outboxes = result[crossing.source if crossing.direct else host_beside(devices, crossing.source)].outboxes
            outboxes[receiver] = max(outboxes.get(receiver, 0), size)
            if not crossing.direct:
                counts[sender, receiver] += steps
                inboxes = result[host_beside(devices, crossing.target)].inboxes
                count, largest = inboxes.get(sender, (0, 0))
                inboxes[sender] = max(count, counts[sender, receiver]), max(largest, size)
    for own in result.values():
        own.sizes["compute"] += own.mailbox_bytes
