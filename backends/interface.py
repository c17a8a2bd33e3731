"""What the passes and the scheduler may ask of a device."""

from __future__ import annotations

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..graph.dtypes import I32
from ..graph.lazy import lazy
from ..graph.node import Node
from ..graph.ops import Weight
from ..graph.record import record
from ..graph.types import Sizes, Symbol, TensorType

ALIGNMENT = 256
"""Every tensor starts at a multiple of this many bytes."""
SMALL_INPUT = 256 << 10
"""A card's inputs of up to so many bytes lie side by side, as sending them costs about what starting a copy does."""

BufferKind = Literal["weights", "cache", "compute"]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def rank_of(device: str) -> int:
    """Devices of a cluster have names like `rank1/cpu`. A process on its own is rank 0, and its names are bare."""
    return int(device[len("rank") : device.index("/")]) if "/" in device else 0


def local_name(device: str) -> str:
    return device.rpartition("/")[2]


def host_beside(devices: Mapping[str, Backend], device: str) -> str:
    """The host of a device's rank."""
    return next(name for name, other in devices.items() if other.is_host and rank_of(name) == rank_of(device))


@record
class Support:
    """True, or else the reason why not."""

    refusal: str | None = None

    def __bool__(self) -> bool:
        return self.refusal is None


SUPPORTED = Support()


class WeightData(Protocol):
    """A weight's bytes as GGUF stores them. Leading axes count as rows."""

    @property
    def type(self) -> TensorType: ...

    @property
    def window(self) -> Callable[[], NDArray[np.uint8]] | None:
        """Shows it where it lies in the file, as `Tensor.stored` does. None if it needs a conversion."""

    def rows(self, span: slice) -> NDArray[np.uint8]: ...

    def release(self) -> None:
        """Drop from resident memory what `rows` brought in."""


@dataclass(eq=False)
class Buffer:
    kind: BufferKind
    memory: NDArray[np.uint8]

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    @lazy
    def address(self) -> int:
        return int(self.memory.ctypes.data)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value's place in a buffer. The offset counts bytes; the strides count values."""

    buffer: Buffer
    offset: int
    type: TensorType
    strides: tuple[int, ...]
    dense_weight: bool = False
    """It is a weight that must lie in row-major order."""

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    def bytes(self, count: int) -> NDArray[np.uint8]:
        return self.buffer.memory[self.offset : self.offset + count]

    def stored(self) -> NDArray[np.uint8]:
        """In GGUF's layout: [..., rows, a row's bytes]. In a mapped file, other rows may lie between its own."""
        if self.buffer.memory.ndim > 1:
            return self.buffer.memory
        return self.bytes(self.type.nbytes).reshape(*self.type.bounds[:-1], -1)

    def array(self, sizes: Sizes) -> NDArray[Any]:
        """An f32 or i32 value in host memory, at this step's sizes."""
        symbols, latest = self._latest_view
        key = symbols(sizes)
        if key not in latest:  # decode steps nearly all have the same sizes, and run with cold caches
            latest.clear()
            latest[key] = self._at_bounds[tuple(map(slice, self.type.resolve(sizes)))]
        return latest[key]

    @lazy
    def _latest_view(self) -> tuple[Callable[[Sizes], object], dict[object, NDArray[Any]]]:
        names = [dim.name for dim in self.type.shape if isinstance(dim, Symbol)]
        return itemgetter(*names) if names else bool, {}

    @lazy
    def _at_bounds(self) -> NDArray[Any]:
        dtype = np.int32 if self.type.dtype == I32 else np.float32
        return np.ndarray(self.type.bounds, dtype, self.buffer.memory, self.offset, [4 * s for s in self.strides])


@record
class Bindings:
    """Where everything that a split touches lives."""

    results: Mapping[Node, tuple[Tensor, ...]]
    scratch: Mapping[Node, Tensor]
    freed: Mapping[Node, Sequence[Tensor]]
    """The values that nothing reads after each node."""

    def operands(self, node: Node) -> list[Tensor]:
        return [self.results[operand][0] for operand in node.inputs]


class Event(Protocol):
    def wait(self) -> None: ...


class Finished:
    """The event of work that was done by the time the call returned."""

    def wait(self) -> None:
        return


FINISHED = Finished()
Executable = Callable[[Sizes], Event]


class StatedRates(NamedTuple):
    """As on a data sheet: each is for a second, and None if the user left it out."""

    bandwidth: float | None = None
    operations: float | None = None
    link: float | None = None


NOT_STATED = StatedRates()


@record
class DeviceSettings:
    name: str
    budget: int | None = None
    """The bytes that a plan may use; None when unknown or unlimited."""
    budget_is_probed: bool = False
    refused_ops: frozenset[str] = frozenset()
    missed: tuple[str, ...] = ()
    """For the host: the cards that are present and cannot be used, each with the remedy."""
    stated: StatedRates = NOT_STATED
    doubts: tuple[str, ...] = ()
    """What in its description may not be what the user meant."""


