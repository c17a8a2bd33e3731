"""The parts in which a cache leaves its devices: a page of one pool, or a slot of state, each with all its layers."""

from collections.abc import Iterable, Mapping
from typing import Final, Literal

from ...graph.node import Graph, Node
from ...graph.ops import Cache
from .page_pool import Window, pages_for

STATE: Final = "state"
Part = Window | Literal["state"]

_LEAST_QUEUED, _MOST_QUEUED = 16 << 20, 256 << 20


def caches_by_part(graph: Graph) -> dict[Part, list[Node]]:
    """In an order that the passes do not change."""
    parts: dict[Part, list[Node]] = {}
    for node in sorted(graph.nodes, key=lambda node: node.name):
        if isinstance(node.op, Cache):
            parts.setdefault(STATE if node.op.holds == STATE else node.op.window, []).append(node)
    return parts


def entry_bytes(cache: Node) -> int:
    """Of one page or slot."""
    return cache.type.nbytes // cache.type.bounds[0]


def part_sizes(graph: Graph) -> dict[Part, int]:
    return {part: sum(map(entry_bytes, caches)) for part, caches in caches_by_part(graph).items()}


def snapshot_bytes(sizes: Mapping[Part, int]) -> int:
    """The most that the state and the windows hold at one position."""
    return sum(size * (1 if part == STATE else pages_for(part) + 1) for part, size in sizes.items() if part)


def staging_bytes(graphs: Iterable[Graph], batch: int) -> tuple[int, int]:
    """For a prompt cache on disk: room to read one part, and for what two steps leave to be written."""
    sizes = [part_sizes(graph) for graph in graphs]
    largest = max((size for each in sizes for size in each.values()), default=0)
    of_a_step = max(each.get(None, 0) * pages_for(batch) + snapshot_bytes(each) for each in sizes)
    return largest, max(min(2 * of_a_step, _MOST_QUEUED), _LEAST_QUEUED, largest)
