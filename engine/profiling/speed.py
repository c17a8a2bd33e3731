"""Times prefill and decode the way llama-bench does: random tokens, no sampling, after a warm-up."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...errors import OptionError
from ..session import Session
from .random_work import RandomWork


@dataclass(frozen=True)
class Speeds:
    """Tokens per second of each run, summed over the sequences. Empty if that phase was left out."""

    prefill: list[float]
    decode: list[float]

    @property
    def medians(self) -> tuple[float | None, float | None]:
        prefill, decode = (statistics.median(runs) if runs else None for runs in (self.prefill, self.decode))
        return prefill, decode


def measure_speed(session: Session, prompt: int, generate: int, depth: int, repeats: int) -> Speeds:
    if session.model.options.asks_for_drafts:
        raise OptionError("This benchmark feeds random tokens, so there is nothing to guess. Drop --draft.")
    random_work = RandomWork(session, max(prompt, generate), depth)

    def speed(work: Callable[[int], None], count: int) -> float:
        random_work.reset()
        start = time.perf_counter()
        work(count)
        return count * len(random_work.sequences) / (time.perf_counter() - start)

    def runs(work: Callable[[int], None], count: int, warm_up: int) -> list[float]:
        return [speed(work, n) for n in (warm_up, *[count] * repeats)][1:] if count else []

    return Speeds(runs(random_work.prefill, prompt, prompt), runs(random_work.decode, generate, 1))
