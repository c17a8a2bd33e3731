"""Reads the values of named nodes."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError
from ...graph.alias import is_cache
from ...graph.node import Graph, Node
from ...graph.ops import Mask
from ...graph.types import Symbol
from ...models.common.step import OUTPUTS, TOKENS
from ...passes.pipeline import run_passes
from ...scheduler.trials import DECODE, PREFILL
from ..model import OUTPUT_LIMIT
from ..session import Feed, Session, chunks


def read_nodes(session: Session, tokens: Sequence[int], names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Compiles the model again with these nodes as outputs, so that fusion does not hide them."""
    plan, size = session.plan, min(session.batch, OUTPUT_LIMIT)
    graph = session.model.planned_graph(plan, PREFILL, size).graph
    wanted = {f"read {name}": node_named(graph, name) for name in names}
    target = plan.phases[DECODE].target
    phase = run_passes(Graph(graph.nodes, {**graph.outputs, **wanted}), target)
    phase.verify()
    pieces: dict[str, list[NDArray[Any]]] = {name: [] for name in names}
    with session.loaded.extra_phase(phase) as runner:
        for chunk in chunks(tokens, size):
            session.step([Feed(0, chunk)], range(len(chunk)), runner)
            for name, own in pieces.items():
                own.append(runner.output(f"read {name}", runner.sizes).copy())
    session.cache.release(0, keep=False)  # these kernels may round otherwise than the plan's
    return {name: _join(own, wanted[f"read {name}"]) for name, own in pieces.items()}


def node_named(graph: Graph, name: str) -> Node:
    readable = {n.name: n for n in graph.nodes if len(n.types) == 1 and n.inputs and not is_cache(n)}
    if not isinstance(name, str) or name not in readable:
        close = difflib.get_close_matches(str(name), readable, 3)
        hint = f"Close names are: {', '.join(close)}." if close else "`seamline graph` lists them."
        raise OptionError(f"No computed node is named {name!r}. {hint}")
    return readable[name]


def _join(pieces: list[NDArray[Any]], node: Node) -> NDArray[Any]:
    """Along the axis of tokens. Attention's columns grow from chunk to chunk, so earlier ones are padded."""
    axes = [axis for axis, dim in enumerate(node.shape) if isinstance(dim, Symbol) and dim.name in (TOKENS, OUTPUTS)]
    if not axes:
        return pieces[0]
    filler, padded = -np.inf if isinstance(node.op, Mask) else 0, []
    for piece in pieces:
        missing = np.subtract(pieces[-1].shape, piece.shape)
        missing[axes[0]] = 0
        padded.append(np.pad(piece, [(0, count) for count in missing], constant_values=filler))
    return np.concatenate(padded, axes[0])
