"""Drafts from a smaller model. It has a cache of its own, and reads a reply only when asked for a draft."""

from collections.abc import Collection, Sequence

from ...scheduler.cache.prefix_tree import shared_length
from ..batching.schedule import Slot
from ..session import Feed, Session


class DraftModel:
    def __init__(self, session: Session, vocab_size: int) -> None:
        """Drafts keep to the `vocab_size` ids that the checking model knows."""
        self._session, self._cache = session, session.cache
        self._vocab_size = min(vocab_size, session.embedded_tokens)
        self._certain: dict[Slot, int] = {}
        """How much of each slot's sequence is the reply itself. Earlier guesses may follow it."""

    def draft(self, wanted: Sequence[tuple[Slot, int]], running: Collection[Slot]) -> list[list[int]]:
        for slot in [slot for slot in self._certain if slot not in running]:
            self._cache.release(slot.sequence)
            del self._certain[slot]
        session, drafts = self._session, [list[int]() for _ in wanted]
        share = session.batch // len(wanted)  # a long prompt is read over several steps, so that it stalls nobody
        unread = {index: self._unread(slot) for index, (slot, _) in enumerate(wanted)}
        while unread:
            feeds, rows, guessing, total = [], [], [], 0
            for index, tokens in unread.items():
                sequence = wanted[index][0].sequence
                chunk = tokens[: min(share, session.room(len(self._cache.tokens[sequence])))]
                is_known, tentative = max(chunk) < session.embedded_tokens, int(bool(drafts[index]))
                if is_known and self._cache.reserve(sequence, len(chunk), tentative):
                    feeds.append(Feed(sequence, chunk))
                    total += len(chunk)
                    if len(chunk) == len(tokens):
                        rows.append(total - 1)
                        guessing.append(index)
            if not feeds:
                break
            guesses = session.collect(session.submit(feeds, rows))[:, : self._vocab_size].argmax(-1).tolist()
            for index, guess in zip(guessing, guesses, strict=True):
                drafts[index].append(guess)
            unread = {index: drafts[index][-1:] for index in guessing if len(drafts[index]) < wanted[index][1]}
        return drafts

    def reset(self) -> None:
        self._cache.clear()
        self._certain.clear()

    def _unread(self, slot: Slot) -> list[int]:
        tokens, certain = slot.generation.tokens, self._certain.get(slot)
        if certain is None:
            length = self._cache.resume(slot.sequence, tokens)
            if self._cache.takes_snapshots:
                self._cache.plan_snapshots(slot.sequence, tokens, slot.generation.markers)
        else:
            guessed = self._cache.tokens[slot.sequence][certain:]
            right = shared_length(guessed, tokens[certain : min(certain + len(guessed), len(tokens) - 1)])
            length = self._cache.cut(slot.sequence, certain + right)
        self._certain[slot] = length
        return tokens[length:]
