"""How well a model predicts a text, and how far it strays from another model. Chunks are llama-perplexity's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from ...errors import OptionError
from ...options import Options
from ..embedding.model import predicting
from ..llm import LLM
from ..loading import describe, load
from ..progress import count_progress

DEFAULT_CHUNK = 512
_SHORTEST_CHUNK = 3
_WITHOUT_LOSS = {"quantize": None, "cache_type_k": "f16", "cache_type_v": "f16", "precision": "high"}


@dataclass
class Scores:
    """One entry for each scored token. The last three stay empty without a baseline."""

    chunks: int
    chunk_tokens: int
    losses: list[float] = field(default_factory=list)
    baseline_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    same_top: list[bool] = field(default_factory=list)

    def summary(self) -> dict[str, float]:
        perplexity, count = _perplexity(self.losses), len(self.losses)
        figures = {
            "chunks": self.chunks,
            "chunk_tokens": self.chunk_tokens,
            "scored_tokens": count,
            "perplexity": perplexity,
            "perplexity_error": perplexity * float(np.std(self.losses)) / math.sqrt(max(count - 1, 1)),
        }
        if self.divergences:
            figures["baseline_perplexity"] = _perplexity(self.baseline_losses)
            figures["kl_mean"] = float(np.mean(self.divergences))
            figures["kl_p99"] = float(np.percentile(self.divergences, 99))
            figures["kl_max"] = max(self.divergences)
            figures["top_token_agreement"] = float(np.mean(self.same_top))
        return figures


def score_text(model: str, text: str, options: Options, against: str | None, most_chunks: int | None) -> Scores:
    """The context is the length of a chunk. The baseline runs without the options that trade accuracy away."""
    if options.parallel != 1 or options.chat_template_file:
        raise OptionError("Perplexity reads one sequence of plain text. Drop --parallel and --chat-template-file.")
    if options.asks_for_drafts:
        raise OptionError("Perplexity generates nothing, so there is nothing to guess. Drop --draft.")
    options = predicting(options)
    if not options.context:
        trained = describe(model, options, download=True).params.trained_context
        options = replace(options, context=trained if options.context == 0 else min(trained, DEFAULT_CHUNK))
    with ExitStack() as loaded:
        llm = loaded.enter_context(load(model, **vars(options)))
        chunks = _chunks(llm, text)[:most_chunks]
        baseline = loaded.enter_context(load(against, **vars(options) | _WITHOUT_LOSS)) if against else None
        if baseline and (
            _chunks(baseline, text)[:most_chunks] != chunks or baseline._session.vocab_size != llm._session.vocab_size
        ):
            raise OptionError(
                f"{model} and {against} have different vocabularies, so their predictions cannot be compared. "
                "Give --against another version of the same model."
            )
        scores = Scores(len(chunks), len(chunks[0]))
        with count_progress("Scoring", len(chunks)) as advance:
            for chunk in chunks:
                _score_chunk(scores, chunk, llm, baseline)
                advance(1)
        return scores


def _chunks(llm: LLM, text: str) -> list[list[int]]:
    """A ragged end is dropped, unless it is all there is."""
    llm._checked([0])  # an embedder says here what it is for
    tokenizer = llm.tokenizer
    ids = tokenizer.encode(text, add_bos=tokenizer.adds_bos)
    length = min(llm.plan.context, len(ids))
    if length < _SHORTEST_CHUNK:
        raise OptionError(
            f"The text has {len(ids)} tokens and the context {llm.plan.context}; "
            f"each must have at least {_SHORTEST_CHUNK}."
        )
    bos = ids[:1] if tokenizer.adds_bos else []
    return [bos + ids[start + len(bos) : start + length] for start in range(0, len(ids) - length + 1, length)]


def _score_chunk(scores: Scores, chunk: Sequence[int], llm: LLM, baseline: LLM | None) -> None:
    """The first half is only context."""
    first = len(chunk) // 2
    expected = _log_probabilities(baseline, chunk, first) if baseline else None
    for token, own in zip(chunk[first + 1 :], _log_probabilities(llm, chunk, first), strict=False):
        scores.losses.append(-float(own[token]))
        if expected is not None:
            base = next(expected)
            scores.baseline_losses.append(-float(base[token]))
            scores.divergences.append(float((np.exp(base) * (base - own)).sum()))
            scores.same_top.append(bool(base.argmax() == own.argmax()))


def _log_probabilities(llm: LLM, chunk: Sequence[int], first: int) -> Iterator[NDArray[np.float64]]:
    """Row by row: a whole chunk's would take gigabytes."""
    for logits in islice(chain.from_iterable(llm._session.all_logits(llm._checked(chunk))), first, None):
        shifted = logits.astype(np.float64) - logits.max()
        yield shifted - math.log(np.exp(shifted).sum())


def _perplexity(losses: Sequence[float]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(np.mean(losses)))
