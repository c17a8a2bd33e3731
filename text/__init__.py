"""Tokenizers, chat templates, sampling and streaming."""

from .sampling.keywords import SAMPLING_KEYWORDS, Sampling, recommended_sampling, resolve_sampling
from .sampling.logprobs import TokenLogprobs, row_logprobs
from .sampling.sampler import Sampler
from .stream import TextStream
from .tokenizer.reading import read_tokenizer
from .tokenizer.to_gguf import gguf_tokenizer_metadata
from .tokenizer.tokenizer import Tokenizer

__all__ = [
    "SAMPLING_KEYWORDS",
    "Sampler",
    "Sampling",
    "TextStream",
    "TokenLogprobs",
    "Tokenizer",
    "gguf_tokenizer_metadata",
    "read_tokenizer",
    "recommended_sampling",
    "resolve_sampling",
    "row_logprobs",
]
