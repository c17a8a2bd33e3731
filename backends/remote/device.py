"""A device of another rank. It answers the planner's questions as its owner would, and holds nothing here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NoReturn

from numpy.typing import NDArray

from ...errors import UnsupportedError
from ...graph.node import Node
from ...graph.ops import Weight
from ...graph.types import Sizes
from ..cpu.backend import CpuBackend
from ..cpu.isa import ISAS
from ..cuda.described import Card, DescribedCard
from ..interface import Backend, Bindings, BufferKind, DeviceSettings, Staging, Support, Tensor, WeightData, local_name
from ..reference import ReferenceBackend
from ..sim import SimBackend


def offer_of(device: Backend) -> dict[str, Any]:
    """All that a device's sizes and refusals depend on, as JSON."""
    offer = asdict(device.settings) | {"refused_ops": sorted(device.settings.refused_ops)}
    if isinstance(device, CpuBackend):
        offer |= {"isa": device.isa.name, "threads": device.threads}
    if isinstance(device, Card):
        offer |= {"capability": device.capability, "plain": sorted(device.traits.plain), "link": device.card_link}
    return offer


def offered_device(offer: Mapping[str, Any]) -> Backend:
    settings = DeviceSettings(offer["name"], offer["budget"], offer["budget_is_probed"])
    settings = replace(settings, refused_ops=frozenset(offer["refused_ops"]), missed=tuple(offer["missed"]))
    if "isa" in offer:
        return RemoteDevice(CpuBackend(settings, offer["threads"], ISAS[offer["isa"]]))
    if "capability" in offer:
        card = DescribedCard(settings, offer["capability"], frozenset(offer["plain"]))
        card.card_link = offer["link"]
        return RemoteDevice(card)
    return RemoteDevice((ReferenceBackend if local_name(settings.name) == "reference" else SimBackend)(settings))


class RemoteDevice(Backend):
    def __init__(self, twin: Backend) -> None:
        """`twin` is a back end like the owner's, and is only asked questions."""
        super().__init__(twin.settings)
        self._twin = twin
        self.is_host, self.reserve = twin.is_host, twin.reserve
        self.threads, self.card_link = twin.threads, twin.card_link

    def _supports_op(self, node: Node) -> Support:
        return self._twin.supports_op(node)

    def offload_pays(self, node: Node) -> bool:
        return self._twin.offload_pays(node)

    def stored_size(self, weight: Weight) -> int:
        return self._twin.stored_size(weight)

    def scratch_size(self, node: Node) -> int:
        return self._twin.scratch_size(node)

    def staging_size(self, in_flight: int) -> Staging:
        return self._twin.staging_size(in_flight)

    def _elsewhere(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.name} is on another rank, so its nodes cannot be read or timed from here. Do that in one process."
        )

    def allocate(self, kind: BufferKind, nbytes: int) -> NoReturn:
        self._elsewhere()

    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> NoReturn:
        self._elsewhere()

    def download_weight(self, tensor: Tensor) -> NoReturn:
        self._elsewhere()

    def upload(self, tensor: Tensor, values: NDArray[Any], sizes: Sizes) -> NoReturn:
        self._elsewhere()

    def download(self, tensor: Tensor, sizes: Sizes) -> NoReturn:
        self._elsewhere()

    def compile(self, nodes: Sequence[Node], bindings: Bindings) -> NoReturn:
        self._elsewhere()

    def synchronize(self) -> None:
        return
