"""The values that pass from rank to rank, and how many steps can follow one another through the ranks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..backends.interface import Backend, rank_of
from ..graph.alias import alias_of, storage_of
from ..graph.node import Node
from ..graph.ops import Input, Transfer, Weight
from ..graph.splits import does_work
from ..passes.phase import Phase


class Crossing(NamedTuple):
    source: str
    target: str
    nbytes: int
    direct: bool
    """From card to card. Any other passes through both hosts' memory."""

    @property
    def sender(self) -> int:
        return rank_of(self.source)

    @property
    def receiver(self) -> int:
        return rank_of(self.target)


def crossing_of(node: Node, devices: Mapping[str, Backend]) -> Crossing | None:
    if not isinstance(node.op, Transfer) or rank_of(node.device) == rank_of(node.inputs[0].device):
        return None
    source = node.inputs[0]
    link, alias = devices[source.device].card_link, alias_of(source)
    alike = link is not None and link == devices[node.device].card_link and alias and alias.strides == node.type.strides
    # A card waits for its last send before the next. That cannot go round in a circle if only later ranks receive.
    direct = bool(alike) and rank_of(source.device) < rank_of(node.device)
    return Crossing(source.device, node.device, node.type.nbytes, direct)


def crossings(phase: Phase) -> list[Crossing]:
    return [found for node in phase.graph.nodes if (found := crossing_of(node, phase.target.devices))]


def first_return(nodes: Sequence[Node]) -> int:
    """The index of the first node by which a value comes back to rank 0, or the length if none does."""
    returns = (
        index
        for index, node in enumerate(nodes)
        if isinstance(node.op, Transfer) and rank_of(node.device) == 0 != rank_of(node.inputs[0].device)
    )
    return next(returns, len(nodes))


def steps_in_flight(phases: Iterable[Phase]) -> int:
    """One for each rank that has layers, if rank 0 can put off the end of a step."""
    shared = [phase for phase in phases if first_return(phase.graph.nodes) < len(phase.graph.nodes)]
    if not shared or not all(_end_can_wait(phase.graph.nodes) for phase in shared):
        return 1
    return max(len(set(map(rank_of, shared[0].target.layers.values()))), 1)


def _end_can_wait(nodes: Sequence[Node]) -> bool:
    """Later steps use the same arena meanwhile, so the end must need nothing that the beginning left on rank 0."""
    end = [node for node in nodes[first_return(nodes) :] if does_work(node)]
    made = set(end)
    origins = (storage_of(x).node for node in end for x in node.inputs if rank_of(x.device) == 0)
    on_rank_0 = all(rank_of(node.device) == 0 for node in end)
    return on_rank_0 and all(origin in made or isinstance(origin.op, (Input, Weight)) for origin in origins)
