"""The passes, in order."""

from collections.abc import Callable

from ..graph.node import Graph
from ..graph.splits import dependents
from .drop_rows import drop_rows
from .fusion import fuse
from .memory import plan_memory
from .phase import Phase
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
