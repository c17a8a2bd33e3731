"""The tree of cached blocks with their snapshots, and what is evicted from it."""

from collections.abc import Iterable, Iterator, Sequence

from ...graph.ops import PAGE_CELLS
from ...graph.state_ops import NO_SLOT
from .page_pool import Block, PagePool
from .snapshots import ENDS, Kind, Snapshot, tips


class PrefixTree:
    def __init__(self, pools: Sequence[PagePool]) -> None:
        self.root, self._pools = Block(), pools
        self.snapshot_in: dict[int, Snapshot] = {}
        """By slot of state."""
        self._pins: dict[Snapshot, list[tuple[PagePool, Block]]] = {}
        """Every snapshot, with the pages that its windows see."""
        self._requests = 0

    def grow(self, chain: Sequence[Block]) -> Block:
        """An empty block after the last, with one user."""
        parent = chain[-1] if chain else self.root
        parent.children.append(Block(parent, users=1))
        return parent.children[-1]

    def leave(self, block: Block) -> None:
        block.users -= 1
        if self._is_useless(block):
            self.drop(block)

    def truncate(self, block: Block, length: int) -> None:
        """Let the text end inside this block."""
        del block.tokens[length % PAGE_CELLS :]
        for child in block.children.copy():
            self.drop(child)
        for snapshot in [each for each in block.snapshots if each.length > length]:
            self._forget(snapshot)

    def drop(self, block: Block) -> None:
        """With all that follows it."""
        if block.parent:
            block.parent.children.remove(block)
        doomed = [block]
        while doomed:
            block = doomed.pop()
            doomed += block.children
            block.parent, block.children = None, []
            for snapshot in block.snapshots.copy():
                self._forget(snapshot)
            for pool in self._pools:
                pool.forget(block)

    def make_room(self, pool: PagePool, pages: int) -> None:
        """Evict until so many pages are blank: the oldest first, but those of snapshots last."""
        while len(pool.blank) < pages:
            if block := next((each for each in pool.idle if not pool.pins[each]), None):
                pool.forget(block)
                self._prune(block)
            else:
                pinning = (s for s, pins in self._pins.items() if any(p is pool and b in p.idle for p, b in pins))
                self.evict_snapshot(pinning)

    def hang(self, chain: Sequence[Block], length: int, slot: int, kind: Kind, request: int) -> Snapshot | None:
        """Add a snapshot of a sequence that holds its windows there, unless that place or slot has one."""
        block = chain[(length - 1) // PAGE_CELLS]
        if slot in self.snapshot_in or any(each.length == length for each in block.snapshots):
            return None
        block.snapshots.append(snapshot := Snapshot(block, length, slot, kind, request))
        if slot != NO_SLOT:
            self.snapshot_in[slot] = snapshot
        windows = (pool for pool in self._pools if pool.window)
        self._pins[snapshot] = [(pool, chain[entry]) for pool in windows for entry in pool.entries(length, length)]
        for pool, seen in self._pins[snapshot]:
            pool.pins[seen] += 1
        return snapshot

    def move(self, snapshot: Snapshot, chain: Sequence[Block]) -> None:
        """To the end of a branch, which will outlive the block that it was copied from."""
        if snapshot in self._pins:
            self._forget(snapshot)
            self._prune(snapshot.block)
        self.hang(chain, snapshot.length, snapshot.slot, snapshot.kind, snapshot.request)

    def evict_snapshot(self, candidates: Iterable[Snapshot]) -> Snapshot | None:
        open_ends = tips(self._pins)
        victim = min(candidates, key=lambda each: each.worth(self._requests, each in open_ends), default=None)
        if victim:
            if victim in open_ends:
                victim.hand_over()
            self._forget(victim)
            self._prune(victim.block)
        return victim

    def note_request(self, found: Iterable[tuple[Block, int]], resumed: Snapshot | None) -> int:
        """Of a prompt with these matches. Gives its number."""
        self._requests += 1
        if resumed and resumed.kind in ENDS:  # a request's other ends have been passed over
            for each in self._pins:
                if each is not resumed and (each.kind, each.request) == (Kind.END, resumed.request):
                    each.kind = Kind.PLAIN
        for block, end in found:
            for each in block.snapshots:
                if each is resumed or (each.kind is Kind.OPENING and each.length <= end):
                    each.request = self._requests
                    for pool in self._pools:
                        pool.refresh(block)
        return self._requests

    def note_thinking(self, chain: Sequence[Block], position: int, request: int) -> None:
        """Of a sequence's snapshots, the last that does not lie beyond this position is the one before thinking."""
        snapshots = [each for block in chain for each in block.snapshots if each.kind is not Kind.OPENING]
        for each in snapshots:
            each.kind = Kind.BOUNDARY if each.kind is Kind.THINKING else each.kind
        near = [each for each in snapshots if position - PAGE_CELLS < each.length <= position]
        if last := max(near, key=lambda each: each.length, default=None):
            last.kind, last.request = Kind.THINKING, request

    def _forget(self, snapshot: Snapshot) -> None:
        snapshot.block.snapshots.remove(snapshot)
        self.snapshot_in.pop(snapshot.slot, None)
        for pool, block in self._pins.pop(snapshot):
            pool.pins[block] -= 1
            if not pool.pins[block]:
                del pool.pins[block]

    def _prune(self, block: Block) -> None:
        while (parent := block.parent) and self._is_useless(block):
            self.drop(block)
            block = parent

    def _is_useless(self, block: Block) -> bool:
        """A block that has left a window still leads to later ones. Full attention needs every page."""
        if block.users:
            return False
        if not block.tokens or any(pool.window is None and block not in pool.page_of for pool in self._pools):
            return True
        return not (block.children or block.snapshots or any(block in pool.page_of for pool in self._pools))


def matches(root: Block, tokens: list[int]) -> Iterator[tuple[Block, int]]:
    """Each block that goes on as the tokens do, with the position at which the two part."""
    ends = [root]  # several, if sequences computed the same tokens side by side
    for start in range(0, len(tokens), PAGE_CELLS):
        page, children, ends = tokens[start : start + PAGE_CELLS], [c for end in ends for c in end.children], []
        if not children:
            return
        for child in children:
            if shared := len(page) if child.tokens == page else shared_length(child.tokens, page):
                yield child, start + shared
            if shared == PAGE_CELLS:
                ends.append(child)


def path_to(block: Block) -> list[Block]:
    path = []
    while block.parent:
        path.append(block)
        block = block.parent
    return path[::-1]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
