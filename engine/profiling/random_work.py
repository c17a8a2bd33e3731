"""Prefill and decode of random tokens, which can be repeated from the same depth."""

import random
from collections import deque

from ...backends.interface import Best
from ...errors import ContextFullError
from ...scheduler.cache.snapshots import Kind, Markers
from ...scheduler.runner import Pending
from ...text import Sampling
from ..session import Feed, Session, chunks, finite


def cells_needed(prompt: int, generate: int, depth: int, sequences: int) -> int:
    return (depth + max(prompt, generate, 1)) * sequences


class RandomWork:
    """For all of the session's sequences. Call `reset` before each `prefill` or `decode`."""

    def __init__(self, session: Session, longest: int, depth: int) -> None:
        self._session, self._depth = session, depth
        self.sequences = range(session.model.options.parallel)
        needed = cells_needed(longest, longest, depth, len(self.sequences))
        if needed > session.plan.context:
            raise ContextFullError(
                f"These tokens need a context of {needed}, and it is {session.plan.context}. "
                "Raise `context` (-c), or ask for fewer."
            )
        # Sequences with equal tokens would choose the same experts.
        ids = range(session.embedded_tokens)
        self._tokens = [random.Random(sequence).choices(ids, k=depth + longest) for sequence in self.sequences]

    def reset(self) -> None:
        for sequence, own in enumerate(self._tokens):
            if missing := own[self._session.cache.keep_prefix(sequence, own[: self._depth]) : self._depth]:
                self._session.extend(sequence, missing)
                self._session.cache.take_snapshot(sequence, Kind.OPENING)

    def prefill(self, count: int) -> None:
        """It leaves the snapshots that a request's prompt would."""
        cache, end = self._session.cache, self._depth + count
        for sequence, own in enumerate(self._tokens):
            if cache.takes_snapshots:
                cache.plan_snapshots(sequence, own[:end], Markers())
            self._session.extend(sequence, own[self._depth : end])

    def decode(self, count: int) -> None:
        session, in_flight = self._session, deque[Pending]()
        best = Best(Sampling().top_k, session.vocab_size)  # what a reply brings back from a card
        groups = chunks(self.sequences, -(-len(self.sequences) // session.steps_in_flight))
        for position in range(self._depth, self._depth + count):
            for group in groups:
                if len(in_flight) == len(groups):  # a sequence's next token waits for its logits
                    finite(session.collect(in_flight.popleft(), best))
                feeds = [Feed(sequence, [self._tokens[sequence][position]]) for sequence in group]
                in_flight.append(session.submit(feeds, range(len(group))))
        for pending in in_flight:
            finite(session.collect(pending, best))
