"""Which cache pages hold which positions of which sequence, and the prefixes that sequences share.

All that is cached forms one tree of blocks, and a sequence is a path from its root. Only full blocks are shared, and
only a path's last block is written, so no page ever has two writers.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..graph.ops import PAGE_CELLS
from .page_pool import Block, PagePool, Window, pages_for


class PagedCache:
    def __init__(self, pages: Mapping[Window, int], sequences: int, context: int) -> None:
        self._shape = pages, sequences, context
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        pages, sequences, context = self._shape
        self.pools = [PagePool(count, window, sequences, context) for window, count in pages.items()]
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        """What each sequence has in the cache."""
        self._chains: list[list[Block]] = [[] for _ in range(sequences)]
        self._root = Block()
        self._changes_begun = 0

    def release_all(self, *, keep: bool = True) -> None:
        """Safe after Ctrl-C too: if that came in the middle of a change, all is forgotten."""
        if self._changes_begun:
            self.clear()
        for sequence in range(len(self.tokens)):
            self.release(sequence, keep=keep)

    def reserve(self, sequence: int, count: int) -> bool:
        """Hold the pages for `count` more tokens, evicting the oldest prefixes. False if too many are in use."""
        chain, start = self._chains[sequence], len(self.tokens[sequence])
        added = pages_for(start + count) - len(chain)
        if added <= 0:
            return True
        self._slide_windows()
        if any(pool.free_pages < added for pool in self.pools):
            return False
        with self._changing():
            for _ in range(added):
                parent = chain[-1] if chain else self._root
                chain.append(Block(parent, users=1))
                parent.children.append(chain[-1])
            for pool in self.pools:
                while len(pool.blank) < added:
                    self._evict(pool)
                pool.hold(sequence, chain, pool.entries(start, start + count))
        return True

    def has_room(self, lengths: Iterable[tuple[int, int]]) -> bool:
        """Whether all of these sequences could grow to these lengths."""
        self._slide_windows()
        wanted = list(lengths)
        return all(sum(pool.lacks(*each) for each in wanted) <= pool.free_pages for pool in self.pools)

    def append(self, sequence: int, tokens: Sequence[int]) -> None:
        """Record tokens that a step has written to reserved pages."""
        chain, cached = self._chains[sequence], self.tokens[sequence]
        for position, token in enumerate(tokens, len(cached)):
            chain[position // PAGE_CELLS].tokens.append(token)
        cached += tokens

    def resume(self, sequence: int, prompt: list[int]) -> int:
        """Start a sequence with the longest prefix that is cached, short of the last token. Gives its length."""
        self.release(sequence)
        chain, length = self._longest_match(prompt)
        while not all(pool.can_resume(chain, length) for pool in self.pools):
            length = (length - 1) // PAGE_CELLS * PAGE_CELLS
        with self._changing():
            self._chains[sequence] = chain = chain[: pages_for(length)]
            self.tokens[sequence] = prompt[:length]
            for block in chain:
                block.users += 1
            self._end_at(sequence, length)
        return length

    def keep_prefix(self, sequence: int, tokens: Sequence[int]) -> int:
        """Cut a sequence to what it shares with `tokens`. Gives its new length."""
        return self.cut(sequence, shared_length(self.tokens[sequence], tokens))

    def cut(self, sequence: int, length: int) -> int:
        """Gives the new length, which is less than asked if a page is shared or a window has moved on."""
        chain, cached = self._chains[sequence], self.tokens[sequence]
        shared = length % PAGE_CELLS and chain[length // PAGE_CELLS].users > 1
        if shared or not all(pool.can_resume(chain, length) for pool in self.pools if pool.window):
            return self.resume(sequence, cached[: length + 1])
        with self._changing():
            del cached[length:]
            self._end_at(sequence, length)
        return length

    def release(self, sequence: int, *, keep: bool = True) -> None:
        """Its pages count as free. With `keep` they stay for others to resume from, until they are evicted."""
        chain = self._chains[sequence].copy()
        self.cut(sequence, 0)
        while not keep and chain and not chain[-1].users and not chain[-1].children:
            with self._changing():
                self._drop(chain.pop())

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._changes_begun += 1
        yield  # an exception leaves the count raised
        self._changes_begun -= 1

    def _end_at(self, sequence: int, length: int) -> None:
        chain, entries = self._chains[sequence], pages_for(length)
        for pool in self.pools:
            pool.hold(sequence, chain, pool.entries(length, length))
        while len(chain) > entries:
            block = chain.pop()
            block.users -= 1
            if self._is_useless(block):
                self._drop(block)
        if length % PAGE_CELLS:  # the rest of this page will be overwritten
            del chain[-1].tokens[length % PAGE_CELLS :]
            for child in chain[-1].children.copy():
                self._drop(child)

    def _longest_match(self, prompt: list[int]) -> tuple[list[Block], int]:
        ends, length = [self._root], 0  # several, if sequences computed the same tokens side by side
        while length + PAGE_CELLS < len(prompt):
            page = prompt[length : length + PAGE_CELLS]
            if not (following := [child for end in ends for child in end.children if child.tokens == page]):
                break
            ends, length = following, length + PAGE_CELLS
        last, more, rest = ends[0], 0, prompt[length : length + PAGE_CELLS]
        doomed = self._next_evicted(pages_for(len(prompt) - length))
        for child in (child for end in ends for child in end.children if not child.users):
            shared = shared_length(child.tokens, rest)
            # To write into a page loses all that follows it, which only a repeated prompt is worth.
            if not child.children or child in doomed or length + shared == len(prompt):
                shared = min(shared, len(prompt) - length - 1)
                last, more = (child, shared) if shared > more else (last, more)
        return _path_to(last), length + more

    def _next_evicted(self, pages: int) -> set[Block]:
        """The path that would lose its end if this many pages were taken."""
        full = [pool for pool in self.pools if pool.window is None and pool.idle and len(pool.blank) < pages]
        return {block for pool in full for block in _path_to(next(iter(pool.idle)))}

    def _slide_windows(self) -> None:
        """Take back the pages that have left each sequence's window."""
        for pool in (pool for pool in self.pools if pool.window):
            with self._changing():
                for sequence, (chain, cached) in enumerate(zip(self._chains, self.tokens, strict=True)):
                    pool.hold(sequence, chain, pool.entries(len(cached), len(chain) * PAGE_CELLS))

    def _evict(self, pool: PagePool) -> None:
        block = next(iter(pool.idle))
        pool.forget(block)
        while (parent := block.parent) and self._is_useless(block):
            self._drop(block)
            block = parent

    def _is_useless(self, block: Block) -> bool:
        """A block that has left a window still leads to later ones. Full attention needs every page."""
        if block.users:
            return False
        if not block.tokens or any(pool.window is None and block not in pool.page_of for pool in self.pools):
            return True
        return not block.children and not any(block in pool.page_of for pool in self.pools)

    def _drop(self, block: Block) -> None:
        """With all that follows it."""
        if block.parent:
            block.parent.children.remove(block)
        doomed = [block]
        while doomed:
            block = doomed.pop()
            doomed += block.children
            block.parent, block.children = None, []
            for pool in self.pools:
                pool.forget(block)


def _path_to(block: Block) -> list[Block]:
    path = []
    while block.parent:
        path.append(block)
        block = block.parent
    return path[::-1]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
