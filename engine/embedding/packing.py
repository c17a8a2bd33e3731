"""Packs whole texts into steps, with no padding, and runs them."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.common.packed_step import ALL_ROWS, LENGTHS, LONGEST, TOKEN_TYPES
from ...models.common.step import OUTPUT_ROWS, OUTPUTS, TOKENS
from ...scheduler.plan import Plan
from ...scheduler.runner import Runner
from ...scheduler.trials import PREFILL, SHORT_PREFILL
from ..model import rows_indexed_by
from ..session import _load
from .head import KEPT, SHARES
from .model import EmbeddingModel


class Text(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] = ()
    unpooled: int = 0
    """How many of the first tokens pooling leaves out."""


class Packer:
    """It trusts its caller with token ids and lengths."""

    def __init__(self, model: EmbeddingModel, plan: Plan) -> None:
        self.model, self.plan = model, plan
        graph = model.planned_graph(plan).graph
        self.embedded_tokens = rows_indexed_by(graph, "tokens") or 0
        self._types = rows_indexed_by(graph, TOKEN_TYPES) or 0
        self._most_texts, self.width = next(iter(graph.outputs.values())).type.bounds
        self.outputs = list(graph.outputs)
        self.loaded = _load(model, plan)

    def steps(self, texts: Sequence[Text]) -> Iterator[slice]:
        start, tokens = 0, 0
        for index, text in enumerate(texts):
            if tokens and (tokens + len(text.ids) > self.plan.batch or index - start == self._most_texts):
                yield slice(start, index)
                start, tokens = index, 0
            tokens += len(text.ids)
        if tokens:
            yield slice(start, len(texts))

    def run(self, texts: Sequence[Text], output: str, dimensions: int) -> NDArray[np.float32]:
        """A row for each text of one step, valid until the next."""
        inputs, sizes = self.prepare(texts, dimensions)
        runner = self._runner_for(sizes)
        runner.run(inputs, sizes)
        return runner.output(output, sizes)[:, :dimensions]

    def prepare(self, texts: Sequence[Text], dimensions: int) -> tuple[dict[str, Any], dict[str, int]]:
        """A step's inputs, and the values of its symbols."""
        lengths = np.array([len(text.ids) for text in texts], np.int32)
        ends = np.cumsum(lengths)
        starts, rows = ends - lengths, np.arange(ends[-1])
        firsts = starts + np.array([text.unpooled * (text.unpooled < len(text.ids)) for text in texts], np.int32)
        inputs: dict[str, Any] = {
            "tokens": np.fromiter(chain.from_iterable(text.ids for text in texts), np.int32, len(rows)),
            "positions": rows - np.repeat(starts, lengths),
            LENGTHS: np.repeat(lengths, lengths),
            OUTPUT_ROWS: firsts if self.model.recipe.pooling == "cls" else ends - 1,
            ALL_ROWS: rows,
            KEPT: np.array([dimensions], np.float32),
        }
        if self._types:
            types = chain.from_iterable(text.types or [0] * len(text.ids) for text in texts)
            inputs[TOKEN_TYPES] = np.fromiter(types, np.int32, len(rows)).clip(0, self._types - 1)
        if self.model.recipe.pooling == "mean":
            shares = inputs[SHARES] = np.zeros((len(texts), len(rows)), np.float32)
            for own, text, start, end in zip(shares, texts, starts.tolist(), ends.tolist(), strict=True):
                own[start + text.unpooled : end] = 1 / max(len(text.ids) - text.unpooled, 1)
        if adapters := self.model.adapters:
            inputs["adapter_scales"] = np.tile(np.array(adapters.scales, np.float32), (len(rows), 1))
        return inputs, {TOKENS: len(rows), OUTPUTS: len(texts), LONGEST: int(lengths.max())}

    def _runner_for(self, sizes: dict[str, int]) -> Runner:
        if short := self.loaded.runners.get(SHORT_PREFILL):
            limits = self.model._limits(SHORT_PREFILL, self.plan.context, self.plan.batch, 0, None)
            if sizes[TOKENS] <= limits.tokens and sizes[OUTPUTS] <= limits.outputs:
                return short
        return self.loaded.runners[PREFILL]
