"""What a request takes from the disk, and what it leaves there.

Every page of full attention is an entry. State and windows are kept only at a few lengths, the stops, each with the
page that is partly filled there.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ...graph.ops import PAGE_CELLS
from ...graph.record import record
from ...scheduler.cache.kv_cache import PagedCache
from ...scheduler.cache.page_pool import Block
from ...scheduler.cache.parts import STATE, Part
from ...scheduler.cache.snapshots import Kind, Markers, wanted_snapshots
from ...scheduler.loaded import Loaded
from .chain import Chain
from .writer import Bytes, Wanted, Writer

_STOP_GAP = 16
"""A stop this close after another saves too little for what a state weighs."""
SLICE_SECONDS = 0.02
"""How long reading may hold up other requests' steps, unless those are longer."""


class Entry(NamedTuple):
    part: Part
    length: int


@record
class PromptCache:
    """Of one session. A draft model's shares the writer."""

    key: bytes
    memos: Sequence[str]
    sizes: dict[Part, int]
    cache: PagedCache
    loaded: Loaded
    phase: str
    writer: Writer

    def follow(self, sequence: int, tokens: list[int], most_reused: int, markers: Markers) -> "Follower | None":
        """Of a sequence that has just resumed from memory. `tokens` grows with its reply."""
        return Follower(self, sequence, tokens, most_reused, markers) if self.writer.is_usable() else None

    def copy_out(self, entry: Entry, block: Block, tokens: list[int], target: Bytes) -> bool:
        index = self.cache.index_of(entry.part, block, entry.length)
        if index is None or block.tokens[: len(tokens)] != tokens:
            return False
        self.loaded.runners[self.phase].download_part(entry.part, index, target)
        return True


