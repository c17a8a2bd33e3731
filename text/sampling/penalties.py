"""The first steps of the sampler chain, which change logits: bias and penalties."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence

import numpy as np

from ...errors import OptionError
from .candidates import LOWEST, Logits, Scores
from .keywords import Sampling


class Penalties:
    def __init__(self, sampling: Sampling, vocab_size: int, end_ids: Iterable[int], history: Sequence[int]) -> None:
        self._sampling = sampling
        bias = dict(sampling.logit_bias)
        if bias and max(bias) >= vocab_size:
            raise OptionError(f"logit_bias names token {max(bias)}; this model's ids run from 0 to {vocab_size - 1}.")
        if sampling.ignore_eos:
            bias |= {token: -math.inf for token in end_ids if token < vocab_size}
        self._banned = np.array([token for token, value in bias.items() if value == -math.inf], np.intp)
        self._biased = np.array([token for token, value in bias.items() if value != -math.inf], np.intp)
        self._biases = np.array([bias[token] for token in self._biased], np.float64)

        penalties = (sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        self._window = 0 if penalties == (1, 0, 0) else sampling.repeat_last_n
        self._recent: deque[int] = deque()
        self._counts: Counter[int] = Counter()
        for token in history if self._window < 0 else history[max(0, len(history) - self._window) :]:
            self.record(int(token))

        self.only_bans = not len(self._biased) and not self._window
        self.bans: list[int] = self._banned.tolist()

    def record(self, token: int) -> None:
        if not self._window:
            return
        self._recent.append(token)
        self._counts[token] += 1
        if 0 < self._window < len(self._recent):
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]

    def apply(self, logits: Logits) -> Logits:
        """A changed copy."""
        sampling, adjusted = self._sampling, logits.copy()
        if len(self._biased):
            adjusted[self._biased] = _narrow(adjusted[self._biased] + self._biases)
        if self._counts:
            tokens = np.fromiter(self._counts.keys(), np.intp)
            counts = np.fromiter(self._counts.values(), np.float64)
            scores = adjusted[tokens].astype(np.float64)
            scores = np.where(scores > 0, scores / sampling.repeat_penalty, scores * sampling.repeat_penalty)
            adjusted[tokens] = _narrow(scores - counts * sampling.frequency_penalty - sampling.presence_penalty)
        if self.bans:
            adjusted[self._banned] = -np.inf
        return adjusted


def _narrow(scores: Scores) -> Scores:
    """Keep extreme settings within float32's range."""
    return np.minimum(np.maximum(scores, LOWEST), -LOWEST)
