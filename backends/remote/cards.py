"""Sends values from one rank's card to another's, with no copy through either host.

Real cards use NCCL, whose waits hold up a stream and not the host. Interpreted ones make the same calls to gloo.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from ...errors import DeviceError
from ...graph.types import Sizes
from ..cuda.backend import CudaBackend
from ..cuda.tensors import card_bytes, extent
from ..interface import Backend, Tensor
from .launch import PATIENCE
from .mesh import Mesh
from .rendezvous import break_off, dist, gist, gloo_group

_SENDER, _RECEIVER = 0, 1


class CardLink:
    """One way, between two cards. Both ends must make it at the same time."""

    def __init__(self, mesh: Mesh, source: str, target: str, card: Backend) -> None:
        assert isinstance(card, CudaBackend)
        self._card, self._ends = card, f"{source} and {target}"
        self._sending: Any = None
        store, role = dist.PrefixStore(self._ends, mesh.store), _SENDER if card.name == source else _RECEIVER
        # The mesh notices a failure first, and can say whose it is.
        seconds = (PATIENCE + 1) * mesh.launch.timeout
        with self._on_the_card():
            self._group = (gloo_group if card.card_link == "gloo" else _nccl_group)(store, role, 2, seconds)
            mesh.on_failure.append(self.close)
            # NCCL connects at the first message, which must not be a warm step's.
            greet = self._group.send if role == _SENDER else self._group.recv
            greet([card.hardware.zeros(1)], 1 - role, 0).wait()
            card.hardware.synchronize()

    def send(self, source: Tensor, outbox: Tensor, sizes: Sizes) -> None:
        """Through a copy, so that the card can start its next step while the receiver is still busy."""
        if nbytes := extent(source, sizes):
            with self._on_the_card():
                if self._sending:
                    self._sending.wait()
                copy = card_bytes(outbox, nbytes).copy_(card_bytes(source, nbytes))
                self._sending = self._group.send([copy], _RECEIVER, 0)

    def receive(self, target: Tensor, sizes: Sizes) -> None:
        if nbytes := extent(target, sizes):
            with self._on_the_card():
                self._group.recv([card_bytes(target, nbytes)], _SENDER, 0).wait()

    def close(self) -> None:
        """Ends every wait, from any thread."""
        if self._card.card_link == "gloo":
            break_off(self._group)
        else:
            with suppress(RuntimeError):
                self._group.abort()

    @contextmanager
    def _on_the_card(self) -> Iterator[None]:
        try:
            with self._card.hardware.current():
                yield
        except RuntimeError as error:
            raise DeviceError(
                f"The link between {self._ends} failed: {gist(error)}. Start all the ranks again, each with cards "
                "of its own; NCCL_DEBUG=INFO shows more."
            ) from None


def _nccl_group(store: Any, rank: int, size: int, seconds: int) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=seconds)
    return dist.ProcessGroupNCCL(store, rank, size, options)
