"""Drafts from a smaller model. It has a cache of its own, and reads a reply only when asked for a draft."""

from collections.abc import Collection, Sequence
from time import perf_counter

from ...scheduler.cache.prefix_tree import shared_length
from ...scheduler.trials import DECODE, DRAFT, SHORT_HEAD
from ..attachments import ID_MASK
from ..batching.schedule import Slot
from ..prompt_cache.prompt_cache import SLICE_SECONDS, Follower
from ..session import Feed, Session
from .short_head import are_common, short_step


class DraftModel:
    def __init__(self, session: Session, vocab_size: int) -> None:
        """Drafts keep to the `vocab_size` ids that the checking model knows."""
        self._session, self._cache = session, session.cache
        self._vocab_size = min(vocab_size, session.embedded_tokens)
        self._short_step = short_step(session.model.options, session.plan.batch)
        self._certain: dict[Slot, int] = {}
        """How much of each slot's sequence is the reply itself. Earlier guesses may follow it."""
        self._followers: dict[Slot, Follower] = {}

    def draft(self, wanted: Sequence[tuple[Slot, int]], running: Collection[Slot]) -> list[list[int]]:
        for slot in [slot for slot in {**self._certain, **self._followers} if slot not in running]:
            self._cache.release(slot.sequence)
            self._certain.pop(slot, None)
            self._followers.pop(slot, None)
        session, drafts = self._session, [list[int]() for _ in wanted]
        share = session.batch // len(wanted)  # a long prompt is read over several steps, so that it stalls nobody
        unread = {index: self._unread(slot) for index, (slot, _) in enumerate(wanted) if self._has_resumed(slot)}
        while unread:
            feeds, rows, guessing, total = [], [], [], 0
            for index, tokens in unread.items():
                sequence = wanted[index][0].sequence
                chunk = tokens[: min(share, session.room(len(self._cache.tokens[sequence])))]
                is_known = max(key & ID_MASK for key in chunk) < session.embedded_tokens
                if is_known and self._cache.reserve(sequence, len(chunk), tentative=int(bool(drafts[index]))):
                    feeds.append(Feed(sequence, chunk))
                    total += len(chunk)
                    if len(chunk) == len(tokens):
                        rows.append(total - 1)
                        guessing.append(index)
            if not feeds:
                break
            is_short = total <= self._short_step and are_common(wanted[n][0].generation.tokens for n in unread)
            runner = session.loaded.runners.get(DRAFT + DECODE + SHORT_HEAD) if is_short else None
            guesses = session.collect(session.submit(feeds, rows, runner))[:, : self._vocab_size].argmax(-1).tolist()
            for follower in filter(None, (self._followers.get(wanted[index][0]) for index in unread)):
                follower.keep()
            for index, guess in zip(guessing, guesses, strict=True):
                drafts[index].append(guess)
            unread = {index: drafts[index][-1:] for index in guessing if len(drafts[index]) < wanted[index][1]}
        return drafts

    def reset(self) -> None:
        self._cache.clear()
        self._certain.clear()
        self._followers.clear()

    def _has_resumed(self, slot: Slot) -> bool:
        """From memory at once, or from the disk over several steps."""
        if slot in self._certain:
            return True
        generation, tokens, disk = slot.generation, slot.generation.tokens, self._session.prompt_cache
        if slot not in self._followers:
            self._cache.resume(slot.sequence, tokens)
            most = len(tokens) - 1
            if disk and slot.follower and (follower := disk.follow(slot.sequence, tokens, most, generation.markers)):
                self._followers[slot] = follower
        if slot in self._followers and not self._followers[slot].restore(perf_counter() + SLICE_SECONDS):
            return False
        if self._cache.takes_snapshots:
            self._cache.plan_snapshots(slot.sequence, tokens, generation.markers)
        self._certain[slot] = len(self._cache.tokens[slot.sequence])
        return True

    def _unread(self, slot: Slot) -> list[int]:
        tokens, certain = slot.generation.tokens, self._certain[slot]
        guessed = self._cache.tokens[slot.sequence][certain:]
        right = shared_length(guessed, tokens[certain : min(certain + len(guessed), len(tokens) - 1)])
        self._certain[slot] = length = self._cache.cut(slot.sequence, certain + right)
        return tokens[length:]
