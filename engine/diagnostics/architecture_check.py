"""Checks an architecture against transformers. Only this needs transformers and torch."""

import importlib.util
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import GraphError, OptionError, SeamlineWarning, UnsupportedError
from ...graph.record import record
from ...options import Options
from ...scheduler.trials import DECODE
from ..embedding.model import EmbeddingModel
from ..llm import LLM
from ..loading import Location, describe, load
from ..model import Model
from ..session import Feed, Session, chunks
from .first_difference import Steps, first_difference, forget, last_rows
from .random_checkpoint import amplified, random_model, save_quietly
from .transformers_oracle import Array, Oracle

_USUAL_TOKENS, _DECODED_TOKENS = 128, 40
_MOST_VALUES = 1 << 28
"""Of a prompt's logits, and of a layer's scores, which transformers holds at once."""
_LAYER_GAIN, _HEAD_GAIN = 3, 12
"""With these, values reach 40 and scores 500, which is beyond the clamps and soft caps that models have."""
_EXACT = {"cache_type_k": "f32", "cache_type_v": "f32", "precision": "high"}
_OF_MATHEMATICS = ("plugin", "rope_", "yarn_")
_ROWS_APART = "A step may hold one token, or tokens of several sequences: only attention may mix rows."

Prompts = Sequence[list[int]]
Found = Mapping[tuple[int, int], float]
"""The KL divergence at each position and sequence."""


def check_architecture(
    model: Any,
    *,
    against: Location | None = None,
    tokens: Sequence[int] | None = None,
    limit: float = 0.0005,
    **options: Any,
) -> float:
    """The largest KL divergence from transformers of any token. Above `limit`, raises and names the sub-layer at fault.

    `model` is a transformers config, which gets random weights, or anything that `load` takes. For a GGUF, `against`
    is the checkpoint that it was made from. The options are those of `load`.
    """
    if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
        raise UnsupportedError("check_architecture needs transformers and torch: pip install transformers torch.")
    from transformers import PreTrainedConfig

    if isinstance(model, PreTrainedConfig) and against is None:
        with tempfile.TemporaryDirectory() as folder:
            save_quietly(random_model(model), folder)
            check, prompts = _prepare(folder, None, tokens, limit, options)
            return max([*check.in_every_way(prompts), *check.with_large_values(prompts[0][:_USUAL_TOKENS])])
    if not isinstance(model, (str, os.PathLike)):
        raise OptionError(f"model is a {type(model).__name__}; it must be a path, a hub name, or a config on its own.")
    check, prompts = _prepare(model, against, tokens, limit, options)
    return max(check.in_every_way(prompts))


def _prepare(
    model: Location, against: Location | None, tokens: Sequence[int] | None, limit: float, options: Mapping[str, Any]
) -> tuple["_Check", Prompts]:
    described = describe(model, Options.from_keywords(options), download=True)
    if described.purpose != "generation" and described.predicts:
        return _prepare(model, against, tokens, limit, {**options, "pooling": "none"})
    if isinstance(described, EmbeddingModel):
        raise OptionError(
            f"{model} is a model for {described.purpose}, and this check compares logits. "
            "Compare its results with those of sentence-transformers instead."
        )
    if described.file.container == "gguf" and against is None:
        raise OptionError(f"{model} is a GGUF file. Name the checkpoint that it was made from, with `against`.")
    oracle = Oracle(against or model)
    check = _Check(model, oracle, limit, {**_EXACT, **options}, padded=against is not None)
    return check, _prompts(described, oracle) if tokens is None else [list(tokens)]


