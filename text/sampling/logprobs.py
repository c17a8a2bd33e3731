"""How likely the model found a token, before any sampling option."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..tokenizer.tokenizer import Tokenizer
from . import candidates


@dataclass(frozen=True)
class TokenLogprobs:
    token: int
    bytes: bytes
    """They may be part of a character."""
    logprob: float
    top: tuple["TokenLogprobs", ...] = ()
    """The likeliest tokens at this position, best first."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def row_logprobs(logits: NDArray[np.float32], token: int, top_n: int, tokenizer: Tokenizer) -> TokenLogprobs:
    best = logits.max()
    normaliser = float(best) + math.log(np.exp(logits - best).sum())

    def entry(token: int, top: tuple[TokenLogprobs, ...] = ()) -> TokenLogprobs:
        spelled = tokenizer._vocabulary.token_bytes(token) if token < tokenizer.vocab_size else b""
        return TokenLogprobs(token, spelled, float(logits[token]) - normaliser, top)

    likeliest = candidates.top_k(logits, top_n).tolist() if top_n else []
    return entry(token, tuple(sorted(map(entry, likeliest), key=lambda each: -each.logprob)))
