"""Which pages and state slots hold which positions of which sequence, and the prefixes that sequences share.

All that is cached forms one tree of blocks, and a sequence is a path from its root. Only full blocks are shared, and
only a path's last block is written, so no page ever has two writers. Snapshots hang on the blocks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from ...graph.ops import PAGE_CELLS
from ...graph.state_ops import FROM_ZERO, NO_SLOT
from .page_pool import Block, PagePool, Window, pages_for
from .parts import STATE, Part
from .prefix_tree import PrefixTree, matches, path_to, shared_length
from .snapshots import Kind, Markers, ReplySnapshots, Snapshot, first_thinking, wanted_snapshots
from .state_pool import StatePool

CopyPage = Callable[[Window, int, int], object]
"""From one page of a window's pool to another, in every layer, after the steps that were submitted."""


class PagedCache:
    def __init__(
        self,
        pages: Mapping[Window, int],
        sequences: int,
        context: int,
        copy_page: CopyPage,
        state_slots: int = 0,
        snapshots: int = 0,
    ) -> None:
        """`snapshots` is how many the pools were given room for."""
        self._shape, self._copy_page = (pages, sequences, context, state_slots), copy_page
        self.takes_snapshots = bool(state_slots or (snapshots and any(pages)))
        # One prompt leaves some of the slots to other conversations. Snapshots of a window share their pages.
        self._most_marks = snapshots - snapshots // 4 if state_slots else None
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        pages, sequences, context, state_slots = self._shape
        self.pools = [PagePool(count, window, sequences, context) for window, count in pages.items()]
        self.states = StatePool(state_slots, sequences) if state_slots else None
        self.tree = PrefixTree(self.pools)
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        """What each sequence has in the cache."""
        self._chains: list[list[Block]] = [[] for _ in range(sequences)]
        self._marks: list[dict[int, Kind]] = [{} for _ in range(sequences)]
        """The lengths at which each sequence is to leave snapshots."""
        self._replies: dict[int, ReplySnapshots] = {}
        self._requests = [0] * sequences
        self.seen_before = [0] * sequences
        """How far an earlier text was the same as each sequence's prompt."""

    def release_all(self, *, keep: bool = True) -> None:
        for sequence in range(len(self.tokens)):
            self.release(sequence, keep=keep)

    def reserve(self, sequence: int, count: int, tentative: int = 0) -> bool:
        """Hold what `count` more tokens need, evicting the oldest prefixes. False if too much is in use.

        The last `tentative` of them can be cut off again afterwards.
        """
        chain, start = self._chains[sequence], len(self.tokens[sequence])
        if (added := pages_for(start + count) - len(chain)) > 0:
            self._slide_windows()
            if any(pool.free_pages < added for pool in self.pools):
                return False
            for _ in range(added):
                chain.append(self.tree.grow(chain))
            for pool in self.pools:
                self.tree.make_room(pool, added)
                pool.hold(sequence, chain, pool.entries(start, len(chain) * PAGE_CELLS))
        return not self.states or self._reserve_states(self.states, sequence, start + count, tentative)

    def unused_states(self) -> int:
        """The slots that can be had without evicting a snapshot."""
        return (
            self.states.slots - len({*self.states.held(), *self.tree.snapshot_in} - {FROM_ZERO}) if self.states else 0
        )

    def has_room(self, lengths: Iterable[tuple[int, int]]) -> bool:
        """Whether all of these sequences could grow to these lengths."""
        self._slide_windows()
        wanted = list(lengths)
        return all(sum(pool.lacks(*each) for each in wanted) <= pool.free_pages for pool in self.pools)

    def state_addressing(self, sequence: int, count: int) -> tuple[list[int], list[int]]:
        """Once every sequence of the step has reserved its part, since snapshots get only the slots that are left."""
        states, start = self.states, len(self.tokens[sequence])
        assert states
        for length in self._marks[sequence]:
            wanted = start < length < start + count and length not in states.stores[sequence]
            if wanted and (slot := self._vacant_slot(states)) is not None:
                states.stores[sequence][length] = slot
        return states.addressing(sequence, start, start + count)

    def append(self, sequence: int, tokens: Sequence[int]) -> None:
        """Record tokens that a step has written to what was reserved."""
        chain, cached, marks = self._chains[sequence], self.tokens[sequence], self._marks[sequence]
        for position, token in enumerate(tokens, len(cached)):
            chain[position // PAGE_CELLS].tokens.append(token)
        cached += tokens
        stored: dict[int, int] = {}
        if states := self.states:
            stored, states.stores[sequence] = states.stores[sequence], {}
            states.current[sequence] = stored[len(cached)]
        for length in [length for length in marks if length <= len(cached)]:
            kind = marks.pop(length)
            if length in stored or not states:
                self.tree.hang(chain, length, stored.get(length, NO_SLOT), kind, self._requests[sequence])

    def resume(self, sequence: int, prompt: list[int]) -> int:
        """Start a sequence with the longest prefix that can be reused, short of the last token. Gives its length."""
        self.release(sequence)
        found = list(matches(self.tree.root, prompt[:-1]))
        block, length, snapshot = next(self._resumable(found), (self.tree.root, 0, None))
        self._requests[sequence] = self.tree.note_request(found, snapshot)
        self.seen_before[sequence] = max((end for _, end in found), default=0)
        self._chains[sequence] = chain = path_to(block)
        self.tokens[sequence] = prompt[:length]
        if self.states and snapshot:
            self.states.move_to(sequence, snapshot.slot)
        source = None if _can_append(block, length) else chain.pop()
        for each in chain:
            each.users += 1
        if source:
            self._branch_from(source, sequence)
        self._end_at(sequence, length)
        if source and snapshot:
            self.tree.move(snapshot, chain)
        return length

    def plan_snapshots(self, sequence: int, prompt: Sequence[int], markers: Markers) -> None:
        """After `resume`. They are taken as the prompt is read."""
        wanted, cached = wanted_snapshots(prompt, self.seen_before[sequence], markers), len(self.tokens[sequence])
        self._marks[sequence] = dict(islice((each for each in wanted.items() if each[0] > cached), self._most_marks))
        for snapshot in (each for block in self._chains[sequence] for each in block.snapshots):
            if snapshot.kind is wanted.get(snapshot.length) is Kind.BOUNDARY:  # it is as good as a new one
                snapshot.request = self._requests[sequence]
        self.tree.note_thinking(self._chains[sequence], first_thinking(prompt, markers), self._requests[sequence])
        if self.states:
            self._replies[sequence] = ReplySnapshots(len(prompt), markers)

    def follow_reply(self, sequence: int, next_token: int) -> None:
        """Between the steps of a reply."""
        reply = self._replies.get(sequence)
        if reply and reply.is_due(len(self.tokens[sequence]), next_token):
            snapshot = self.take_snapshot(sequence)
            if snapshot and (older := reply.add(snapshot, next_token)) and older in older.block.snapshots:
                self.tree.evict_snapshot([older])

    def next_shareable(self, sequence: int) -> int:
        """The next length of this sequence from which another could resume, or one that it will never have."""
        if self.states:
            return min(self._marks[sequence], default=sys.maxsize)
        return (len(self.tokens[sequence]) // PAGE_CELLS + 1) * PAGE_CELLS

    def take_snapshot(self, sequence: int, kind: Kind = Kind.END) -> Snapshot | None:
        """Of where the sequence is now. Nothing is copied."""
        states, length = self.states, len(self.tokens[sequence])
        if self.takes_snapshots and length and (not states or states.is_intact(sequence)):
            slot = states.current[sequence] if states else NO_SLOT
            return self.tree.hang(self._chains[sequence], length, slot, kind, self._requests[sequence])
        return None

    def keep_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        """Cut a sequence to what it shares with `tokens`. Gives its new length."""
        return self.cut(sequence, shared_length(self.tokens[sequence], tokens))

    def cut(self, sequence: int, length: int) -> int:
        """Gives the new length, which is less than asked if a window or the state has moved on."""
        chain, cached, states = self._chains[sequence], self.tokens[sequence], self.states
        slots = {**states.earlier[sequence], len(cached): states.current[sequence], 0: FROM_ZERO} if states else {}
        shared = length % PAGE_CELLS and chain[length // PAGE_CELLS].users > 1
        windows_remain = all(pool.can_resume(chain, length) for pool in self.pools if pool.window)
        if shared or not windows_remain or (states and length not in slots):
            return self.resume(sequence, cached[: length + 1])
        if states:
            states.move_to(sequence, slots[length])
        del cached[length:]
        self._end_at(sequence, length)
        return length

    def release(self, sequence: int, *, keep: bool = True) -> None:
        """What it held counts as free. With `keep` that stays for others to resume from, until it is evicted."""
        chain = self._chains[sequence].copy()
        if keep:
            self.take_snapshot(sequence)
        self._marks[sequence] = {}
        self._replies.pop(sequence, None)
        self.cut(sequence, 0)
        while not keep and chain and not chain[-1].users and not chain[-1].children:
            self.tree.drop(chain.pop())

    def block_at(self, sequence: int, length: int) -> Block:
        """That of the last of so many tokens."""
        return self._chains[sequence][(length - 1) // PAGE_CELLS]

    def index_of(self, part: Part, block: Block, length: int) -> int | None:
        """A block's page, or the slot of its snapshot at this length, if the cache still has that."""
        if part != STATE:
            return self._pool(part).page_of.get(block)
        snapshots = self.tree.snapshot_in.items()
        return next((slot for slot, each in snapshots if each.block is block and each.length == length), None)

    def graft(self, sequence: int, tokens: list[int], length: int) -> None:
        """Lead an empty sequence along blocks for so many tokens, whose parts come from elsewhere through `take_in`.

        It only keeps them from being evicted. Afterwards `resume` finds whatever has arrived.
        """
        chain = self._chains[sequence]
        for start in range(len(chain) * PAGE_CELLS, length, PAGE_CELLS):
            page = tokens[start : min(start + PAGE_CELLS, length)]
            others = (chain[-1] if chain else self.tree.root).children if len(page) == PAGE_CELLS else ()
            if block := next((each for each in others if each.tokens == page), None):
                block.users += 1
            else:
                block = self.tree.grow(chain)
                block.tokens = page
            chain.append(block)

    def take_in(self, sequence: int, part: Part, length: int, kind: Kind) -> int | None:
        """Hold the pool's next page, or a snapshot. If that is new, the caller fills it at once. None without room."""
        chain, entry = self._chains[sequence], (length - 1) // PAGE_CELLS
        index = self.index_of(part, chain[entry], length)
        if part == STATE:
            assert self.states
            if index is None and (index := self._vacant_slot(self.states)) is not None:
                self.tree.hang(chain, length, index, kind, self._requests[sequence])
            return index
        pool = self._pool(part)
        if index is None and not pool.free_pages:
            return None
        self.tree.make_room(pool, int(index is None))
        held = pool.held[sequence]
        pool.hold(sequence, chain, range(held.start if held else entry, entry + 1))
        return pool.page_of[chain[entry]]

    def _pool(self, window: Window) -> PagePool:
        return next(pool for pool in self.pools if pool.window == window)

    def _reserve_states(self, states: StatePool, sequence: int, stop: int, tentative: int) -> bool:
        start, stores = len(self.tokens[sequence]), states.stores[sequence]
        if not (stores or tentative):
            states.earlier[sequence].clear()
        for length in range(stop - tentative, stop + 1):
            if length > start and length not in stores:
                own = states.current[sequence] if states.is_alone(sequence) else None
                if (slot := self._vacant_slot(states, own)) is None:
                    return False
                stores[length] = slot
            if length < stop:
                states.earlier[sequence][length] = stores.get(length, states.current[sequence])
        return True

    def _vacant_slot(self, states: StatePool, own: int | None = None) -> int | None:
        """`own` may be overwritten, and is the best choice unless a snapshot is there."""
        taken = self.tree.snapshot_in
        if own is not None and own not in taken:
            return own
        if (slot := states.free_slot(taken)) is not None:
            return slot
        held = set(states.held()) - {own}
        victim = self.tree.evict_snapshot(snapshot for slot, snapshot in taken.items() if slot not in held)
        return victim.slot if victim else None

    def _resumable(self, found: Sequence[tuple[Block, int]]) -> Iterator[tuple[Block, int, Snapshot | None]]:
        """The longest first."""
        places: list[tuple[Block, int, Snapshot | None]] = [] if self.states else [(*match, None) for match in found]
        places += [(block, s.length, s) for block, end in found for s in block.snapshots if s.length <= end]
        places.sort(key=lambda place: (place[1], _can_append(*place[:2]), place[2] is not None), reverse=True)
        for block, length, snapshot in places:
            if all(block in pool.page_of or not pool.entries(length, length) for pool in self.pools):
                chain, branches = path_to(block), not _can_append(block, length)
                if all(pool.can_resume(chain, length, branches) for pool in self.pools):
                    yield block, length, snapshot

    def _branch_from(self, source: Block, sequence: int) -> None:
        """End the sequence in a copy of the start of a block that goes on otherwise, or that another is writing."""
        chain, length = self._chains[sequence], len(self.tokens[sequence])
        originals = [pool.page_of[source] for pool in self.pools]  # intact until the next step, even if evicted
        for pool in self.pools:
            pool.hold(sequence, chain, pool.entries(length, len(chain) * PAGE_CELLS))
            pool.refresh(source)
        branch = self.tree.grow(chain)
        branch.tokens = source.tokens[: length % PAGE_CELLS]
        chain.append(branch)
        for pool, original in zip(self.pools, originals, strict=True):
            self.tree.make_room(pool, 1)
            pool.hold(sequence, chain, pool.entries(length, length))
            if (page := pool.page_of[branch]) != original:
                self._copy_page(pool.window, original, page)

    def _end_at(self, sequence: int, length: int) -> None:
        chain, entries = self._chains[sequence], pages_for(length)
        for pool in self.pools:
            pool.hold(sequence, chain, pool.entries(length, length))
        while len(chain) > entries:
            self.tree.leave(chain.pop())
        if length % PAGE_CELLS:  # the rest of this page will be overwritten
            self.tree.truncate(chain[-1], length)

    def _slide_windows(self) -> None:
        """Take back the pages that have left each sequence's window."""
        for pool in (pool for pool in self.pools if pool.window):
            for sequence, (chain, cached) in enumerate(zip(self._chains, self.tokens, strict=True)):
                if cached:  # one that is being grafted holds only what has arrived
                    pool.hold(sequence, chain, pool.entries(len(cached), len(chain) * PAGE_CELLS))


def _can_append(block: Block, length: int) -> bool:
    cells = length % PAGE_CELLS
    return not cells or (cells == len(block.tokens) and not block.users)