def _prompts(model: Model, oracle: Oracle) -> Prompts:
    """A usual one, and a longer one where the mathematics changes beyond some length."""
    longest = model.options.context or model.params.trained_context
    built = model.graph(DECODE, longest, 1)
    vocabulary = min(built.graph.outputs["logits"].type.bounds[-1], oracle.config.vocab_size)
    affordable = min(_MOST_VALUES // vocabulary, isqrt(_MOST_VALUES // model.params.heads(0)))
    usual = count = min(_USUAL_TOKENS, longest, oracle.rope_span or longest)
    for span in sorted({*oracle.spans(), *filter(None, built.pools)}):
        beyond = min(span + max(span // 4, _DECODED_TOKENS), longest)
        if span < beyond <= affordable:
            count = max(count, beyond)
        elif span < beyond:
            message = f"the check does not reach beyond {span} tokens, where this model's mathematics changes"
            warnings.warn(f"{message}: check a config with less, or give `tokens`", SeamlineWarning, stacklevel=4)
    tokens = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
    return [tokens[:length] for length in sorted({usual, count})]


@record
class _Check:
    model: Location
    oracle: Oracle
    limit: float
    options: Mapping[str, Any]
    padded: bool
    """A converter may drop or add rows of padding at the end of the vocabulary."""

    def in_every_way(self, prompts: Prompts) -> Iterator[float]:
        for tokens in prompts:
            with self._load(tokens) as llm:
                divergence, expected = self._prefill(llm, tokens, "")
                yield divergence
                steps = _decoding(tokens, llm._session)
                yield self._stepwise(llm._session, steps, [tokens], [expected], " when it decodes step by step")
            if len(tokens) > 1:
                yield self._two_sequences(tokens, expected)

    def with_large_values(self, tokens: list[int]) -> Iterator[float]:
        """One layer at a time and with no rounding, or a right definition would drift away too."""
        kept = {name: value for name, value in self.options.items() if name.startswith(_OF_MATHEMATICS)}
        exact = replace(self, options={**_EXACT, **kept, "devices": "reference"})
        parts = [(f"layer {index}", layer, _LAYER_GAIN) for index, layer in enumerate(self.oracle.layers)]
        for name, module, gain in [*parts, ("the output head", self.oracle.scales_logits(), _HEAD_GAIN)]:
            with amplified(module, gain), tempfile.TemporaryDirectory() as folder:
                save_quietly(self.oracle.model, folder)
                with replace(exact, model=folder)._load(tokens) as llm:
                    when = f" when values in {name} are large, so a clamp or a soft cap may be missing"
                    yield self._prefill(llm, tokens, when)[0]

    def _load(self, tokens: list[int], **more: Any) -> LLM:
        # transformers picks LongRoPE's factors by the prompt's length, so the context must be that too.
        return load(self.model, **{"context": len(tokens) or None, **self.options, **more})

    def _prefill(self, llm: LLM, tokens: list[int], when: str) -> tuple[float, Array]:
        actual = llm.logits(tokens)
        expected = self.oracle.logits(tokens)
        found = {(position, 0): each for position, each in enumerate(map(self._divergence, expected, actual))}
        steps = [[Feed(0, chunk)] for chunk in llm._session.pieces(tokens)]
        return self._judge(llm._session, steps, [tokens], found, when), expected

    def _two_sequences(self, tokens: list[int], expected: Array) -> float:
        both, half = [tokens, tokens[::-1]], min(len(tokens) // 2, _DECODED_TOKENS)  # the two share the context
        room = {"batch": 2} if self.options.get("batch") == 1 else {}
        with self._load(tokens, parallel=2, **room) as llm:
            alone = llm.logits(both[1][:half])
            steps = _side_by_side(both[0][:half], both[1][:half], llm._session.batch)
            return self._stepwise(llm._session, steps, both, [expected, alone], " when two sequences share its steps")

    def _stepwise(self, session: Session, steps: Steps, tokens: Prompts, expected: list[Array], when: str) -> float:
        found = {}
        forget(session)
        for feeds in steps:
            for (sequence, _), row in zip(feeds, session.step(feeds, last_rows(feeds)), strict=True):
                position = len(session.cache.tokens[sequence]) - 1
                found[position, sequence] = self._divergence(expected[sequence][position], row)
        return self._judge(session, steps, tokens, found, when, f" {_ROWS_APART}")

    def _judge(self, session: Session, steps: Steps, tokens: Prompts, found: Found, when: str, hint: str = "") -> float:
        worst, wrong = max(found.values()), [place for place, each in found.items() if not each <= self.limit]
        if not wrong:
            return worst
        position, sequence = min(wrong)
        raise GraphError(
            f"The architecture {session.model.architecture.name} differs from transformers{when}: the KL divergence "
            f"reaches {worst:.2g}, and is above {self.limit} first at token {position}. "
            f"{first_difference(session, self.oracle, steps, sequence, tokens[sequence])}{hint}"
        )

    def _divergence(self, expected: Array, actual: Array) -> float:
        shared = min(len(expected), len(actual))
        if len(expected) != len(actual) and not self.padded:
            raise GraphError(f"There are {len(actual)} logits for a token, but transformers gives {len(expected)}.")
        p, q = (_log_softmax(row[:shared].astype(np.float64)) for row in (expected, actual))
        return float(np.exp(p) @ (p - q))


def _log_softmax(row: NDArray[np.float64]) -> NDArray[np.float64]:
    shifted = row - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _decoding(tokens: list[int], session: Session) -> Steps:
    prompt = max(len(tokens) - _DECODED_TOKENS, 0)
    return [[Feed(0, chunk)] for chunk in (*session.pieces(tokens[:prompt]), *chunks(tokens[prompt:], 1))]


def _side_by_side(first: list[int], second: list[int], batch: int) -> Steps:
    """Prompts of unequal length in one step, then a token of each at a time."""
    starts = min(5, batch // 2), min(2, batch // 2)
    own = [[tokens[:start], *chunks(tokens[start:], 1)] for tokens, start in zip((first, second), starts, strict=True)]
    return [[Feed(0, a), Feed(1, b)] for a, b in zip(*own, strict=False)]
