"""Where a prompt's snapshots go, and which snapshot is given up first.

A snapshot keeps what cannot be cut back to a position: a slot of state, and the pages that each window sees there.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from .page_pool import Block

_TAIL_TOKENS = 8
"""The start of a reply's turn, part of which a template may leave out once that turn is history."""
_MARKER_GAP = 2
"""Control tokens that are this close, such as one turn's end and the next one's start, make one boundary."""
_LATE_BOUNDARIES, _EMPTY_THINKING = 4, 4
_SHORTEST_INTERVAL, _MOST_INTERVALS = 128, 6
_LEAST_GAIN, _LATEST_IN_REPLY = 16, 2


class Kind(Enum):
    OPENING = "the end of the first message, which other conversations may share"
    THINKING = "before the first thinking, which a template may drop, with all that follows, once the user speaks again"
    BOUNDARY = "between messages, or where prompts have parted before"
    END = "at the end of a prompt, or late in a reply"
    PLAIN = "at an interval, or at an end from which the conversation has moved on"


_EXTRA_TOKENS = {Kind.OPENING: 4096, Kind.THINKING: 4096, Kind.BOUNDARY: 256, Kind.END: 256, Kind.PLAIN: 0}
"""What a snapshot is worth beyond the tokens that it saves, since prompts tend to part just there."""


class Markers(NamedTuple):
    """Token ids, by which a prompt's structure shows."""

    control: Set[int] = frozenset()
    others: Set[int] = frozenset()
    """Such as those around a tool call."""
    opens_thinking: int | None = None
    closes_thinking: int | None = None


@dataclass(eq=False)
class Snapshot:
    block: Block
    """That of its last token."""
    length: int
    slot: int
    kind: Kind
    request: int
    """The number of the latest request that made it or resumed from it."""

    def worth(self, now: int) -> float:
        """Evicting the least leaves them dense near a conversation's end, and ever sparser before it."""
        block: Block | None = self.block
        while block and not (before := [each.length for each in block.snapshots if each.length < self.length]):
            block = block.parent
        return (self.length - max(before, default=0) + _EXTRA_TOKENS[self.kind]) / (now - self.request + 1)


def first_thinking(prompt: Sequence[int], markers: Markers) -> int:
    """The position of the first that is not empty, or else 0."""
    openers = (position for position, token in enumerate(prompt) if token == markers.opens_thinking)
    return next((each for each in openers if markers.closes_thinking not in prompt[each : each + _EMPTY_THINKING]), 0)


def wanted_snapshots(prompt: Sequence[int], cached: int, seen_before: int, markers: Markers) -> dict[int, Kind]:
    """By length, the most useful first. `seen_before` is how far an earlier text was the same."""
    end = len(prompt)
    controls = [position for position, token in enumerate(prompt) if token in markers.control]
    boundaries = [
        one for one, next_one in pairwise([*controls, 2 * end + _TAIL_TOKENS]) if next_one - one > _MARKER_GAP
    ]
    boundaries = [position for position in boundaries if position > _MARKER_GAP + 1]
    tail = [position for position in range(max(end - _TAIL_TOKENS, 0), end) if prompt[position] in markers.others]
    interval = max(_SHORTEST_INTERVAL, 1 << (end // _MOST_INTERVALS).bit_length())
    wishes = (
        (Kind.END, [end]),
        (Kind.OPENING, boundaries[:1]),
        (Kind.THINKING, [first_thinking(prompt, markers)]),
        (Kind.END, [*tail[:1], end - 1]),  # to repeat a prompt, its last token is read again
        (Kind.BOUNDARY, [seen_before, *reversed(boundaries[-_LATE_BOUNDARIES:])]),
        (Kind.PLAIN, range(interval, end, interval)),
    )
    wanted: dict[int, Kind] = {}
    for kind, lengths in wishes:
        wanted |= {length: kind for length in lengths if length > cached and length not in wanted}
    return wanted


class ReplySnapshots:
    """A reply may come back changed: cut at a stop string, or with its calls written anew by the template.

    So it keeps a snapshot at its first marker, such as the end of thinking, and a few that follow its end.
    """

    def __init__(self, start: int, markers: Markers) -> None:
        self._last_length, self._markers, self._saw_marker = start, markers, False
        self._latest: list[Snapshot] = []

    def is_due(self, length: int, next_token: int) -> bool:
        return length - self._last_length >= (_LEAST_GAIN if self._is_marker(next_token) else _SHORTEST_INTERVAL)

    def add(self, snapshot: Snapshot, next_token: int) -> Snapshot | None:
        """Gives the one that it replaces."""
        self._last_length = snapshot.length
        if self._is_marker(next_token) and not self._saw_marker:
            self._saw_marker = True
        else:
            self._latest.append(snapshot)
        return self._latest.pop(0) if len(self._latest) > _LATEST_IN_REPLY else None

    def _is_marker(self, token: int) -> bool:
        return token in self._markers.control or token in self._markers.others
