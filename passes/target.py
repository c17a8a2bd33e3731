"""What the passes compile for: the devices, and the decisions that fitting or the user has made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..backends.interface import Backend, rank_of
from ..graph.node import Placement
from ..graph.record import record


@record
class Target:
    devices: Mapping[str, Backend]
    layers: Mapping[int, str] = field(default_factory=dict)
    """The layers that are not on the host. In a cluster, all of them."""
    head: str | None = None
    """Where the nodes after the last layer go, if not to the host. A graph without layers is all head."""
    input: str | None = None
    """Where the nodes before the first layer go, if not to the host."""
    pins: Mapping[str, Placement] = field(default_factory=dict)
    """By weight."""
    in_file: frozenset[str] = frozenset()
    """The host's weights that stay in the mapped file."""
    stream_through: str | None = None
    """The accelerator that may borrow host weights for large batches."""
    kv_offload: bool = True
    fuse_attention: bool = True
    activation_bits: int = 8
    skip_passes: frozenset[str] = frozenset()

    @property
    def hosts(self) -> list[str]:
        """The host, then the back end that runs what it declines. In a cluster, those of rank 0."""
        return self.hosts_on(0)

    def hosts_on(self, rank: int) -> list[str]:
        return [name for name, device in self.devices.items() if device.is_host and rank_of(name) == rank]


@dataclass
class Compilation:
    target: Target
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    """What did not go as meant, with the names of the nodes that it concerns."""

    def fall_back(self, what: str, node_name: str) -> None:
        self.fallbacks.setdefault(what, []).append(node_name)
