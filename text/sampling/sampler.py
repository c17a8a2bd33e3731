"""The chain: processors, bias, penalties, grammar, top-n-sigma, top-k, typical, top-p, min-p, XTC, temperature."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from ...errors import NumericsError, OptionError
from . import candidates
from .candidates import Logits, Positions
from .constraint import Constraint
from .drawing import Drawer
from .keywords import Sampling
from .penalties import Penalties
from .processors import Processors

_MOST_STRUCK_TOKENS = 32


class Kernel(Protocol):
    """A compiled stand-in for `candidates.ranked`, and for a plain `Drawer.draw` among the tokens that it ranked."""

    def rank(self, logits: Logits, k: int) -> tuple[Positions, bool]: ...

    def draw(self, uniform: float, total: float | None) -> int: ...

    def sample(self, logits: Logits, uniform: float) -> int: ...


class Sampler:
    """Draws the tokens of one reply. `history` is the prompt, which the penalties count too.

    `new_kernel` is called by the first `sample`, so that only the thread that samples compiles anything.
    Logits after the first `known_tokens` are padding, and are never drawn.
    """

    def __init__(
        self,
        sampling: Sampling,
        vocab_size: int,
        end_ids: Iterable[int],
        history: Sequence[int],
        constraint: Constraint | None = None,
        new_kernel: Callable[..., Kernel] | None = None,
        known_tokens: int | None = None,
    ) -> None:
        self._sampling, self._constraint, self._new_kernel = sampling, constraint, new_kernel
        self._vocab_size, self._drawable = vocab_size, min(vocab_size, known_tokens or vocab_size)
        self._penalties = penalties = Penalties(sampling, vocab_size, end_ids, history)
        self._drawer = Drawer(sampling)
        self._uniforms = self._drawer.uniforms
        self._processors = Processors(sampling.processors, history) if sampling.processors else None
        self._adjusts = bool(constraint or self._processors or penalties.bans or not penalties.only_bans)
        self._kernel: Kernel | None = None
        self._whole_chain: Callable[[Logits, float], int] | None = None

    @property
    def _reads_only_best(self) -> tuple[int, int] | None:
        """If the rest cannot change a draw: how many of the largest logits it reads, and among how many."""
        bans = self._penalties.bans
        only_few_bans = not self._constraint and self._penalties.only_bans and len(bans) <= _MOST_STRUCK_TOKENS
        is_enough = only_few_bans and self._drawer.needs_only_best and not self._processors
        return (self._drawer.wanted + len(bans), self._drawable) if is_enough else None

    def sample(self, logits: Logits) -> int:
        """Draw the next token and remember it. `logits` is left unchanged, and must be finite."""
        if self._whole_chain and (token := self._whole_chain(logits, next(self._uniforms))) >= 0:
            return token
        if logits.shape != (self._vocab_size,):
            raise OptionError(f"Logits have shape {logits.shape}; sampling needs one row of {self._vocab_size}.")
        if self._new_kernel and not self._kernel:
            self._start_kernel(self._new_kernel)
        logits, best = self._adjusted(logits)
        tokens, total = self._drawer.shortlist(logits, best)
        if self._kernel and self._drawer.is_plain and tokens is best:
            token = self._kernel.draw(next(self._uniforms), total)
        else:
            token = self._drawer.draw(logits, best, tokens, total)
        return self._remember(token)

    def force(self, token: int) -> bool:
        """Take this as the next token, unless the grammar forbids it."""
        if self._constraint and not self._constraint.allowed()[token]:
            return False
        self._remember(token)
        return True

    def _remember(self, token: int) -> int:
        self._penalties.record(token)
        if self._processors:
            self._processors.record(token)
        if self._constraint:
            self._constraint.advance(token)
        return token

    def _start_kernel(self, new_kernel: Callable[..., Kernel]) -> None:
        sampling, penalties = self._sampling, self._penalties
        is_whole = self._reads_only_best is not None
        self._kernel = new_kernel(
            self._vocab_size,
            self._drawable,
            top_k=self._drawer.wanted,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            temperature=sampling.temperature,
            bans=penalties.bans if is_whole else (),
        )
        self._whole_chain = self._kernel.sample if is_whole else None

    def _adjusted(self, logits: Logits) -> tuple[Logits, Positions]:
        """The logits after bias, penalties and grammar, without the padding; and their best tokens."""
        best, is_finite = self._rank(logits, 1 if self._adjusts else self._drawer.wanted)
        if not is_finite:
            token = int(np.isfinite(logits).argmin())
            raise NumericsError(
                f"The logit of token {token} is {logits[token]}. The weights may be damaged; try another copy."
            )
        if self._adjusts:
            if self._processors:
                processed = self._processors.apply(logits)
                logits = self._penalties.apply(processed)
                np.putmask(logits, processed == -np.inf, -np.inf)  # a bias or a penalty would make them finite
            else:
                logits = self._penalties.apply(logits)
            if self._constraint:
                np.putmask(logits, ~self._constraint.allowed(), -np.inf)
            best, _ = self._rank(logits, self._drawer.wanted)
        if not len(best):
            if self._processors:
                raise OptionError("logits_processor leaves no token that may come next. Let it ban fewer.")
            if self._constraint:
                raise OptionError("The schema or grammar allows no token that is not banned. Check logit_bias.")
            raise OptionError("logit_bias and ignore_eos ban every token. Leave at least one.")
        return logits[: self._drawable], best

    def _rank(self, logits: Logits, k: int) -> tuple[Positions, bool]:
        if self._kernel:
            return self._kernel.rank(logits, k)
        logits = logits[: self._drawable]
        return candidates.ranked(logits, k), bool(np.isfinite(logits).all())
