"""Drafts from the model's own block for multi-token prediction.

It guesses from a token and the hidden state of the one before. The model's own steps keep that block's cache up to date
in the same pages as the others, so it shares their prefixes, and what a draft writes there the next step overwrites.
"""

from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ...models.common.step import HIDDEN
from ...scheduler.runner import Pending
from ...scheduler.trials import MTP, SHORT_HEAD
from ..batching.generation import Generation
from ..batching.schedule import Slot, Work
from ..session import Logits, Session
from .short_head import are_common


class MultiTokenPrediction:
    def __init__(self, session: Session, vocab_size: int) -> None:
        self._session, self._vocab_size = session, vocab_size
        self._hidden: WeakKeyDictionary[Generation, dict[int, Logits]] = WeakKeyDictionary()
        """From each reply's latest step, by the sequence's length."""

    def observe(self, step: Sequence[Work], pending: Pending) -> None:
        rows = iter(pending.output(HIDDEN).copy())
        for work in step:
            length = len(self._session.cache.tokens[work.slot.sequence])
            self._hidden[work.slot.generation] = {length + row: next(rows) for row in range(1 - work.rows, 1)}

    def draft(self, wanted: Sequence[tuple[Slot, int]], running: Collection[Slot]) -> list[list[int]]:
        session, cache, runners = self._session, self._session.cache, self._session.loaded.runners
        is_short = MTP + SHORT_HEAD in runners and are_common(slot.generation.tokens for slot, _ in wanted)
        runner = runners[MTP + SHORT_HEAD * is_short]
        drafts: dict[Slot, list[int]] = {slot: [] for slot, _ in wanted}
        latest = {}
        for slot, count in wanted:
            hidden = self._hidden.get(slot.generation, {}).get(len(cache.tokens[slot.sequence]))
            if hidden is not None and cache.reserve(slot.sequence, 1 + count, tentative=count):
                latest[slot] = slot.generation.tokens[-1], hidden
        while going := [slot for slot, count in wanted if slot in latest and len(drafts[slot]) < count]:
            spans = [(s.sequence, len(cache.tokens[s.sequence]) + len(drafts[s]), [latest[s][0]]) for s in going]
            inputs, sizes = session.addressing(spans, range(len(going)))
            runner.run({**inputs, HIDDEN: np.stack([latest[slot][1] for slot in going])}, sizes)
            guesses = runner.output("logits", sizes)[:, : self._vocab_size].argmax(-1).tolist()
            for slot, guess, hidden in zip(going, guesses, runner.output(HIDDEN, sizes).copy(), strict=True):
                drafts[slot].append(guess)
                latest[slot] = guess, hidden
        return list(drafts.values())

    def reset(self) -> None:
        self._hidden.clear()