class Follower:
    """Goes with one sequence. Until `restore` is done, the sequence may take no step."""

    def __init__(self, disk: PromptCache, sequence: int, tokens: list[int], most_reused: int, markers: Markers) -> None:
        self._disk, self._cache, self._store = disk, disk.cache, disk.writer.store
        self._sequence, self._tokens, self._markers = sequence, tokens, markers
        self._chain, self._used = Chain(disk.key, tokens), time.time_ns()
        self._restoring = self._restore(most_reused)
        self._kept = 0
        self._last_stop = -_STOP_GAP
        self._stops: list[int] = []
        """Those still to come, the next one last."""
        self._told: set[Entry] = set()
        self._missing: set[Entry] = set()

    def restore(self, deadline: float) -> bool:
        """Whether it is done. If not, it has got further."""
        return all(time.perf_counter() < deadline for _ in self._restoring)

    def keep(self) -> None:
        """After each step. The disk gets what is new, and hears that the rest is in use."""
        length = min(len(self._cache.tokens[self._sequence]), len(self._tokens))
        entries = self._pages(self._kept, length)
        self._kept = max(self._kept, length)
        while self._stops and self._stops[-1] <= length:
            entries += self._stop_at(self._stops.pop())
        if entries:
            self._tell(entries)

    def keep_end(self) -> None:
        """Before the sequence is released."""
        self.keep()
        if length := len(self._cache.tokens[self._sequence]):
            self._cache.take_snapshot(self._sequence)
            self._tell(self._stop_at(length) if length <= len(self._tokens) else [])

    def discard(self) -> None:
        """After logits that are not finite. If a device's mishap made them so, that must not outlive the process."""
        self._disk.writer.remove([self._chain.name(*entry) for entry in self._told])

    def _pages(self, start: int, stop: int) -> list[Entry]:
        """Those of full attention that are filled between these lengths."""
        ends = range(start // PAGE_CELLS + 1, stop // PAGE_CELLS + 1) if None in self._disk.sizes else ()
        return [Entry(None, end * PAGE_CELLS) for end in ends]

    def _snapshot(self, length: int) -> Iterator[Entry]:
        """What it takes to go on from this length, beside the filled pages of full attention. The rarest first."""
        if self._cache.states:
            yield Entry(STATE, length)
        for pool in self._cache.pools:
            pages = pool.entries(length, length)[0 if pool.window else length // PAGE_CELLS :]
            yield from (Entry(pool.window, min((page + 1) * PAGE_CELLS, length)) for page in reversed(pages))

    def _stop_at(self, length: int) -> list[Entry]:
        """Nothing, unless each of its entries is in memory or on the disk."""
        entries = [*self._snapshot(length)][::-1]
        if length - self._last_stop < _STOP_GAP or not all(self._holds(each) or self._has(each) for each in entries):
            return []
        self._last_stop = length
        return entries

    def _tell(self, entries: Sequence[Entry]) -> None:
        disk, present = self._disk, list(self._disk.memos)
        for entry in entries:
            if entry in self._told:
                continue
            self._told.add(entry)
            if self._store.has(name := self._chain.name(*entry)):
                present.append(name)
            else:
                tokens = self._tokens[(entry.length - 1) // PAGE_CELLS * PAGE_CELLS : entry.length]
                copy = partial(disk.copy_out, entry, self._block(entry), tokens)
                # Windows and snapshots are evicted long before the pages of full attention.
                disk.writer.add(name, Wanted(disk.sizes[entry.part], self._used, copy), urgent=entry.part is not None)
        disk.writer.touch(present, self._used)

    def _block(self, entry: Entry) -> Block:
        return self._cache.block_at(self._sequence, entry.length)

    def _holds(self, entry: Entry) -> bool:
        return self._cache.index_of(entry.part, self._block(entry), entry.length) is not None

    def _has(self, entry: Entry) -> bool:
        return entry not in self._missing and self._store.has(self._chain.name(*entry))

    def _restore(self, most: int) -> Iterator[None]:
        """It yields wherever others may take a step."""
        cache, sequence, length = self._cache, self._sequence, most
        shared = cache.seen_before[sequence]
        for page in self._pages(len(cache.tokens[sequence]), most):
            if not self._has(page):
                length = page.length - 1
                break
            shared = max(shared, page.length)
            yield
        # Each length that is tried in vain is a token that must be computed, at far greater cost.
        while length > len(cache.tokens[sequence]):
            if self._is_stored(length):
                failed = yield from self._graft(length)
                cache.resume(sequence, self._tokens[: most + 1])
                if not failed:
                    break
                self._missing.add(failed)
                length = failed.length if failed.part is None else length
            elif not length % PAGE_CELLS:
                yield
            length -= 1
        cache.seen_before[sequence] = shared
        self._plan_stops(len(cache.tokens[sequence]), shared)

    def _graft(self, length: int) -> Generator[None, None, Entry | None]:
        """Bring a prefix into memory. Gives the entry that is damaged or gone, or has no room, if there is one."""
        disk, cache, sequence = self._disk, self._cache, self._sequence
        cache.release(sequence)
        for entry in (*self._pages(0, length), *[*self._snapshot(length)][::-1]):
            cache.graft(sequence, self._tokens, entry.length)
            data = None if self._holds(entry) else disk.loaded.disk_staging()[0][: disk.sizes[entry.part]]
            if data is not None and not self._store.read(self._chain.name(*entry), data.data):
                return entry
            kind = wanted_snapshots(self._tokens, 0, self._markers).get(length) if entry.part == STATE else None
            if (index := cache.take_in(sequence, *entry, kind or Kind.END)) is None:
                return entry
            if data is not None:
                disk.loaded.runners[disk.phase].upload_part(entry.part, index, data)
                if entry.part != STATE:  # nothing holds a snapshot until the sequence resumes from it
                    yield
        return None

    def _plan_stops(self, resumed: int, shared: int) -> None:
        """Those that lie behind are not worth writing now, unless a prompt may well part just there."""
        stops = {len(self._tokens) - 1: Kind.END}
        if any(self._disk.sizes):  # a state, or a window
            stops = wanted_snapshots(self._tokens, shared, self._markers)
        new = {length for length, kind in stops.items() if length > resumed or kind in (Kind.OPENING, Kind.END)}
        lengths = {*stops, resumed} - {0}
        self._stops = sorted((each for each in lengths if each in new or self._is_stored(each)), reverse=True)
        self.keep()

    def _is_stored(self, length: int) -> bool:
        return all(map(self._has, self._snapshot(length)))
