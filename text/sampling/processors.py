"""A caller's own functions on the logits. They get copies, and nothing that they return is trusted."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError, SeamlineError
from .candidates import LOWEST, Logits

LogitsProcessor = Callable[[NDArray[np.int64], Logits], Any]


def checked_processors(given: Any) -> tuple[LogitsProcessor, ...]:
    processors = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, processors)):
        raise OptionError(
            f"logits_processor is {reprlib.repr(given)}; it must be a function of (ids, logits), or a list of such."
        )
    return processors


class Processors:
    def __init__(self, processors: Sequence[LogitsProcessor], history: Sequence[int]) -> None:
        self._processors, self._ids = processors, np.array(history, np.int64)

    def record(self, token: int) -> None:
        self._ids = np.append(self._ids, token)

    def apply(self, logits: Logits) -> Logits:
        """A new array, of finite numbers and -inf."""
        for processor in self._processors:
            try:
                result = processor(self._ids.copy(), logits.copy())
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
                    raise
                # These would end every request of the step, or pass for the end of a stream.
                raise SeamlineError(f"logits_processor raised {error!r}. It must return the logits.") from error
            logits = _checked(result, logits.shape)
        return logits


def _checked(result: object, shape: tuple[int, ...]) -> Logits:
    try:
        array = np.asarray(result)
    except (TypeError, ValueError):
        array = np.empty(0, object)
    if array.dtype.kind not in "fiu" or array.shape != shape:
        what = f"an array of shape {array.shape}" if array.dtype.kind in "fiu" else reprlib.repr(result)
        raise OptionError(f"logits_processor returned {what}; it must return the logits, {shape[0]} numbers in a row.")
    scores = array.astype(np.float64)  # a copy, which its owner cannot change after the check
    if not (is_usable := scores < np.inf).all():
        token = int(is_usable.argmin())
        raise OptionError(f"logits_processor gave token {token} {scores[token]}; a logit must be finite, or -inf.")
    return np.where(scores == -np.inf, scores, scores.clip(LOWEST / 2, -LOWEST / 2)).astype(np.float32)
