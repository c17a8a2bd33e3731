"""The last steps of the sampler chain in NumPy, which defines them: the filters, the temperature and the draw.

The order in which `shortlist` gives tokens, and the count of random numbers drawn, decide what a seed's reply is.
"""

import math
from collections.abc import Iterator

import numpy as np

from . import candidates
from .candidates import Logits, Positions, Scores
from .keywords import Sampling

_MOST_RANKED, _FIRST_GUESS = 128, 64
_LEAST_TEMPERATURE = 1e-200  # so that a quotient cannot overflow
_BLOCK, _STRIDE = 256, 31


class Drawer:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._scratch = np.empty(0, np.float32)
        self.uniforms = _uniforms(sampling.seed)
        self._uses_xtc = sampling.xtc_probability > 0 and sampling.xtc_threshold <= 0.5
        # Only the typical, XTC and last filters can remove the best token.
        keeps_best = sampling.typical_p == 1 and not self._uses_xtc and sampling.dynatemp_range == 0
        keeps_best = keeps_best and not sampling.last_filter
        is_greedy, is_short = keeps_best and sampling.temperature == 0, 0 < sampling.top_k <= _MOST_RANKED
        self.is_plain = is_greedy or (keeps_best and sampling.top_n_sigma <= 0 and sampling.min_keep <= 1)
        """Whether nothing acts but top-k, top-p, min-p and the temperature."""
        self.needs_only_best = is_greedy or (self.is_plain and is_short)
        self._is_unfiltered = self.is_plain and (sampling.top_k, sampling.top_p, sampling.min_p) == (0, 1, 0)
        self.wanted = 1 if is_greedy or self._is_unfiltered else sampling.top_k if is_short else _FIRST_GUESS
        """How many of the best tokens `shortlist` needs."""

    def shortlist(self, logits: Logits, best: Positions) -> tuple[Positions | None, float | None]:
        """The tokens that may pass the filters: often `best` itself, and None if nothing is filtered.

        Also the weight of the whole row, if top-p counts tokens that were left out.
        """
        if self.needs_only_best:
            return best, None
        if self._is_unfiltered:
            return None, None
        sampling, highest = self._sampling, logits.item(best[0])
        if sampling.top_k or not self.is_plain:
            tokens = best if sampling.top_k == self.wanted else candidates.top_k(logits, sampling.top_k)
            if sampling.top_n_sigma > 0:
                floor = candidates.sigma_floor(logits, highest, sampling.top_n_sigma)
                tokens = tokens[candidates.at_least(logits[tokens], floor)]
            return tokens, None
        floor = highest + math.log(sampling.min_p) if sampling.min_p else -math.inf
        total = float(self._weights(logits, highest, 1).sum()) if sampling.top_p < 1 else None
        if logits.item(best[-1]) < floor or (total and self._scratch[best].sum(dtype=float) >= sampling.top_p * total):
            return best, total
        return candidates.at_least(logits, floor) if sampling.min_p or not total else self._nucleus(total), total

    def _nucleus(self, total: float) -> Positions:
        """Tokens that hold more than top-p of the weights in the scratch, and not many more tokens than that takes."""
        weights, spare = self._scratch, (1 - self._sampling.top_p) * total
        sample = np.sort(weights[::_STRIDE])
        guess = sample[max(0, int(np.searchsorted(sample.cumsum(), 0.7 * spare / _STRIDE)) - 1)]
        tokens = np.flatnonzero(weights >= guess)
        if total - weights[tokens].sum() < 0.95 * spare:
            return tokens
        return np.flatnonzero(weights >= min(spare / len(weights), 1))  # the rest cannot add up to `spare`

    def draw(self, logits: Logits, best: Positions, tokens: Positions | None, total: float | None) -> int:
        """`tokens` and `total` are the `shortlist`."""
        if tokens is None:
            return self._pick_by_blocks(self._weights(logits, logits.item(best[0]), self._sampling.temperature))
        tokens, scores = self._filtered(tokens, logits[tokens].astype(np.float64), total)
        temperature = self._temperature(scores)
        if temperature == 0:
            return int(tokens[scores.argmax()])
        scores = (scores - scores.max()) / max(temperature, _LEAST_TEMPERATURE)
        if last_filter := self._sampling.last_filter:
            tokens, scores = last_filter(tokens, scores)
        return int(tokens[self._pick(np.exp(scores - scores.max()))])

    def _filtered(self, tokens: Positions, scores: Scores, total: float | None) -> tuple[Positions, Scores]:
        sampling, least = self._sampling, max(1, self._sampling.min_keep)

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
        return tokens, scores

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

    def _pick_by_blocks(self, weights: Logits) -> int:
        """A block and then a token in it, since a running sum of a whole row is slow."""
        whole = len(weights) - len(weights) % _BLOCK
        blocks = np.append(weights[:whole].reshape(-1, _BLOCK).sum(axis=1), weights[whole:].sum())
        start = _BLOCK * self._pick(blocks.astype(np.float64))
        return start + self._pick(weights[start : start + _BLOCK].astype(np.float64))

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
