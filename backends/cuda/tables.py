"""The small things that kernels read from device memory: each step's sizes, and constants."""

from collections.abc import Iterable

import numpy as np
import torch

from ...errors import UnsupportedError
from ...graph.types import Sizes, Symbol
from .lowering.call import Count, Counters, Table
from .transfers import Transfers

_SLOT = 16
"""Triton specialises a kernel to whether an address is a multiple of this."""
_MOST_SYMBOLS = 256
_UNKNOWN = -1


class Tables:
    def __init__(self, memory: torch.Tensor, transfers: Transfers) -> None:
        self._memory, self._transfers = memory, transfers
        self._slots: dict[str, int] = {}
        self._sizes: list[int] = []
        """As the card has them, once its work so far is done."""
        self._constants: dict[bytes | Counters, torch.Tensor] = {}
        self._end = _SLOT * _MOST_SYMBOLS

    def place(self, wanted: Count | Counters | Table) -> torch.Tensor:
        match wanted:
            case Count(Symbol(name)):
                if name not in self._slots:
                    _require_room(len(self._slots) < _MOST_SYMBOLS)
                    self._slots[name] = len(self._sizes)
                    self._sizes.append(_UNKNOWN)
                return self._memory[_SLOT * self._slots[name] :][:4].view(torch.int32)
            case Count(size):
                return self._constant(np.array(size, np.int32).tobytes()).view(torch.int32)
            case Counters(length):
                return self._constant(bytes(4 * length), wanted).view(torch.int32)
        assert isinstance(wanted, Table)
        return self._constant(wanted.content).view(torch.float32)

    def set_sizes(self, names: Iterable[str], sizes: Sizes) -> None:
        """It sends nothing if they are as before, as in most steps of a reply."""
        if changed := [name for name in names if self._sizes[self._slots[name]] != sizes[name]]:
            wanted = self._sizes.copy()
            for name in changed:  # if the copy is interrupted, the card may have either size
                wanted[self._slots[name]], self._sizes[self._slots[name]] = sizes[name], _UNKNOWN
            self._transfers.send(self._memory, np.repeat(np.array(wanted, np.int32), _SLOT // 4).view(np.uint8))
            self._sizes = wanted

    def _constant(self, content: bytes, counters: Counters | None = None) -> torch.Tensor:
        """Counters change during a launch, so they share no place with a constant 0."""
        if (key := counters or content) not in self._constants:
            _require_room(self._end + len(content) <= len(self._memory))
            place = self._memory[self._end : self._end + len(content)]
            self._transfers.send(place, np.frombuffer(content, np.uint8))
            self._end += -(-len(content) // _SLOT) * _SLOT
            self._constants[key] = place
        return self._constants[key]


def _require_room(there_is: bool) -> None:
    if not there_is:
        raise UnsupportedError("The graph has more distinct sizes and ropes than a card's tables hold. Use cpu.")
