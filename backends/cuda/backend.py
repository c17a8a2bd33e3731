"""The cuda back end: a card's buffers, and the work that is sent to it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from triton.errors import TritonError

from ...errors import DeviceError, DoesNotFitError, SeamlineWarning
from ...graph.node import Node
from ...graph.types import Sizes
from ..host_memory import ArrayWeight
from ..interface import (
    Backend,
    Best,
    Bindings,
    Buffer,
    BufferKind,
    DeviceSettings,
    Executable,
    Staging,
    Tensor,
    WeightData,
)
from .candidates import Candidates
from .described import Card
from .hardware import Hardware
from .layout import PIECE_BYTES, cache_planes, layout_of
from .lowering.call import Context, Pointer
from .repacking import restored
from .split import CompiledSplit, Submit
from .tables import Tables
from .tensors import CardBuffer, as_values, card_bytes, extent
from .transfers import Transfers
from .uploads import Uploads
from .weights import WeightLoader


class CudaBackend(Card):
    tables: Tables
    _transfers: Transfers
    _uploads: Uploads
    _loader: WeightLoader
    _candidates: Candidates

    def __init__(
        self,
        settings: DeviceSettings,
        capability: int,
        hardware: Hardware,
        graphs: bool,
        plain: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(settings, capability, plain)
        self.hardware, self._graphs = hardware, graphs
        if torch.distributed.is_available():
            self.card_link = (
                "gloo" if hardware.interpreted else "nccl" if torch.distributed.is_nccl_available() else None
            )
        self._splits: WeakSet[CompiledSplit] = WeakSet()

    def allocate(self, kind: BufferKind, nbytes: int) -> CardBuffer:
        try:
            buffer = CardBuffer(kind, np.zeros(0, np.uint8), self.hardware.zeros(nbytes))
        except torch.OutOfMemoryError:
            held, free = sum(buffer.nbytes for buffer in self.buffers), self.hardware.free_bytes()
            raise DoesNotFitError(
                f"{self.name} is out of memory: after {held / 2**20:,.0f} MiB it has {free / 2**20:,.0f} MiB free, and "
                f"{kind} needs {nbytes / 2**20:,.0f} MiB. Another program may have taken memory since the plan was "
                f"made. Try again, or set a limit, as in {self.name}@{(held + free) >> 20}MiB."
            ) from None
        self.buffers.append(buffer)
        return buffer

    def allocate_staging(self, staging: Staging) -> Buffer:
        memory = self.allocate("compute", staging.on_device).on_card
        try:
            self._transfers = Transfers(self.hardware, staging.on_host)
        except RuntimeError as error:
            raise DoesNotFitError(
                f"the system refused {staging.on_host >> 20} MiB of pinned memory for {self.name} ({_gist(error)}). "
                "Lower the batch, or free some of the host's memory."
            ) from None
        context = Context(self.capability, 1, self.traits.tuning)
        self._uploads = Uploads(self._transfers)
        self._loader = WeightLoader(self.hardware, self._transfers, memory[:PIECE_BYTES], context)
        self.tables = Tables(memory[PIECE_BYTES:], self._transfers)
        self._candidates = Candidates(self.hardware, self._transfers, self.tables, memory[:PIECE_BYTES])
        return Buffer("compute", self._transfers.memory)

    def upload_weight(self, tensor: Tensor, data: WeightData, experts: Iterable[int] | None = None) -> None:
        with self.failures():
            self._loader.load(card_bytes(tensor, layout_of(tensor.type).nbytes), data, experts)

    def download_weight(self, tensor: Tensor) -> WeightData:
        with self.failures():
            stored = self._transfers.fetch(card_bytes(tensor, layout_of(tensor.type).nbytes))
        return ArrayWeight(tensor.type, restored(stored, tensor.type))

    def upload(self, tensor: Tensor, values: NDArray[Any], sizes: Sizes) -> None:
        with self.failures():
            Uploads(self._transfers).send([(tensor, values)], sizes)  # those of the inputs stay as they are

    def upload_all(self, values: Sequence[tuple[Tensor, NDArray[Any]]], sizes: Sizes) -> None:
        with self.failures():
            self._uploads.send(values, sizes)

    def download_best(self, tensor: Tensor, sizes: Sizes, best: Best) -> NDArray[Any]:
        rows = None
        if tensor.strides[-1] == 1 and not self.traits.plain:
            with self.failures():
                logits = card_bytes(tensor, extent(tensor, sizes))
                rows = self._candidates.of(logits, tensor.type.resolve(sizes), tensor.strides[0], best)
        return self.download(tensor, sizes) if rows is None else rows

    def download(self, tensor: Tensor, sizes: Sizes) -> NDArray[Any]:
        """An empty value does not wait, so a prompt's batches follow one another without a gap."""
        with self.failures():
            return as_values(self._transfers.fetch(card_bytes(tensor, extent(tensor, sizes))), tensor, sizes)

    def copy_entry(self, tensor: Tensor, source: int, target: int) -> None:
        with self.failures(), self.hardware.current():
            for pages in _planes(tensor):
                self.hardware.copy(pages[target], pages[source])

    def download_entry(self, tensor: Tensor, index: int) -> NDArray[np.uint8]:
        with self.failures():
            return np.concatenate([self._transfers.fetch(pages[index]) for pages in _planes(tensor)])

    def upload_entry(self, tensor: Tensor, index: int, data: NDArray[np.uint8]) -> None:
        with self.failures():
            for pages in _planes(tensor):
                self._transfers.send(pages[index], data[: pages.shape[1]])
                data = data[pages.shape[1] :]

    def arithmetic(self) -> str:
        card = (
            "interpreted"
            if self.hardware.interpreted
            else " ".join([f"sm{self.capability}", *sorted(self.traits.plain)])
        )
        return f"{super().arithmetic()} {card} torch {torch.__version__} triton {triton.__version__}"

    def receive(self, tensor: Tensor, sender: Backend, source: Tensor, sizes: Sizes) -> None:
        if not isinstance(sender, CudaBackend) or source.strides != tensor.strides:
            super().receive(tensor, sender, source, sizes)
            return
        nbytes = extent(tensor, sizes)
        with self.failures():
            self._transfers.relay(card_bytes(tensor, nbytes), sender.hardware, card_bytes(source, nbytes))

    def compile(self, nodes: Sequence[Node], bindings: Bindings) -> Executable:
        self._splits.add(split := CompiledSplit(self, nodes, bindings))
        return split

    def view(self, pointer: Pointer) -> torch.Tensor:
        for buffer in self.buffers:
            if isinstance(buffer, CardBuffer) and 0 <= (start := pointer.address - buffer.address) < buffer.nbytes:
                return buffer.on_card[start : start + pointer.nbytes].view(getattr(torch, pointer.element))
        raise DeviceError(f"{self.name} was closed. Load the model again.")

    def captured(self, submit: Submit) -> Submit:
        if self._graphs:
            try:
                return self.hardware.capture(submit)
            except RuntimeError as error:
                self._graphs = False
                message = f"{self.name} cannot capture CUDA graphs ({_gist(error)}); it launches kernels one by one"
                warnings.warn(message, SeamlineWarning, stacklevel=2)
        return submit

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TritonError) as error:
            raise DeviceError(
                f"{self.name} failed: {_gist(error)}. `seamline check` with the same options names the node, "
                "and devices=cpu does without the card."
            ) from error

    def synchronize(self) -> None:
        with self.failures():
            self.hardware.synchronize()

    wait = synchronize
    """The card is its own event: its latest work is done when all of it is."""

    def free(self, buffer: Buffer) -> None:
        self.synchronize()
        super().free(buffer)
        _empty(buffer)
        self._uploads = Uploads(self._transfers)  # the last one's views would keep the memory

    def close(self) -> None:
        if not self.buffers:
            return
        with suppress(RuntimeError):  # a card that has failed is closed all the same
            self.hardware.synchronize()
        for split in self._splits:
            split.close()
        for name in ("tables", "_transfers", "_uploads", "_loader", "_candidates"):
            self.__dict__.pop(name, None)
        for buffer in self.buffers:
            _empty(buffer)
        super().close()
        with suppress(RuntimeError):
            self.hardware.release()


def _empty(buffer: Buffer) -> None:
    """Bindings and tracebacks may outlive a buffer, and must not keep its memory."""
    if isinstance(buffer, CardBuffer):
        buffer.on_card = torch.empty(0, dtype=torch.uint8)


def _gist(error: BaseException) -> str:
    while isinstance(error, TritonError) and error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if isinstance(error, TritonError) else 0].rstrip(".")


def _planes(cache: Tensor) -> list[torch.Tensor]:
    """Each has a row for every page or slot."""
    planes = card_bytes(cache, cache.type.nbytes).split_with_sizes(cache_planes(cache.type))
    return [plane.view(cache.type.bounds[0], -1) for plane in planes]
