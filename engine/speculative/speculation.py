"""Guesses at a reply's next tokens, which one step then checks all at once.

Each position is still sampled in turn from the model's own logits, and a guess is kept only if it equals that
sample. So guesses change the speed, and never the reply.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from time import perf_counter
from typing import Protocol
from weakref import WeakKeyDictionary

from ...options import AUTO
from ...scheduler.runner import Pending
from ..batching.generation import Generation
from ..batching.schedule import Slot, Work
from ..session import Session
from .draft_plan import is_all_on_cpu
from .lookup import Lookup
from .mtp import MultiTokenPrediction
from .odds import Bet, HitRate, StepCosts

_USUAL_CHANCE_OF_A_MODEL = 0.7


class Drafter(Protocol):
    def draft(self, wanted: Sequence[tuple[Slot, int]], running: Collection[Slot]) -> list[list[int]]:
        """For each slot, up to that many tokens that may come next."""

    def reset(self) -> None:
        """After an interruption."""


@dataclass
class _Reply:
    lookup: Lookup = field(default_factory=Lookup)
    model_hits: HitRate = field(default_factory=lambda: HitRate(_USUAL_CHANCE_OF_A_MODEL))
    is_models_turn: bool = False


class Speculation:
    """For each reply and step it takes a draft by lookup, one from the model that drafts, or none: whichever pays."""

    def __init__(self, session: Session, drafter: Drafter | None) -> None:
        self._session, self._drafter = session, drafter
        self._most = session.model.options.most_drafted
        self._replies: WeakKeyDictionary[Generation, _Reply] = WeakKeyDictionary()
        self._costs = StepCosts()
        # Elsewhere a step's size changes its last bits, and a run would not repeat if timings decided that.
        self._is_timed = is_all_on_cpu(session.plan)
        self._last_end = self._drafting_seconds = 0.0
        self._guessed = self.drafted = self.accepted = 0

    def leaves_alone(self, work: Work) -> bool:
        """Whether the only reply can go on by one token, with no more word from here than `timed`."""
        generation = work.slot.generation
        if not self._drafter and not self._reply_of(generation).lookup.chance(generation.tokens):
            return True
        is_observed = isinstance(self._drafter, MultiTokenPrediction)
        return not (is_observed or self._choose(generation, Bet(self._costs, 1), self._most))

    def extend(self, step: Sequence[Work], running: Collection[Slot]) -> None:
        """Add drafts to a step's replies, within the tokens, rows of logits and pages that it leaves unused."""
        session, tokens = self._session, sum(len(work.tokens) for work in step)
        room = min(
            session.batch - tokens, session.most_rows - sum(work.rows for work in step), self._spare_states(step)
        )
        bet, asked = Bet(self._costs, tokens), list[tuple[Work, int]]()
        for work in (work for work in step if work.rows == len(work.tokens) == 1):
            generation = work.slot.generation
            length, reply = self._choose(generation, bet, min(room, self._most)), self._reply_of(generation)
            room -= length
            if reply.is_models_turn:
                asked.append((work, length))
            elif length:
                self._add(work, reply.lookup.guesses(generation.tokens, length))
        if asked and self._drafter:
            began = perf_counter()
            drafts = self._drafter.draft([(work.slot, length) for work, length in asked], running)
            self._drafting_seconds, self._guessed = perf_counter() - began, sum(map(len, drafts))
            for (work, _), draft in zip(asked, drafts, strict=True):
                self._add(work, draft)

    def observe(self, step: Sequence[Work], pending: Pending) -> None:
        """Before the step's logits are read, since reading another output may displace them."""
        if isinstance(self._drafter, MultiTokenPrediction):
            self._drafter.observe(step, pending)

    def record(self, work: Work, accepted: int) -> None:
        """Takes the rest of the draft out of the cache."""
        cache, slot, drafted = self._session.cache, work.slot, work.rows - 1
        cache.cut(slot.sequence, len(cache.tokens[slot.sequence]) - drafted + accepted)
        if (reply := self._replies[slot.generation]).is_models_turn:
            reply.model_hits.record(accepted, accepted < drafted)
        self.drafted += drafted
        self.accepted += accepted

    def timed(self, tokens: int, replies: int = 1, has_prompt: bool = False) -> None:
        """At the end of each step."""
        now, drafting = perf_counter(), self._drafting_seconds
        if self._is_timed and not has_prompt:
            seconds_a_guess = self._guessed and drafting / self._guessed
            self._costs.record(tokens, now - self._last_end - drafting, tokens > replies, seconds_a_guess)
        else:
            self._costs.interrupt()
        self._last_end, self._drafting_seconds, self._guessed = now, 0, 0

    def reset(self) -> None:
        """After an interruption."""
        self.timed(0, has_prompt=True)
        if self._drafter:
            self._drafter.reset()

    def _choose(self, generation: Generation, bet: Bet, most: int) -> int:
        """The length of the reply's draft, which joins the bet."""
        reply, most = self._reply_of(generation), max(min(most, generation.tokens_left - 1), 0)
        offers = [(reply.lookup.chance(generation.tokens), 0.0)]
        offers += [(reply.model_hits.chance, self._costs.guess)] if self._drafter else []
        (_, length), (chance, guess) = max(((bet.best(odds, most, cost), (odds, cost)) for odds, cost in offers))
        bet.add(chance, length, guess)
        reply.is_models_turn = bool(length and guess)
        if not reply.is_models_turn:
            reply.model_hits.rest()
        return length

    def _add(self, work: Work, draft: list[int]) -> None:
        if self._session.cache.states:  # a reply leaves a snapshot at a marker, but only between steps
            markers = work.slot.generation.markers
            draft = list(takewhile(lambda token: token not in markers.control and token not in markers.others, draft))
        if draft and self._session.cache.reserve(work.slot.sequence, 1 + len(draft), tentative=len(draft)):
            work.tokens += draft
            work.rows += len(draft)

    def _spare_states(self, step: Sequence[Work]) -> int:
        """Each guess needs a state to return to. If the plan has none for that, it takes those that lie unused."""
        session = self._session
        if not session.cache.states:
            return session.batch
        has_prompt = any(len(work.tokens) > work.rows for work in step)  # its snapshots come first
        return session.model.most_drafted or (0 if has_prompt else session.cache.unused_states())

    def _reply_of(self, generation: Generation) -> _Reply:
        return self._replies.get(generation) or self._replies.setdefault(generation, _Reply())


def speculation_for(session: Session, vocab_size: int) -> Speculation | None:
    if session.model.drafts_itself:
        return Speculation(session, MultiTokenPrediction(session, vocab_size))
    if draft := session.model.draft:
        from .draft_model import DraftModel

        return Speculation(session, DraftModel(Session(draft, session.plan, session), vocab_size))
    options = session.model.options
    is_wanted = is_all_on_cpu(session.plan) if options.draft == AUTO else options.asks_for_drafts
    return Speculation(session, None) if is_wanted else None
