"""Gives a sampler what it cannot reach by itself: its grammar, the ids not to draw and a compiled kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...text import Sampler, Sampling, Tokenizer
from ...text.chat.turn import grammar_of
from ...text.sampling.sampler import Kernel


def new_sampler(sampling: Sampling, tokenizer: Tokenizer, vocab_size: int, prompt: Sequence[int]) -> Sampler:
    """A schema or grammar that cannot be used is refused here."""
    lark = grammar_of(tokenizer, sampling)
    constraint = None if lark is None else tokenizer._grammars.start(lark, vocab_size, is_json=not sampling.grammar)
    if constraint and sampling.said:
        tokenizer._grammars.follow(constraint, sampling.said)
    if bans := {token: -math.inf for token in tokenizer._vocabulary.suppressed if token < vocab_size}:
        sampling = replace(sampling, logit_bias={**bans, **sampling.logit_bias})
    return Sampler(sampling, vocab_size, tokenizer.end_ids, prompt, constraint, _new_kernel, tokenizer.vocab_size)


def _new_kernel(*sizes: int, **settings: Any) -> Kernel:
    from ...backends.cpu.sampling import SamplingKernel  # planning should not wait for LLVM

    return SamplingKernel(*sizes, **settings)
