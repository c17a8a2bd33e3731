"""Runs the open requests one step at a time, and tells each one's listener."""

from collections import deque
from contextlib import suppress

from ...backends.interface import Best
from ...errors import NumericsError, SeamlineError
from ...graph.record import record
from ...scheduler.runner import Pending
from ..attachment_inputs import UnreadableImageError
from ..session import Feed, Logits, Session, not_finite
from ..speculative.speculation import speculation_for
from .generation import Generation, Reply
from .schedule import Schedule, Work


@record
class Counts:
    waiting: int
    running: int
    pages: int
    free_pages: int
    """Those that hold only a prefix for later count as free."""
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    recomputed: int
    """How often a request gave up its pages to an older one."""
    steps: int


class AbandonedError(Exception):
    """Cuts a step short that nobody waits for any more."""


class Stepper:
    """Any thread may add to `submitted`, and call `counts`. The rest is for the step thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.vocab_size = min(session.vocab_size, session.embedded_tokens)
        self.submitted: deque[Generation] = deque()
        self._open: dict[Generation, None] = {}
        self._schedule = Schedule(session)
        self._speculation = speculation_for(session, self.vocab_size)
        self._in_flight: deque[tuple[list[Work], Pending]] = deque()
        self._lone: Work | None = None
        """The only open request, once it decodes. Its steps need no schedule."""
        self._steps = self._generated = 0

    def counts(self) -> Counts:
        schedule, pools = self._schedule, self._session.cache.pools
        return Counts(
            waiting=len(self.submitted) + len(schedule.waiting),
            running=len(schedule.running),
            pages=sum(len(pool.references) for pool in pools),
            free_pages=sum(pool.free_pages for pool in pools),
            prompt_tokens=schedule.prompt_tokens,
            cached_tokens=schedule.cached_tokens,
            generated_tokens=self._generated,
            drafted_tokens=self._speculation.drafted if self._speculation else 0,
            accepted_tokens=self._speculation.accepted if self._speculation else 0,
            recomputed=schedule.preempted,
            steps=self._steps,
        )

    def first_in_line(self) -> Generation | None:
        return next((each for each in self._schedule.waiting if not each.is_paused()), None)

    def is_open(self, generation: Generation) -> bool:
        return generation in self._open

    def is_unwanted(self) -> bool:
        running = self._schedule.running
        return bool(running) and all(each.caller.has_left for each in running)

    def drop_cancelled(self) -> None:
        self._take_in()
        for generation in [each for each in self._open if each.caller.has_left]:
            self._end(generation)

    def fail_all(self, error: Exception) -> None:
        self._take_in()
        self._in_flight.clear()
        for generation in list(self._open):
            self._end(generation, error)

    def step(self) -> bool:
        """False if there was nothing to do."""
        try:
            is_busy = self._step()
            if writer := self._session.writer:  # before the next step evicts anything
                for slot in self._schedule.running.values():
                    if slot.follower:
                        slot.follower.keep()
                writer.stage()
            return is_busy
        except AbandonedError:
            self.requeue()
        except UnreadableImageError as error:
            self.requeue()
            attachments, cause = error.args
            self._end(next(each for each in self._open if each.attachments is attachments), cause)
        except BaseException as error:  # of no single request, so nothing in the cache can be trusted
            failed = list(self._schedule.running or self._open)
            self._session.cache.clear()
            self.requeue()
            for generation in failed:
                self._end(
                    generation, error if isinstance(error, Exception) else SeamlineError(f"A step raised {error!r}.")
                )
        return True

    def _step(self) -> bool:
        if self.submitted:
            self._take_in()
        elif (work := self._lone) and self._goes_on_alone(work):
            self._steps += 1
            generation = work.slot.generation
            self._advance(work, self._session.step_one(work.slot.sequence, generation.tokens[-1], generation.best))
            if self._speculation:
                self._speculation.timed(1)
            return True
        self._lone = None
        while len(self._in_flight) < self._session.steps_in_flight and (step := self._schedule.next_step()):
            self._launch(step)
        if not self._in_flight:
            return self._schedule.is_restoring()
        self._land()
        return True

    def _goes_on_alone(self, work: Work) -> bool:
        return not work.slot.generation.is_paused() and (not self._speculation or self._speculation.leaves_alone(work))

    def _launch(self, step: list[Work]) -> None:
        if self._speculation and not any(work.scored for work in step):
            self._speculation.extend(step, self._schedule.running.values())
        feeds, rows, scored, stop = [], list[int](), list[int](), 0
        for work in step:
            scored += range(stop, stop + len(work.scored))
            stop += len(work.tokens)
            feeds.append(Feed(work.slot.sequence, work.tokens))
            rows += range(stop - work.rows, stop)
            work.slot.awaits_logits = work.rows > 0
        self._in_flight.append((step, self._session.submit(feeds, rows + scored)))
        self._steps += 1

    def _land(self) -> None:
        step, pending = self._in_flight.popleft()
        if self._speculation:
            self._speculation.observe(step, pending)
        logits, running = self._session.collect(pending, _best_of(step)), self._schedule.running
        first, scored = 0, sum(work.rows for work in step)
        for work in step:
            if work.scored and running.get(work.slot.generation) is work.slot:
                self._score(work, logits[scored : scored + len(work.scored)])
            if work.rows and running.get(work.slot.generation) is work.slot:
                self._advance(work, logits[first : first + work.rows])
            elif not work.rows:
                work.slot.generation.prefilled += len(work.tokens)
            first, scored = first + work.rows, scored + len(work.scored)
        if self._speculation:
            self._speculation.timed(first, len(step), has_prompt=any(len(work.tokens) > work.rows for work in step))
        slot, is_alone = step[0].slot, len(running) == 1 and not (self._schedule.waiting or self._in_flight)
        if is_alone and step[0].rows and running.get(slot.generation) is slot and self._schedule.is_decoding(slot):
            self._lone = Work(slot, [], 1)

    def _score(self, work: Work, logits: Logits) -> None:
        generation = work.slot.generation
        told = generation.unscored.start - work.scored.start  # before it gave up its pages
        try:
            if told < len(work.scored):
                generation.score(work.scored[told:], logits[told:, : self.vocab_size])
        except Exception as error:
            self._fail(generation, error)

    def _advance(self, work: Work, logits: Logits) -> None:
        generation, work.slot.awaits_logits = work.slot.generation, False
        if generation.caller.has_left or not generation.tokens_left:
            self._end(generation)
            return
        try:
            token = generation.advance(logits[0, : self.vocab_size])
            if work.rows > 1:
                token = self._follow_draft(work, logits, token)
        except Exception as error:
            self._fail(generation, error)
        else:
            self._generated += token is not None
            if not generation.tokens_left:
                self._end(generation)
            elif token is not None:
                self._session.cache.follow_reply(work.slot.sequence, token)

    def _fail(self, generation: Generation, error: Exception) -> None:
        if isinstance(error, NumericsError):
            self._schedule.remove(generation, keep_pages=False)
            error = not_finite()
        self._end(generation, error)

    def _follow_draft(self, work: Work, logits: Logits, token: int | None) -> int | None:
        """Sample row by row, for as long as the draft foresaw what was sampled. Gives the last token."""
        generation, drafted, accepted = work.slot.generation, work.rows - 1, 0
        while accepted < drafted and generation.tokens_left and token == work.tokens[accepted + 1]:
            accepted += 1
            self._generated += 1
            token = generation.advance(logits[accepted, : self.vocab_size])
        assert self._speculation
        self._speculation.record(work, accepted)
        return token

    def _take_in(self) -> None:
        self._lone = None
        while self.submitted:
            generation = self.submitted.popleft()
            self._open[generation] = None
            self._schedule.waiting.append(generation)
            if generation.caller.has_left:
                self._end(generation)

    def _end(self, generation: Generation, error: Exception | None = None) -> None:
        self._lone = None
        self._schedule.remove(generation)
        if not generation.caller.has_left:
            try:
                outcome: Reply | Exception = error or generation.finish()
            except Exception as failure:
                outcome = failure
            with suppress(Exception):  # there is nobody left to tell
                generation.listener(outcome)
        del self._open[generation]

    def requeue(self, keep: bool = True) -> None:
        """Every open request waits again. It trusts only `_open`, so it also mends what a failure left half done."""
        self._lone = None
        self._in_flight.clear()
        self._schedule.running.clear()
        self._schedule.waiting = deque(self._open)
        self._session.cache.release_all(keep=keep)
        self._session.attached.detach_all()
        if self._speculation:
            self._speculation.reset()


def _best_of(step: list[Work]) -> Best | None:
    """The logits that will do for all its samplers."""
    wanted = [None if work.scored else work.slot.generation.best for work in step if work.rows or work.scored]
    return max(filter(None, wanted)) if wanted and all(wanted) else None
