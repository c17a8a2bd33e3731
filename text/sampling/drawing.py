"""The last steps of the sampler chain, which choose a token: the filters, the temperature and the draw."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from . import candidates
from .candidates import Logits, Positions, Scores
from .keywords import Sampling

SHORT_LIST = 128
"""Up to so many candidates, plain Python is faster than NumPy, whose code a step has pushed out of the caches."""
_FIRST_GUESS = 64
_LEAST_TEMPERATURE = 1e-200  # so that a quotient cannot overflow
_BLOCK, _STRIDE = 256, 31


class Drawer:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._scratch = np.empty(0, np.float32)
        self._uses_xtc = sampling.xtc_probability > 0 and sampling.xtc_threshold <= 0.5
        # Only the typical and XTC filters can remove the best token.
        keeps_best = sampling.typical_p == 1 and not self._uses_xtc
        self._is_argmax = keeps_best and sampling.temperature == sampling.dynatemp_range == 0
        self._is_plain = keeps_best and sampling.top_n_sigma <= 0 and sampling.min_keep <= 1
        self._is_plain &= sampling.dynatemp_range == 0
        self._is_short = 0 < sampling.top_k <= SHORT_LIST
        self._is_unfiltered = self._is_plain and (sampling.top_k, sampling.top_p, sampling.min_p) == (0, 1, 0)
        self.uniforms = _uniforms(sampling.seed)
        self.wanted = 1 if self._is_argmax or self._is_unfiltered else _FIRST_GUESS
        """How many of the best tokens `draw` needs."""
        if self._is_short and not self._is_argmax:
            self.wanted = sampling.top_k

    def draw(self, logits: Logits, tokens: list[int], scores: list[float]) -> int:
        """`tokens` are the `wanted` best ones, best first."""
        if self._is_argmax:
            return tokens[0]
        if self._is_plain and self._is_short:
            return self._from_short_list(tokens, scores, None)
        if self._is_unfiltered:
            return self._from_all(logits, scores[0])
        if self._sampling.top_k or not self._is_plain:
            return self._from_array(logits, self._top_tokens(logits, tokens, scores[0]), None)
        return self._from_the_likely(logits, tokens, scores)

    @property
    def is_short_chain(self) -> bool:
        """Whether only the `wanted` best tokens matter, and only top-p, min-p and temperature act on them."""
        return self._is_argmax or (self._is_plain and self._is_short)

    def _from_short_list(self, tokens: list[int], scores: list[float], total: float | None) -> int:
        sampling, best, exp = self._sampling, scores[0], math.exp
        count = len(scores)
        if sampling.top_p < 1:
            cumulative = list(accumulate([exp(score - best) for score in scores]))
            count = bisect_left(cumulative, sampling.top_p * (total or cumulative[-1])) + 1
        floor = best + math.log(sampling.min_p) if sampling.min_p else -math.inf
        temperature = max(sampling.temperature, _LEAST_TEMPERATURE)
        cumulative = list(accumulate([exp((score - best) / temperature) for score in scores[:count] if score >= floor]))
        return tokens[bisect_right(cumulative, next(self.uniforms) * cumulative[-1])]

    def _from_the_likely(self, logits: Logits, tokens: list[int], scores: list[float]) -> int:
        """Without top-k. Top-p and min-p both keep the best tokens, so the others count only by their total weight."""
        sampling, best = self._sampling, scores[0]
        floor = best + math.log(sampling.min_p) if sampling.min_p else -math.inf
        total = float(self._weights(logits, best, 1).sum()) if sampling.top_p < 1 else None
        if scores[-1] < floor or (total and sum(math.exp(s - best) for s in scores) >= sampling.top_p * total):
            return self._from_short_list(tokens, scores, total)
        likely = candidates.at_least(logits, floor) if sampling.min_p or not total else self._nucleus(total)
        return self._from_array(logits, likely, total)

    def _nucleus(self, total: float) -> Positions:
        """Tokens that hold more than top-p of the weights in the scratch, and not many more tokens than that takes."""
        weights, spare = self._scratch, (1 - self._sampling.top_p) * total
        sample = np.sort(weights[::_STRIDE])
        guess = sample[max(0, int(np.searchsorted(sample.cumsum(), 0.7 * spare / _STRIDE)) - 1)]
        tokens = np.flatnonzero(weights >= guess)
        if total - weights[tokens].sum() < 0.95 * spare:
            return tokens
        return np.flatnonzero(weights >= min(spare / len(weights), 1))  # the rest cannot add up to `spare`

    def _from_all(self, logits: Logits, best: float) -> int:
        """Draw a block and then a token in it, since a running sum of the whole row is slow."""
        weights = self._weights(logits, best, self._sampling.temperature)
        whole = len(weights) - len(weights) % _BLOCK
        blocks = np.append(weights[:whole].reshape(-1, _BLOCK).sum(axis=1), weights[whole:].sum())
        start = _BLOCK * self._pick(blocks.astype(np.float64))
        return start + self._pick(weights[start : start + _BLOCK].astype(np.float64))

    def _top_tokens(self, logits: Logits, best_tokens: list[int], best: float) -> Positions:
        sampling = self._sampling
        tokens = np.array(best_tokens) if self._is_short else candidates.top_k(logits, sampling.top_k)
        if sampling.top_n_sigma > 0:
            return tokens[
                candidates.at_least(logits[tokens], candidates.sigma_floor(logits, best, sampling.top_n_sigma))
            ]
        return tokens

    def _from_array(self, logits: Logits, tokens: Positions, total: float | None) -> int:
        sampling, least = self._sampling, max(1, self._sampling.min_keep)
        scores = logits[tokens].astype(np.float64)

        def keep(positions: Positions) -> None:
            nonlocal tokens, scores
            tokens, scores = tokens[positions], scores[positions]

        if sampling.typical_p < 1:
            keep(candidates.typical(scores, sampling.typical_p, least))
        if sampling.top_p < 1:
            keep(candidates.top_p(scores, sampling.top_p, least, total))
        if sampling.min_p > 0:
            keep(candidates.min_p(scores, sampling.min_p, least))
        if self._uses_xtc and next(self.uniforms) < sampling.xtc_probability:
            keep(candidates.exclude_top_choices(scores, sampling.xtc_threshold, least))
        temperature = self._temperature(scores)
        if temperature == 0:
            return int(tokens[scores.argmax()])
        return int(tokens[self._pick(np.exp((scores - scores.max()) / max(temperature, _LEAST_TEMPERATURE)))])

    def _temperature(self, scores: Scores) -> float:
        sampling = self._sampling
        if not sampling.dynatemp_range:
            return sampling.temperature
        lowest = max(0.0, sampling.temperature - sampling.dynatemp_range)
        span = sampling.temperature + sampling.dynatemp_range - lowest
        return lowest + span * math.pow(min(max(candidates.entropy_share(scores), 0), 1), sampling.dynatemp_exponent)

    def _pick(self, weights: Scores) -> int:
        cumulative = weights.cumsum()
        return int(np.searchsorted(cumulative, next(self.uniforms) * cumulative[-1], side="right"))

    def _weights(self, logits: Logits, best: float, temperature: float) -> Logits:
        """In the scratch, as fresh memory of this size is slow to touch. The best token's is 1."""
        if len(self._scratch) != len(logits):
            self._scratch = np.empty(len(logits), np.float32)
        weights = self._scratch
        with np.errstate(over="ignore"):
            np.subtract(logits, np.float32(best), out=weights)
            if temperature != 1:
                weights *= np.float32(1 / max(temperature, 1e-38))
        return np.exp(weights, out=weights)


def _uniforms(seed: int | None) -> Iterator[float]:
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.random(256).tolist()
