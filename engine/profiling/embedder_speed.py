"""`seamline bench` for an embedder or a reranker, which has only prefill."""

import time
from contextlib import closing

from ...errors import OptionError
from ...formats import open_model
from ...options import Options
from ..embedding.llm import EmbeddingLLM
from ..embedding.measuring import embedding_profile, random_work
from ..embedding.model import is_embedder
from ..loading import load
from .model_profile import unprofiled_speeds
from .profile import Profile
from .speed import Speeds


def names_an_embedder(model: str, options: Options) -> bool:
    with closing(open_model(model, download=False)) as file:
        return is_embedder(file, options)


def bench_embedder(
    model: str, options: Options, prompt: int, depth: int, repeats: int, *, profile: bool
) -> tuple[Profile | None, Speeds]:
    if depth:
        raise OptionError(f"{model} is a model for embedding or reranking, and has no cache to fill. Drop -d.")
    with load(model, **vars(options)) as llm:
        assert isinstance(llm, EmbeddingLLM)
        if profile:
            profiled = embedding_profile(llm._packer, prompt, repeats)
            return profiled, unprofiled_speeds(profiled)
        work, runs = random_work(llm._packer, prompt), []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            work()
            runs.append(prompt / (time.perf_counter() - start))
        return None, Speeds(runs[1:], [])
