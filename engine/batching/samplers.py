"""Gives a sampler what it cannot reach by itself: its grammar, and a compiled kernel."""

from collections.abc import Sequence

from ...text import Sampler, Sampling, Tokenizer
from ...text.chat.turn import grammar_of


def new_sampler(sampling: Sampling, tokenizer: Tokenizer, vocab_size: int, prompt: Sequence[int]) -> Sampler:
    """A schema or grammar that cannot be used is refused here."""
    from ...backends.cpu.sampling import SamplingKernels  # planning should not wait for LLVM

    lark = grammar_of(tokenizer, sampling)
    constraint = None if lark is None else tokenizer._grammars.start(lark, vocab_size)
    if constraint and sampling.said:
        tokenizer._grammars.follow(constraint, sampling.said)
    return Sampler(sampling, vocab_size, tokenizer.end_ids, prompt, constraint, SamplingKernels())
