"""What the passes make of one graph."""

from collections.abc import Mapping

from ..errors import GraphError
from ..graph.lazy import lazy
from ..graph.node import Graph, Node
from ..graph.record import record
from ..graph.splits import Split, splits_of
from ..graph.verifier import verify
from .memory import Arena
from .memory_check import check_memory
from .target import Target


@record
class Phase:
    """One graph, compiled."""

    target: Target
    stages: Mapping[str, Graph]
    """The graph as it was built, and after each pass."""
    arenas: Mapping[str, Arena]
    repeatable: tuple[Node, ...]
    fallbacks: Mapping[str, list[str]]

    @property
    def graph(self) -> Graph:
        return self.stages["split"]

    @lazy
    def splits(self) -> tuple[Split, ...]:
        return splits_of(self.graph)

    def verify(self) -> None:
        """Check each pass's result. It is apart from compiling, as fitting throws most results away."""
        previous: set[Node] = set()
        for name, graph in self.stages.items():
            try:
                verify(graph, devices_cut=name == "split", well_typed=previous)
            except GraphError as error:
                raise GraphError(f"after {name}: {error}") from None
            previous = set(graph.nodes)
        check_memory(self.graph, self.arenas, self.target.devices, self.repeatable)