class Staging(NamedTuple):
    """The bytes that transfers pass through. Both count as compute."""

    on_device: int = 0
    on_host: int = 0


class Best(NamedTuple):
    """The largest so many values of each row, of those in its first columns."""

    wanted: int
    among: int


class Backend(ABC):
    """One device. The questions need no hardware; only the methods that touch memory do.

    A device does its work in the order that it was given, and may return before it is done. Only `download`,
    `synchronize` and an event's `wait` wait for it.
    """

    is_host: bool = False
    reserve: int = 0
    """The bytes of the budget that are left for the driver and runtime."""
    threads: int = 1
    card_link: str | None = None
    """The torch.distributed back end that can send from this card's own memory, if there is one."""

    def __init__(self, settings: DeviceSettings) -> None:
        self.settings = settings
        self.name = settings.name
        self.buffers: list[Buffer] = []
        """All that is allocated now."""
        self.may_abandon: Callable[[], object] = bool
        """A device that works in the caller's thread calls it every few tenths of a second. It raises to end a step."""

    def supports_op(self, node: Node) -> Support:
        for name in node.op.refusable_as() if self.settings.refused_ops else ():
            if name in self.settings.refused_ops:
                return Support(f"/no-{name} was asked for")
        return self._supports_op(node)

    @abstractmethod
    def _supports_op(self, node: Node) -> Support: ...

    def offload_pays(self, node: Node) -> bool:
        """Whether to bring this node's weight over from the host for one step."""
        return False

    def stored_size(self, weight: Weight) -> int:
        return weight.type.nbytes

    def scratch_size(self, node: Node) -> int:
        return 0

    def staging_size(self, in_flight: int) -> Staging:
        """For a device in use. `in_flight` is how many bytes may be on their way to it while it is busy."""
        return Staging()

    def allocate_staging(self, staging: Staging) -> Buffer:
        """Called if there is any. Gives the host's part."""
        raise NotImplementedError

    @abstractmethod
    def allocate(self, kind: BufferKind, nbytes: int) -> Buffer: ...

    @abstractmethod
    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> None:
        """Store a weight in this device's layout. Of a stack of experts, `experts` may name the only ones needed."""

    def upload_weights(self, weights: Iterable[tuple[Tensor, WeightData]]) -> None:
        """A model's, in the order of their places."""
        for tensor, data in weights:
            self.upload_weight(tensor, data)

    def map_weight(self, data: WeightData) -> Tensor:
        """For a host, which can compute on a weight where it lies in the file. It allocates nothing."""
        assert data.window
        return Tensor(Buffer("weights", data.window()), 0, data.type, data.type.strides)

    @abstractmethod
    def download_weight(self, tensor: Tensor) -> WeightData:
        """A resident weight, so that another device can borrow it."""

    @abstractmethod
    def upload(self, tensor: Tensor, values: NDArray[Any], sizes: Sizes) -> None: ...

    @abstractmethod
    def download(self, tensor: Tensor, sizes: Sizes) -> NDArray[Any]:
        """Valid until the device next runs."""

    def upload_all(self, values: Sequence[tuple[Tensor, NDArray[Any]]], sizes: Sizes) -> None:
        """A step's inputs, in the order of their places."""
        for tensor, array in values:
            self.upload(tensor, array, sizes)

    def download_best(self, tensor: Tensor, sizes: Sizes, best: Best) -> NDArray[Any]:
        """As `download`, of a matrix. Any other value than the best may be lower, unless the row is not finite."""
        return self.download(tensor, sizes)

    def receive(self, tensor: Tensor, sender: Backend, source: Tensor, sizes: Sizes) -> None:
        """Copy a value from another device."""
        self.upload(tensor, sender.download(source, sizes), sizes)

    def copy_entry(self, tensor: Tensor, source: int, target: int) -> None:
        """Within a cache, from one page to another."""
        self.upload_entry(tensor, target, self.download_entry(tensor, source))

    def download_entry(self, tensor: Tensor, index: int) -> NDArray[np.uint8]:
        """A cache's page or slot, in this device's layout. Valid until the device next runs."""
        size = tensor.type.nbytes // tensor.type.bounds[0]
        return tensor.bytes((index + 1) * size)[index * size :]

    def upload_entry(self, tensor: Tensor, index: int, data: NDArray[np.uint8]) -> None:
        self.download_entry(tensor, index)[:] = data

    def arithmetic(self) -> str:
        """What decides the bits of its results, beside the graph and Seamline's own code."""
        return f"{type(self).__name__} {platform.machine()} numpy {np.__version__}"

    @abstractmethod
    def compile(self, nodes: Sequence[Node], bindings: Bindings) -> Executable:
        """Prepare a split's nodes from one transfer to the next. Calling the result submits them."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def share_threads(self, owner: Backend) -> None:  # noqa: B027 - most devices have none
        """Work on the threads of a like device, taking turns with its other users. Only `owner` closes them."""

    def free(self, buffer: Buffer) -> None:
        self.buffers.remove(buffer)

    def close(self) -> None:
        self.buffers.clear()
