"""The sampler chain: bias, penalties, grammar, top-n-sigma, top-k, typical, top-p, min-p, XTC, temperature."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from ...errors import NumericsError, OptionError
from . import candidates
from .candidates import Logits
from .constraint import Constraint
from .drawing import Drawer
from .keywords import Sampling
from .penalties import Penalties

_MOST_STRUCK_TOKENS = 32


class Kernels(Protocol):
    """Compiled stand-ins for `candidates.ranked`, and for the whole of a usual chain."""

    def rank(self, logits: Logits, k: int) -> tuple[list[int], list[float], bool]: ...

    def short_chain(
        self, vocab_size: int, *, top_k: int, top_p: float, min_p: float, temperature: float, bans: Sequence[int]
    ) -> Callable[[Logits, float], int]: ...


class Sampler:
    """Draws the tokens of one reply. `history` is the prompt, which the penalties count too."""

    def __init__(
        self,
        sampling: Sampling,
        vocab_size: int,
        end_ids: Iterable[int],
        history: Sequence[int],
        constraint: Constraint | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        self._vocab_size, self._constraint = vocab_size, constraint
        self._penalties = penalties = Penalties(sampling, vocab_size, end_ids, history)
        self._drawer = drawer = Drawer(sampling)
        self._uniforms = drawer.uniforms
        self._rank = kernels.rank if kernels else candidates.ranked
        only_bans = constraint is None and penalties.only_bans
        self._adjusts = not only_bans or bool(penalties.bans)
        self._whole_chain = None
        if kernels and drawer.is_short_chain and only_bans and len(penalties.bans) <= _MOST_STRUCK_TOKENS:
            self._whole_chain = kernels.short_chain(
                vocab_size,
                top_k=drawer.wanted,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                temperature=sampling.temperature,
                bans=penalties.bans,
            )

    def sample(self, logits: Logits) -> int:
        """Draw the next token and remember it. `logits` is left unchanged, and must be finite."""
        if self._whole_chain and (token := self._whole_chain(logits, next(self._uniforms))) >= 0:
            return token
        if logits.shape != (self._vocab_size,):
            raise OptionError(f"Logits have shape {logits.shape}; sampling needs one row of {self._vocab_size}.")
        tokens, scores, finite = self._rank(logits, 1 if self._adjusts else self._drawer.wanted)
        if not finite:
            token = int(np.isfinite(logits).argmin())
            raise NumericsError(
                f"The logit of token {token} is {logits[token]}. The weights may be damaged; try another copy."
            )
        if self._adjusts:
            logits = self._penalties.apply(logits)
            if self._constraint:
                np.putmask(logits, ~self._constraint.allowed(), -np.inf)
            tokens, scores, _ = self._rank(logits, self._drawer.wanted)
        if not tokens:
            if self._constraint:
                raise OptionError("The schema or grammar allows no token that is not banned. Check logit_bias.")
            raise OptionError("logit_bias and ignore_eos ban every token. Leave at least one.")
        token = self._drawer.draw(logits, tokens, scores)
        self._penalties.record(token)
        if self._constraint:
            self._constraint.advance(token)
        return token
