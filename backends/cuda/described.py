"""What a card supports and how much memory it needs. None of it needs the card, a driver or torch."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from numpy.typing import NDArray

from ...errors import DeviceError
from ...graph.node import Node
from ...graph.ops import Weight
from ...graph.types import Sizes
from ..accelerator import batch_is_large
from ..interface import SUPPORTED, Backend, Bindings, BufferKind, DeviceSettings, Staging, Support, Tensor, WeightData
from .layout import PIECE_BYTES, layout_of
from .lowering import Traits, call_of, lower, tuning
from .lowering.call import Call, DeclinedError, buckets, power_of_two

TABLE_BYTES = 256 << 10
"""For the step's sizes and for rotary frequencies."""
_PINNED_PIECES = 4


class Card(Backend):
    reserve = 512 << 20

    def __init__(self, settings: DeviceSettings, capability: int, plain: frozenset[str] = frozenset()) -> None:
        super().__init__(settings)
        self.capability, self.traits = capability, Traits(capability, tuning.from_table, plain)

    def _supports_op(self, node: Node) -> Support:
        if not node.op.built_in:
            return Support("a plugin's op runs on the host")
        return _answer(call_of(node), self.traits)[0]

    def scratch_size(self, node: Node) -> int:
        return _answer(call_of(node), self.traits)[1] if node.op.built_in else 0

    def offload_pays(self, node: Node) -> bool:
        return batch_is_large(node)

    def stored_size(self, weight: Weight) -> int:
        return layout_of(weight.type).nbytes

    def staging_size(self, in_flight: int) -> Staging:
        # torch rounds pinned memory up to a power of two.
        return Staging(PIECE_BYTES + TABLE_BYTES, power_of_two(in_flight + _PINNED_PIECES * PIECE_BYTES))


@lru_cache(maxsize=4096)
def _answer(call: Call, traits: Traits) -> tuple[Support, int]:
    contexts = [traits.context(call, bucket) for bucket in buckets(call)]
    try:
        for context in contexts:
            lower(call, context)
    except DeclinedError as reason:
        return Support(str(reason)), 0
    return SUPPORTED, max(context.scratch_bytes for context in contexts)


class DescribedCard(Card):
    card_link: str | None = "nccl"

    def _absent(self) -> NoReturn:
        raise DeviceError(
            f"{self.name} is a described card, which can be planned for but runs nothing. "
            "Use `seamline plan`, or leave it out of `devices`."
        )

    def allocate(self, kind: BufferKind, nbytes: int) -> NoReturn:
        self._absent()

    def allocate_staging(self, staging: Staging) -> NoReturn:
        self._absent()

    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> NoReturn:
        self._absent()

    def download_weight(self, tensor: Tensor) -> NoReturn:
        self._absent()

    def upload(self, tensor: Tensor, values: NDArray[Any], sizes: Sizes) -> NoReturn:
        self._absent()

    def download(self, tensor: Tensor, sizes: Sizes) -> NoReturn:
        self._absent()

    def compile(self, nodes: Sequence[Node], bindings: Bindings) -> NoReturn:
        self._absent()

    def synchronize(self) -> NoReturn:
        self._absent()
