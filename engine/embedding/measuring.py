"""`profile`, `check` and `read` for an embedder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError
from ...graph.node import Graph
from ...passes.pipeline import run_passes
from ...scheduler.trials import PREFILL
from ..diagnostics.checking import Checker, Comparison
from ..diagnostics.inspection import node_named
from ..profiling.op_timing import Profiler
from ..profiling.profile import Profile
from .packing import Packer, Text


def embedding_profile(packer: Packer, prompt: int, repeats: int) -> Profile:
    profiler = Profiler(packer.loaded)
    profiler.measure(PREFILL, random_work(packer, prompt), lambda: None, repeats, prompt)
    return profiler.finish()


def random_work(packer: Packer, tokens: int) -> Callable[[], object]:
    """In texts as long as the context allows."""
    if not tokens:
        raise OptionError(f"A model for {packer.model.purpose} has only prefill to measure. Raise the prompt (-p).")
    ids, context = np.random.default_rng(0).integers(packer.embedded_tokens, size=tokens).tolist(), packer.plan.context
    texts, output = [Text(ids[at : at + context]) for at in range(0, tokens, context)], packer.outputs[-1]
    return lambda: [packer.run(texts[step], output, packer.width) for step in packer.steps(texts)]


def check_text(packer: Packer, text: Text) -> list[Comparison]:
    """With a part of it as a neighbour, if there is room."""
    texts = [text, Text(text.ids[: len(text.ids) // 2 + 1])]
    step = packer.prepare(texts[next(packer.steps(texts))], packer.width)
    return Checker(packer.model).compare(PREFILL, packer.loaded.runners[PREFILL], *step)


def read_text_nodes(packer: Packer, text: Text, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    graph = packer.model.planned_graph(packer.plan, PREFILL, len(text.ids)).graph
    wanted = {f"read {name}": node_named(graph, name) for name in names}
    phase = run_passes(Graph(graph.nodes, {**graph.outputs, **wanted}), packer.plan.phases[PREFILL].target)
    phase.verify()
    inputs, sizes = packer.prepare([text], packer.width)
    with packer.loaded.extra_phase(phase) as runner:
        runner.run(inputs, sizes)
        return {name: runner.output(f"read {name}", sizes).copy() for name in names}
