"""Guesses at a reply's next tokens, which one step then checks all at once.

Each position is still sampled in turn from the model's own logits, and a guess is kept only if it equals that
sample. So guesses change the speed, and never the reply.
"""

from collections.abc import Collection, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from ...scheduler.runner import Pending
from ..batching.generation import Generation
from ..batching.schedule import Slot, Work
from ..session import Session
from .draft_model import DraftModel
from .lookup import Lookup
from .mtp import MultiTokenPrediction

_FIRST_LENGTH = 2
_LONGEST_REST = 128


class Drafter(Protocol):
    def draft(self, wanted: Sequence[tuple[Slot, int]], running: Collection[Slot]) -> list[list[int]]:
        """For each slot, up to that many tokens that may come next."""

    def reset(self) -> None:
        """After an interruption."""


class _Pace:
    """A reply's drafts grow while they hit. After each miss in a row it goes twice as long without one."""

    def __init__(self) -> None:
        self.length, self.rest, self._next_rest = _FIRST_LENGTH, 0, 0

    def record(self, drafted: int, accepted: int) -> None:
        self.length = max(self.length, 2 * drafted) if accepted == drafted else max(accepted + 1, drafted // 2)
        self.rest = 0 if accepted else self._next_rest
        self._next_rest = self._next_rest // 4 if accepted else min(2 * self._next_rest + 1, _LONGEST_REST)


class Speculation:
    def __init__(self, session: Session, drafter: Drafter) -> None:
        self._session, self.drafter = session, drafter
        self._most = session.model.options.most_drafted
        self._has_state = bool(session.plan.trial.cache_bytes("state"))
        self._paces: WeakKeyDictionary[Generation, _Pace] = WeakKeyDictionary()
        self.drafted = self.accepted = 0

    def extend(self, step: Sequence[Work], running: Collection[Slot]) -> None:
        """Add drafts to a step's replies, within the tokens, rows of logits and pages that it leaves unused."""
        session = self._session
        eager = [work for work in step if work.rows == len(work.tokens) == 1 and self._is_due(work.slot.generation)]
        tokens, rows = sum(len(work.tokens) for work in step), sum(work.rows for work in step)
        room = min(session.batch - tokens, session.most_rows - rows)
        room = min(room, self._most) if self._has_state else room  # each guess needs a slot to return to
        del eager[room:]
        if not eager:
            return
        share = min(room // len(eager), self._most)
        replies = [work.slot.generation for work in eager]
        lengths = [min(share, self._paces[reply].length, reply.tokens_left - 1) for reply in replies]
        drafts = self.drafter.draft([(work.slot, n) for work, n in zip(eager, lengths, strict=True)], running)
        for work, draft in zip(eager, drafts, strict=True):
            if draft and session.cache.reserve(work.slot.sequence, 1 + len(draft), tentative=len(draft)):
                work.tokens += draft
                work.rows += len(draft)

    def observe(self, step: Sequence[Work], pending: Pending) -> None:
        """Before the step's logits are read, since reading another output may displace them."""
        if isinstance(self.drafter, MultiTokenPrediction):
            self.drafter.observe(step, pending)

    def record(self, work: Work, accepted: int) -> None:
        """Takes the rest of the draft out of the cache."""
        cache, slot, drafted = self._session.cache, work.slot, work.rows - 1
        cache.cut(slot.sequence, len(cache.tokens[slot.sequence]) - drafted + accepted)
        self._paces[slot.generation].record(drafted, accepted)
        self.drafted += drafted
        self.accepted += accepted

    def _is_due(self, generation: Generation) -> bool:
        pace = self._paces.get(generation) or self._paces.setdefault(generation, _Pace())
        pace.rest -= 1
        return pace.rest < 0 and generation.tokens_left > 1


def speculation_for(session: Session, vocab_size: int) -> Speculation | None:
    if session.model.drafts_itself:
        return Speculation(session, MultiTokenPrediction(session, vocab_size))
    if draft := session.model.draft:
        return Speculation(session, DraftModel(Session(draft, session.plan, session), vocab_size))
    return Speculation(session, Lookup()) if session.model.options.draft else None
