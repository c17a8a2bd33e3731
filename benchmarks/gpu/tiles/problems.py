"""The questions that lowering asks about a model, each with a small graph that makes it ask the same."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import seamline
from seamline.backends.cuda.described import Card
from seamline.backends.cuda.lowering import tuning
from seamline.backends.cuda.lowering.tuning import Question
from seamline.graph import DTYPES, I32, Builder, Rotary, Symbol
from seamline.graph.node import Graph, Node
from seamline.graph.ops import PAGE_CELLS
from seamline.graph.splits import needs_kernel

from ...shapes import random_matrix
from ..conversation import conversation_options
from ..setting import CARD, Workload
from .candidates import KINDS, Tile


@dataclass
class Case:
    """A graph under construction, with values for its inputs and weights."""

    tokens: int
    g: Builder = field(default_factory=Builder)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    weights: dict[str, NDArray[Any]] = field(default_factory=dict)
    outputs: list[Node] = field(default_factory=list)
    copies: int = 1
    pages: int = 0

    def floats(self, *shape: int) -> Node:
        """With a row for each token."""
        self.inputs[name := f"x{len(self.inputs)}"] = self.rng.standard_normal((self.tokens, *shape), np.float32)
        return self.g.input(name, (Symbol("T", self.tokens), *shape))

    def ints(self, values: NDArray[Any]) -> Node:
        self.inputs[name := f"i{len(self.inputs)}"] = values.astype(np.int32)
        return self.g.input(name, (Symbol("T", self.tokens),) if values.ndim == 1 else values.shape, I32)

    def weight(self, values: NDArray[Any], shape: tuple[int, ...], dtype: str) -> Node:
        self.weights[name := f"w{len(self.weights)}"] = values
        return self.g.weight(name, shape, DTYPES[dtype])

    def finish(self) -> Graph:
        return self.g.finish(**{f"y{index}": node for index, node in enumerate(self.outputs)})


class Problem(NamedTuple):
    question: Question
    node: Node
    """The model's first that asks it."""
    workload: Workload

    def case(self, least_bytes: int) -> Case:
        """With as many copies of the work as it takes to read that much."""
        case = Case(self.question.shape["tokens"])
        (self._attention if self.question.kind == "attention" else self._products)(case, least_bytes)
        return case

    def _products(self, case: Case, least_bytes: int) -> None:
        g, types = case.g, [matrix.type for matrix in self.node.op.weight_matrices(self.node.inputs)]
        stored = [random_matrix(kind.dtype, kind.bounds, case.rng) for kind in types]
        case.copies, columns = -(-least_bytes // sum(kind.nbytes for kind in types)), types[0].bounds[-1]
        for _ in range(case.copies):
            x = case.floats(columns)
            if getattr(self.node.op, "prologue", None):
                x = g.rms_norm(x, case.weight(np.ones(columns, np.float32), (columns,), "f32"), 1e-5)
            ys = [g.linear(x, case.weight(w, t.bounds, t.dtype.name)) for w, t in zip(stored, types, strict=True)]
            case.outputs += [g.activation(ys[0], "silu") * ys[1]] if self.question.shape["gated"] else ys

    def _attention(self, case: Case, least_bytes: int) -> None:
        g, shape, depth = case.g, self.workload.dense.shape, self.workload.depths[1]
        size, steps, apart = shape.head_size, np.arange(case.tokens), self.question.shape["apart"]
        sequences, positions = steps * apart, depth + steps * (not apart)
        count, length = int(sequences[-1]) + 1, int(positions[-1]) // PAGE_CELLS + 1
        case.pages, table = count * length, np.arange(count * length).reshape(count, length)
        slots = case.ints(table[sequences, positions // PAGE_CELLS] * PAGE_CELLS + positions % PAGE_CELLS)
        addressing = (case.ints(table), case.ints(sequences), at := case.ints(positions))
        dims = (case.pages, PAGE_CELLS, shape.kv_heads, size)
        case.copies = -(-least_bytes // (4 * prod(dims)))
        for copy in range(case.copies):
            q, k = (g.rope(case.floats(heads, size), at, Rotary(size)) for heads in (shape.heads, shape.kv_heads))
            keys = g.write_rows(g.cache(f"keys{copy}", "keys", dims, DTYPES["f16"]), k, slots)
            v = case.floats(shape.kv_heads, size)
            values = g.write_rows(g.cache(f"values{copy}", "values", dims, DTYPES["f16"]), v, slots)
            case.outputs.append(
                g.attend(q, keys, values, addressing, Symbol("S", length * PAGE_CELLS), scale=size**-0.5)
            )


def problems(workload: Workload) -> dict[str, Problem]:
    """By key: those of the dense model, for the steps that the stage `speed` takes."""
    plan = seamline.plan(workload.dense.file, devices=CARD, gpu_layers=-1, **conversation_options(workload))
    card, found = plan.trial.devices[CARD], dict[str, Problem]()
    assert isinstance(card, Card)
    for phase in plan.phases.values():
        for node in filter(needs_kernel, phase.graph.nodes):
            for question in _questions(node, card) if node.device == CARD else ():
                is_own = question.kind in KINDS and question.capability == card.capability  # not a plain family's
                if is_own and question.shape["tokens"] in (*workload.sequences, workload.prompt):
                    found.setdefault(question.key, Problem(question, node, workload))
    in_order = sorted(found.values(), key=lambda problem: problem.question.shape["tokens"])
    by_kind = [[each for each in in_order if each.question.kind == kind][: workload.cases] for kind in KINDS]
    return {problem.question.key: problem for each in by_kind for problem in each}


def _questions(node: Node, card: Card) -> list[Question]:
    asked = []

    def listen(question: Question) -> Tile:
        asked.append(question)
        return tuning.from_table(question)

    card.traits = replace(card.traits, tuning=listen)
    card.scratch_size(node)  # which lowers it for every bucket
    return asked
