"""The passes, in order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..errors import GraphError
from ..graph.lazy import lazy
from ..graph.node import Graph, Node
from ..graph.splits import Split, dependents, splits_of
from ..graph.verifier import verify
from .drop_rows import drop_rows
from .fusion import fuse
from .memory import Arena, plan_memory
from .memory_check import check_memory
from .place import place
from .precision import mark_precision
from .split import split
from .target import Compilation, Target

PIPELINE: dict[str, Callable[[Graph, Compilation], Graph]] = {
    "drop_rows": drop_rows,
    "precision": mark_precision,
    "place": place,
    "fuse": fuse,
    "split": split,
}
_BEFORE_PLACEMENT = list(PIPELINE)[: list(PIPELINE).index("place")]


@dataclass(frozen=True)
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


def run_passes(graph: Graph, target: Target, repeat_input: str | None = None, earlier: Phase | None = None) -> Phase:
    """What depends on `repeat_input` can be run again, with another value of it, once a step is done.

    `earlier` is the same graph compiled for another placement. The passes before placement are taken from it.
    """
    compilation = Compilation(target)
    stages = {"build": graph}
    for name, apply in PIPELINE.items():
        if earlier and name in _BEFORE_PLACEMENT:
            graph = earlier.stages[name]
        elif name not in target.skip_passes:
            graph = apply(graph, compilation)
        stages[name] = graph
    repeatable = dependents(graph, repeat_input) if repeat_input else ()
    return Phase(target, stages, plan_memory(graph, target.devices, repeatable), repeatable, compilation.fallbacks)
