"""Where a prompt's snapshots go, and which snapshot is given up first.

A snapshot keeps what cannot be cut back to a position: a slot of state, and the pages that each window sees there.
"""

from collections.abc import Collection, Sequence, Set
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
ENDS = Kind.END, Kind.THINKING
_WEIGHT_OF_TIPS = 16
"""A conversation is far likelier to go on than to be edited, so its tip outlasts the boundaries of newer ones."""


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

    def previous(self) -> "Snapshot | None":
        """The one from which a prompt would resume without this one."""
        block: Block | None = self.block
        while block and not (before := [each for each in block.snapshots if each.length < self.length]):
            block = block.parent
        return max(before, key=lambda each: each.length, default=None)

    def worth(self, now: int, is_tip: bool) -> float:
        """Evicting the least leaves them dense near a conversation's end, and ever sparser before it."""
        previous = self.previous()
        saved = (self.length - (previous.length if previous else 0)) * (_WEIGHT_OF_TIPS if is_tip else 1)
        return (saved + _EXTRA_TOKENS[self.kind]) / (now - self.request + 1)

    def hand_over(self) -> None:
        """Of a tip, before it is evicted: its conversation will go on from the previous one."""
        if (heir := self.previous()) and heir.kind in (Kind.BOUNDARY, Kind.PLAIN):
            heir.kind, heir.request = self.kind, self.request


def tips(snapshots: Collection[Snapshot]) -> set[Snapshot]:
    """Those from which conversations will go on: each request's last end, and the one before its thinking."""
    by_length = sorted((each for each in snapshots if each.kind in ENDS), key=lambda each: each.length)
    return set({(each.kind, each.request): each for each in by_length}.values())


def first_thinking(prompt: Sequence[int], markers: Markers) -> int:
    """The position of the first that is not empty, or that starts the reply's turn, or else 0."""
    openers = (position for position, token in enumerate(prompt) if token == markers.opens_thinking)
    tail, closer = len(prompt) - _TAIL_TOKENS, markers.closes_thinking
    return next((each for each in openers if each >= tail or closer not in prompt[each : each + _EMPTY_THINKING]), 0)


def wanted_snapshots(prompt: Sequence[int], seen_before: int, markers: Markers) -> dict[int, Kind]:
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
        (Kind.OPENING, boundaries[:1]),
        (Kind.THINKING, [first_thinking(prompt, markers)]),
        (Kind.END, [*tail[:1], end, end - 1]),  # to repeat a prompt, its last token is read again
        (Kind.BOUNDARY, [seen_before, *reversed(boundaries[-_LATE_BOUNDARIES:])]),
        (Kind.PLAIN, range(interval, end, interval)),
    )
    wanted: dict[int, Kind] = {}
    for kind, lengths in wishes:
        wanted |= {length: kind for length in lengths if length and length not in wanted}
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
