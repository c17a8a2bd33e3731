"""Calls the sampling kernel. It runs just after a step has emptied the caches, so this touches little of Python."""

import ctypes
import math
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .isa import Isa, best_isa
from .jit import address_of
from .kernels.sampling import draw_token

Logits = NDArray[np.float32]

_FLOAT32 = np.dtype(np.float32)


class SamplingKernel:
    """One reply's, for one thread at a time. The first one in a process compiles the kernel."""

    def __init__(
        self,
        vocab_size: int,
        drawable: int,
        *,
        top_k: int,
        top_p: float,
        min_p: float,
        temperature: float,
        bans: Sequence[int],
        isa: Isa | None = None,
    ) -> None:
        banned, tokens = array("q", bans), _zeros("q", top_k)
        self._numbers, self._result = _zeros("d", 2), _zeros("q", 3)
        scratch = (_zeros("q", 2 * (top_k + len(bans)) + 2), _zeros("d", top_k))
        settings = (top_p, math.log(min_p) if min_p else -math.inf, 1 / max(temperature, 1e-38))
        row = (vocab_size, drawable, object.__basicsize__, id(_FLOAT32))
        chain = (*struct.unpack("3q", struct.pack("3d", *settings)), _address(banned), len(banned))
        slots = array("q", [*row, *chain, *map(_address, (*scratch, self._numbers, tokens, self._result))])
        self._kept_alive = (slots, scratch, banned)
        self._function, self._slots, self._top_k = _function(isa or best_isa()), _address(slots), top_k
        self._tokens = np.frombuffer(tokens, np.int64)

    def sample(self, logits: Logits, uniform: float) -> int:
        """`rank` and `draw` in one call. -1 if the row has another shape or is not finite, or every token is banned."""
        self._numbers[0], result = uniform, self._result
        self._run(logits, self._top_k)
        return result[0] if result[2] else -1

    def rank(self, logits: Logits, k: int) -> tuple[NDArray[np.int64], bool]:
        """The `k` best tokens that are not banned, until the next call; and whether every logit is finite."""
        self._run(logits, min(k, self._top_k))
        return self._tokens[: max(self._result[1], 0)], bool(self._result[2])

    def draw(self, uniform: float, total: float | None) -> int:
        """One of the tokens that were ranked last."""
        self._numbers[0], self._numbers[1] = uniform, total or 0
        self._function(self._slots, 0, 0, 0)
        return int(self._result[0])

    def _run(self, logits: Logits, k: int) -> None:
        if type(logits) is np.ndarray:
            self._function(self._slots, id(logits), k, 0)
            if self._result[1] >= 0:
                return
        plain = np.empty(np.shape(logits), _FLOAT32)
        plain[...] = logits
        self._function(self._slots, id(plain), k, 0)


@cache
def _function(isa: Isa) -> Any:
    # It keeps the GIL: the call takes microseconds, and getting the lock back from another thread takes milliseconds.
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(address_of(draw_token(), isa))


def _zeros(code: str, count: int) -> "array[Any]":
    return array(code, [0]) * count


def _address(buffer: "array[Any]") -> int:
    return buffer.buffer_info()[0]
