"""Which requests run, and what each adds to the next step."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from time import perf_counter

from ...graph.ops import PAGE_CELLS
from ..attachments import NOTHING_ATTACHED
from ..prompt_cache.prompt_cache import SLICE_SECONDS, Follower
from ..session import Session
from .generation import Generation

_SHARE_BESIDE_REPLIES = 4
"""While replies are under way, prompts fill only one part in this many of a batch, so that steps stay short."""


@dataclass(eq=False, slots=True)
class Slot:
    """A request's hold on one sequence of the cache."""

    generation: Generation
    sequence: int
    awaits_logits: bool = False
    seated_at: float = 0.0
    follower: Follower | None = None
    """Its tie to a prompt cache on disk."""
    is_restoring: bool = False


@dataclass(eq=False, slots=True)
class Work:
    slot: Slot
    tokens: list[int]
    rows: int
    """How many of the last tokens need logits: none within a prompt, and more than one with a draft."""
    scored: range = range(0)
    """The positions of the first tokens, if their logits are wanted to score the prompt."""


class Schedule:
    """First come, first served. When pages run out the youngest request gives way, and is recomputed later."""

    def __init__(self, session: Session) -> None:
        self._session, self._cache = session, session.cache
        self._parallel = len(self._cache.tokens)
        self.waiting: deque[Generation] = deque()
        self.running: dict[Generation, Slot] = {}
        """Oldest first."""
        self.prompt_tokens = self.cached_tokens = self.preempted = 0
        self._restored_until = 0.0

    def next_step(self) -> list[Work]:
        """Reserves its pages. Empty if all that could run is in flight or paused."""
        if self.waiting:
            self._admit()
        if self._session.prompt_cache:
            self._restore()
        decoding: list[Slot] = []
        reading: list[Slot] = []
        in_flight = 0
        for slot in self.running.values():
            if slot.awaits_logits:
                in_flight += 1
            elif not (slot.is_restoring or slot.generation.is_paused()):
                (decoding if self.is_decoding(slot) else reading).append(slot)
        replies = len(decoding) + in_flight
        group = -(-replies // self._session.steps_in_flight)  # groups follow each other through a pipeline
        step = [Work(slot, slot.generation.tokens[-1:], 1) for slot in decoding[:group] if self._take_pages(slot, 1)]
        if reading:
            self._add_prompts(step, reading, beside_replies=replies > 0)
        return step

    def is_decoding(self, slot: Slot) -> bool:
        return self._unfed(slot) == 1

    def is_restoring(self) -> bool:
        return any(slot.is_restoring for slot in self.running.values())

    def remove(self, generation: Generation, *, keep_pages: bool = True) -> None:
        if slot := self.running.pop(generation, None):
            if follower := slot.follower:
                (follower.keep_end if keep_pages else follower.discard)()
            self._cache.release(slot.sequence, keep=keep_pages)
            self._session.attached.of[slot.sequence] = NOTHING_ATTACHED
        elif generation in self.waiting:
            self.waiting.remove(generation)

    def preempt(self, generation: Generation) -> None:
        """It goes first in line. What is still cached when its turn comes is not computed again."""
        self.remove(generation)
        self.waiting.appendleft(generation)

    def _unfed(self, slot: Slot) -> int:
        return len(slot.generation.tokens) - len(self._cache.tokens[slot.sequence])

    def _add_prompts(self, step: list[Work], reading: list[Slot], beside_replies: bool) -> None:
        """Equal shares, and what a short prompt leaves goes to the longer ones. So none waits for another."""
        batch = self._session.batch
        room = min(batch - len(step), max(batch // _SHARE_BESIDE_REPLIES, PAGE_CELLS) if beside_replies else batch)
        scoring = sum(bool(slot.generation.unscored) for slot in reading)
        rows = self._session.most_rows - len(step) - len(reading) + scoring
        left = batch - len(step)
        for index, slot in enumerate(
            sorted(reading, key=lambda each: (not self._image_ahead(each), self._unfed(each)))
        ):
            unfed, start = self._unfed(slot), len(self._cache.tokens[slot.sequence])
            count = min(unfed, self._session.room(start), -(-room // (len(reading) - index)))
            if unscored := slot.generation.unscored:
                count = min(count, rows // scoring)
            if image := self._image_ahead(slot, max(count, 0)):  # the share ends before it, or grows to its end
                count = image.start - start if image.start > start else image.stop - start
            if 0 < count <= left and self._take_pages(slot, count, by_force=not step):
                scored = range(start, min(start + count, unscored.stop)) if unscored else range(0)
                step.append(Work(slot, slot.generation.tokens[start : start + count], int(count == unfed), scored))
                room, left = room - count, left - count

    def _image_ahead(self, slot: Slot, distance: int = 0) -> range:
        """One that has a row so far on, and that no step may cut."""
        if not self._session.attached.reads_images_whole:
            return range(0)
        return slot.generation.attachments.image_at(len(self._cache.tokens[slot.sequence]) + distance)

    def _take_pages(self, slot: Slot, count: int, by_force: bool = True) -> bool:
        if slot.generation not in self.running:  # it has just given way
            return False
        while not self._cache.reserve(slot.sequence, count):
            slots = list(self.running.values())
            younger = [other for other in slots[slots.index(slot) + 1 :] if not other.awaits_logits]
            if not (by_force and (self._preempt_paused(slot) or younger)):
                return False
            if younger and len(slots) == len(self.running):
                self.preempt(younger[-1].generation)
                self.preempted += 1
        return True

    def _preempt_paused(self, spared: Slot | None = None) -> bool:
        """A reply that nobody is reading holds nothing that another needs."""
        for generation, slot in self.running.items():
            if slot is not spared and generation.is_paused() and not slot.awaits_logits:
                self.preempt(generation)
                return True
        return False

    def _admit(self) -> None:
        if len(self.running) == self._parallel and not any(each.is_paused() for each in self.running):
            return
        slots = self._parallel
        for generation in list(islice((each for each in self.waiting if not each.is_paused()), slots)):
            while len(self.running) >= slots:
                if not self._preempt_paused():
                    return
            if self._prefix_is_coming(generation):
                slots -= 1  # its place is kept
                continue
            while not self._seat(generation):
                if not self._preempt_paused():
                    return

    def _prefix_is_coming(self, generation: Generation) -> bool:
        """Whether the next page or snapshot of a running prompt is one that this request will be able to share."""
        for other, slot in self.running.items():
            end = self._cache.next_shareable(slot.sequence)
            shareable = end <= generation.most_reused and end <= len(other.tokens) and not other.is_paused()
            if shareable and generation.tokens[:end] == other.tokens[:end]:
                return True
        return False

    def _seat(self, generation: Generation) -> bool:
        taken = {slot.sequence: len(other.tokens) for other, slot in self.running.items()}
        sequence = next(free for free in range(self._parallel) if free not in taken)
        began = perf_counter()
        self._cache.resume(sequence, generation.tokens[: generation.most_reused + 1])
        if not self._cache.has_room([*taken.items(), (sequence, len(generation.tokens))]):
            self._cache.release(sequence)
            return False
        self.waiting.remove(generation)
        self._session.attached.of[sequence] = generation.attachments
        slot = self.running[generation] = Slot(generation, sequence, seated_at=began)
        if (disk := self._session.prompt_cache) and generation.reuses_prefix:
            slot.follower = disk.follow(sequence, generation.tokens, generation.most_reused, generation.markers)
        slot.is_restoring = slot.follower is not None
        if not slot.is_restoring:
            self._begin(slot)
        return True

    def _restore(self) -> None:
        """Reading from the disk takes turns with the steps of others, and gets as long as the last one took."""
        now = perf_counter()
        deadline = now + max(now - (self._restored_until or now), SLICE_SECONDS)
        for slot in self.running.values():
            if slot.is_restoring and slot.follower and slot.follower.restore(deadline):
                slot.is_restoring = False
                self._begin(slot)
        self._restored_until = perf_counter() if self.is_restoring() else 0.0

    def _begin(self, slot: Slot) -> None:
        generation, cached = slot.generation, len(self._cache.tokens[slot.sequence])
        if self._cache.takes_snapshots:
            self._cache.plan_snapshots(slot.sequence, generation.tokens, generation.markers)
        if generation.cached_tokens is None:
            generation.begin(cached, slot.seated_at)
            self.prompt_tokens += generation.prompt_tokens
            self.cached_tokens += cached
