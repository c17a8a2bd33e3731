"""How many guesses pay: from what steps have cost, and how often such guesses were right."""

from collections import deque

_USUAL_SLOPE, _USUAL_GUESS = 0.1, 0.15
"""In steps of one token: each further token of a step, and a model's guess. They hold until they are measured."""
_LEAST_SLOPE = 0.01
_TRUST, _LARGEST_SURPRISE = 0.3, 1.5
"""How far one timing moves an estimate. Any step may have been held up by something else."""
_CAUTION = 1.2
"""Costs count this much more, so that a toss-up is left alone."""
_PRIOR_WEIGHT, _KEPT_BY_A_GUESS, _KEPT_BY_A_REST = 2, 0.985, 0.995
_STEPS_TO_FADE, _FADING = 256, 0.9
"""Only guessing measures its cost. So one that forbids it must fade, or a busy moment would hold for good."""
_LONGEST_RUN = 64
"""Of steps with guesses. Only a plain one between them shows what they cost."""


class HitRate:
    """Of one kind of guess in one reply. Older guesses count less."""

    def __init__(self, usual: float) -> None:
        self._usual, self._hits, self._guesses = usual, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._hits + self._usual * _PRIOR_WEIGHT) / (self._guesses + _PRIOR_WEIGHT)

    def record(self, hits: int, missed: bool) -> None:
        """Nothing is known of the guesses after the first miss."""
        kept = _KEPT_BY_A_GUESS ** (hits + missed)
        self._hits, self._guesses = self._hits * kept + hits, self._guesses * kept + hits + missed

    def rest(self) -> None:
        """Misses fade, so that a drafter that was given up is tried again."""
        self._hits, self._guesses = self._hits * _KEPT_BY_A_REST, self._guesses * _KEPT_BY_A_REST


class StepCosts:
    """All are in steps of one token. Only neighbouring steps are compared, since speed drifts with depth and load."""

    def __init__(self) -> None:
        self.guess = _USUAL_GUESS
        self._slopes: dict[int, float] = {}
        self._latest = deque[tuple[int, float]](maxlen=2)
        self._run, self._longest_run, self._plain_steps = 0, 2, 0

    @property
    def wants_a_plain_step(self) -> bool:
        return self._run >= self._longest_run

    def of_step(self, tokens: int) -> float:
        slopes = self._slopes
        slope = slopes.get(tokens) or slopes.get(min(slopes, key=lambda n: abs(n - tokens), default=0), _USUAL_SLOPE)
        return 1 + slope * (tokens - 1)

    def record(self, tokens: int, seconds: float, has_guesses: bool, seconds_a_guess: float) -> None:
        if self.wants_a_plain_step:
            self._longest_run = min(self._longest_run + 2, _LONGEST_RUN)
        self._run = self._run + 1 if has_guesses else 0
        self._plain_steps += not has_guesses
        if self._plain_steps == _STEPS_TO_FADE:
            self._plain_steps, self.guess = 0, _faded(self.guess, _USUAL_GUESS)
            self._slopes = {size: _faded(slope, _USUAL_SLOPE) for size, slope in self._slopes.items()}
        self._latest.append((tokens, seconds))
        if self._latest[0][0] != tokens:
            (few, short), (many, long) = sorted(self._latest)
            seen = self.of_step(few) * long / short
            if seen > self.of_step(many) * _LARGEST_SURPRISE:  # look again soon
                self._longest_run = max(self._longest_run // 2, 1)
            cost = _moved(self.of_step(many), seen)
            self._slopes[many] = max((cost - 1) / (many - 1), _LEAST_SLOPE)
        if seconds_a_guess:
            self.guess = _moved(self.guess, seconds_a_guess / seconds * self.of_step(tokens))

    def interrupt(self) -> None:
        """The next step has no neighbour to be compared with."""
        self._latest.clear()


class Bet:
    """A step that is being filled with guesses."""

    def __init__(self, costs: StepCosts, tokens: int) -> None:
        self._costs, self._size = costs, tokens
        self._expected, self._drafting, self._plain = float(tokens), 0.0, costs.of_step(tokens)

    def best(self, chance: float, most: int, guess: float = 0) -> tuple[float, int]:
        """The most tokens for a unit of time that a further draft can give, and the length that does."""
        expected, rates = self._expected, []
        for length in range(1 if self._costs.wants_a_plain_step else most + 1):
            extra = self._costs.of_step(self._size + length) - self._plain + self._drafting + length * guess
            rates.append(expected / (self._plain + _CAUTION * max(extra, 0)))
            expected += chance ** (length + 1)
        return max(rates), rates.index(max(rates))

    def add(self, chance: float, length: int, guess: float = 0) -> None:
        self._expected += sum(chance**n for n in range(1, length + 1))
        self._size, self._drafting = self._size + length, self._drafting + length * guess


def _moved(estimate: float, seen: float) -> float:
    return estimate + _TRUST * (min(max(seen, estimate / _LARGEST_SURPRISE), estimate * _LARGEST_SURPRISE) - estimate)


def _faded(cost: float, usual: float) -> float:
    return max(cost * _FADING, min(cost, usual))
