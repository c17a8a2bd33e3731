"""Gives a sampler what it cannot reach by itself: its grammar, the padding ids and a compiled kernel."""

from collections.abc import Sequence
from typing import Any

from ...text import Sampler, Sampling, Tokenizer
from ...text.chat.turn import grammar_of
from ...text.sampling.sampler import Kernel, Padding
from ...text.tokenizer.vocabulary import TokenType, Vocabulary


def new_sampler(sampling: Sampling, tokenizer: Tokenizer, vocab_size: int, prompt: Sequence[int]) -> Sampler:
    """A schema or grammar that cannot be used is refused here."""
    lark = grammar_of(tokenizer, sampling)
    constraint = None if lark is None else tokenizer._grammars.start(lark, vocab_size, is_json=not sampling.grammar)
    if constraint and sampling.said:
        tokenizer._grammars.follow(constraint, sampling.said)
    padding = _padding(tokenizer._vocabulary)
    return Sampler(sampling, vocab_size, tokenizer.end_ids, prompt, constraint, _new_kernel, padding)


def _padding(vocabulary: Vocabulary) -> Padding:
    """A GGUF lists its padding, as unused tokens."""
    unused, first = TokenType.UNUSED, len(vocabulary.tokens)
    gaps = sorted({token for token, kind in vocabulary.types.items() if kind == unused} - vocabulary.end_ids)
    while gaps and gaps[-1] == first - 1:
        first = gaps.pop()
    return Padding(first, gaps)


def _new_kernel(*sizes: int, **settings: Any) -> Kernel:
    from ...backends.cpu.sampling import SamplingKernel  # planning should not wait for LLVM

    return SamplingKernel(*sizes, **settings)
