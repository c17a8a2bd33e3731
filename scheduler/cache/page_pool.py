"""The pages of one window size: which are in use, which hold a prefix that may be wanted again, and which are free."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ...graph.ops import PAGE_CELLS

if TYPE_CHECKING:
    from .snapshots import Snapshot

Window = int | None


@dataclass(eq=False, slots=True, repr=False)
class Block:
    """Up to a page of tokens that follow those of its parent. Each pool may have a page for it."""

    parent: "Block | None" = None
    tokens: list[int] = field(default_factory=list)
    children: list["Block"] = field(default_factory=list)
    users: int = 0
    """The sequences that pass through it."""
    snapshots: list["Snapshot"] = field(default_factory=list)


def pages_for(cells: int) -> int:
    return -(-cells // PAGE_CELLS)


class PagePool:
    """Serves all the layers that have one window size, with a row of the page table for each sequence."""

    def __init__(self, pages: int, window: Window, sequences: int, context: int) -> None:
        self.window = window
        self.table = np.zeros((sequences, pages_for(context)), np.int32)
        self.references = [0] * pages
        self.page_of: dict[Block, int] = {}
        self.held = [range(0)] * sequences
        """The entries of each row that are in use."""
        self.idle: OrderedDict[Block, None] = OrderedDict()
        """The blocks whose pages nobody holds, oldest first."""
        self.pins = Counter[Block]()
        """How many snapshots need each block's page."""
        # Blank pages are taken again first, so that memory is committed only as far as the cache has ever filled.
        self.blank = list(reversed(range(pages)))

    @property
    def free_pages(self) -> int:
        return len(self.blank) + len(self.idle)

    def entries(self, start: int, stop: int) -> range:
        """Those that the positions `start` to `stop` read and write."""
        return range(0 if self.window is None else max(start + 1 - self.window, 0) // PAGE_CELLS, pages_for(stop))

    def can_resume(self, chain: Sequence[Block], position: int, branches: bool = False) -> bool:
        """With `branches`, the last page is to be copied, which takes a free one."""
        entries = self.entries(position, position)
        if not all(chain[entry] in self.page_of for entry in reversed(entries)):
            return False
        return not branches or sum(chain[entry] in self.idle for entry in entries[:-1]) < self.free_pages

    def lacks(self, sequence: int, length: int) -> int:
        """How many more pages the sequence will hold once it is this long."""
        return max(len(self.entries(length - 1, length)) - len(self.held[sequence]), 0)

    def hold(self, sequence: int, chain: Sequence[Block], wanted: range) -> None:
        """Hold these entries and no others. A block without a page takes a blank one."""
        held = self.held[sequence]
        # A page is of no use without those before it, so the last ones must be the first to be evicted.
        behind, ahead = range(held.start, min(wanted.start, held.stop)), range(max(wanted.stop, held.start), held.stop)
        for entry in (*behind, *reversed(ahead)):
            page = self.page_of[chain[entry]]
            self.references[page] -= 1
            if not self.references[page]:
                self.idle[chain[entry]] = None
        before = range(wanted.start, min(held.start, wanted.stop))
        for entry in (*before, *range(max(held.stop, wanted.start), wanted.stop)):
            block = chain[entry]
            if block not in self.page_of:
                self.page_of[block] = self.blank.pop()
            self.idle.pop(block, None)
            self.table[sequence, entry] = page = self.page_of[block]
            self.references[page] += 1
        self.held[sequence] = wanted

    def refresh(self, block: Block) -> None:
        if block in self.idle:
            self.idle.move_to_end(block)

    def forget(self, block: Block) -> None:
        """Of a block that nobody holds."""
        if block in self.page_of:
            del self.idle[block]
            self.blank.append(self.page_of.pop(block))

    def slots(self, sequence: int, start: int, stop: int) -> list[int]:
        page = self.table.item
        return [page(sequence, p // PAGE_CELLS) * PAGE_CELLS + p % PAGE_CELLS for p in range(start, stop)]
