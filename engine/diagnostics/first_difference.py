"""Finds the first sub-layer in which a model departs from transformers.

A definition's nodes have no names that transformers knows. So a module agrees if any node of its layer has its value.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ...graph.dtypes import F32
from ...graph.node import Graph, Node
from ...graph.types import Symbol
from ...models.common.step import OUTPUTS, TOKENS
from ...passes.pipeline import run_passes
from ...scheduler.trials import DECODE, PREFILL
from ..session import Feed, Session
from .transformers_oracle import Array, Oracle

Steps = Sequence[Sequence[Feed]]
Rows = tuple[list[int], Array]
"""Positions in a sequence, and a node's value at each."""

_KINDS = {"Norm": "norm", "Att(entio)?n": "attention", "MLP|Mo[Ee]|FeedForward|Experts": "feed-forward"}
"""By the name of transformers' class."""
_LEAST_ERROR, _SURE_ERROR = 1e-3, 1e-2
_GROWTH = 30
"""How much later layers may enlarge an error."""


def last_rows(feeds: Sequence[Feed]) -> list[int]:
    return [int(end) - 1 for end in np.cumsum([len(feed.tokens) for feed in feeds])]


def first_difference(session: Session, oracle: Oracle, steps: Steps, sequence: int, tokens: Sequence[int]) -> str:
    """`steps` feed the sequence with `tokens`, or with the first of them. Its feed has that place in each step."""
    graph = session.model.planned_graph(session.plan, PREFILL).graph
    states = [node for node in graph.nodes if _is_state(node, oracle.config.hidden_size)]
    ends = {node.layer: node for node in states if node.layer is not None}
    outside = [node for node in states if node.layer is None]
    edges = {"embedding": oracle.layers[0], "head": oracle.head} if oracle.layers else {}
    expected = oracle.values(tokens, dict(enumerate(oracle.layers)), edges)
    actual = _read(session, graph, steps, sequence, [*ends.values(), *outside])

    def error(key: object, nodes: Iterable[Node]) -> float:
        return _least_error(expected[key], [actual[node.name] for node in nodes]) if key in expected else 0

    errors = {layer: error(layer, [node]) for layer, node in ends.items()}
    tolerance = float(np.clip(max(errors.values(), default=0) / _GROWTH, _LEAST_ERROR, _SURE_ERROR))
    layer = next((layer for layer, size in errors.items() if size > tolerance), None)
    if layer is None:
        if error("head", outside) > tolerance:
            return "The final norm differs, between the last layer and the output head."
        return "All agrees up to the last layer and the output head's input: look at the head, its scale and cap."
    if layer == 0 and error("embedding", list(takewhile(outside.__contains__, states))[-1:]) > tolerance:
        return "The embedding differs, before the first layer."
    parts = dict(oracle.layers[layer].named_children())
    expected = oracle.values(tokens, parts, {})
    inside = [node for node in states if node.layer == layer]
    actual = _read(session, graph, steps, sequence, inside)
    start = f"The first layer whose output differs is {layer}, at the node {ends[layer].name}."
    for name in expected:
        if error(name, inside) > tolerance:
            known_as = type(parts[name]).__name__
            kind = next((kind for pattern, kind in _KINDS.items() if re.search(pattern, known_as)), "sub-layer")
            return f"{start} In it, the first part that differs is the {kind} that transformers calls {name}."
    return f"{start} Each of its parts agrees: look at how they are added to the residual."


def _is_state(node: Node, width: int) -> bool:
    if len(node.types) != 1 or node.type.dtype != F32 or node.shape[1:] != (width,):
        return False
    return isinstance(rows := node.shape[0], Symbol) and rows.name in (TOKENS, OUTPUTS)


def _read(session: Session, graph: Graph, steps: Steps, sequence: int, nodes: Sequence[Node]) -> dict[str, Rows]:
    outputs = {**graph.outputs, **{f"read {node.name}": node for node in nodes}}
    phase = run_passes(Graph(graph.nodes, outputs), session.plan.phases[DECODE].target)
    positions: dict[str, list[int]] = {node.name: [] for node in nodes}
    pieces: dict[str, list[Array]] = {node.name: [] for node in nodes}
    forget(session)
    with session.loaded.extra_phase(phase) as runner:
        for feeds in steps:
            start, rows, count = len(session.cache.tokens[sequence]), last_rows(feeds), len(feeds[sequence].tokens)
            session.step(feeds, rows, runner)
            for node in nodes:
                every_token = getattr(node.shape[0], "name", "") == TOKENS
                last, own = (rows[sequence], count) if every_token else (sequence, 1)
                positions[node.name] += range(start + count - own, start + count)
                value = runner.output(f"read {node.name}", runner.sizes)
                pieces[node.name].append(value[last + 1 - own : last + 1].copy())
    return {name: (positions[name], np.concatenate(pieces[name])) for name in pieces}


def forget(session: Session) -> None:
    for sequence in range(session.model.options.parallel):
        session.cache.release(sequence, keep=False)


def _least_error(expected: Array, candidates: Iterable[Rows]) -> float:
    """By the worst row, since a wrong window shows only in the last few."""

    def errors(positions: list[int], values: Array) -> NDArray[np.float64]:
        wanted = expected[positions].astype(np.float64)
        return np.asarray(np.linalg.norm(values - wanted, axis=-1) / (np.linalg.norm(wanted, axis=-1) + 1e-30))

    return min((float(np.nan_to_num(errors(*rows).max(), nan=np.inf)) for rows in candidates), default=np.inf)
