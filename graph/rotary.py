"""Rotary position embedding: its settings, and the frequencies that they give."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Yarn:
    """Scale only the pairs that turn few times over the original context."""

    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    """Whether the blend begins and ends at whole pairs."""


@dataclass(frozen=True)
class Rotary:
    dims: int
    """How many leading values of each head rotate."""
    base: float = 10000.0
    adjacent: bool = False
    """Pairs are neighbours. Otherwise value i pairs with value i + dims/2."""
    factor: float = 1.0
    """Divides the frequencies."""
    yarn: Yarn | None = None
    magnitude: float = 1.0
    """Multiplies cos and sin."""
    axes: tuple[int, ...] = ()
    """For positions on several axes, i32[tokens, axes]: the axis whose position turns each pair."""

    def frequencies(self) -> NDArray[np.float32]:
        """Radians per position, for each pair."""
        pairs = np.arange(self.dims // 2)
        plain = self.base ** (-2.0 * pairs / self.dims)
        scaled_share = np.ones(len(pairs))
        if self.yarn:
            yarn = self.yarn
            first, last = (
                self._pair_making(turns, yarn.original_context) for turns in (yarn.beta_fast, yarn.beta_slow)
            )
            if yarn.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.dims - 1)
            scaled_share = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
        return np.asarray(plain * (1 - scaled_share + scaled_share / self.factor), np.float32)

    def _pair_making(self, turns: float, context: int) -> float:
        return self.dims * math.log(context / (turns * 2 * math.pi)) / (2 * math.log(self.base))
