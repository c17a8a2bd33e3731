"""`seamline.profile`"""

from functools import partial
from numbers import Integral
from typing import Any

from ...errors import OptionError
from ..embedding.llm import EmbeddingLLM
from ..embedding.measuring import embedding_profile
from ..llm import LLM, batcher_of
from ..program import Program
from ..session import Session
from .op_timing import Profiler
from .profile import Profile
from .random_work import RandomWork
from .speed import Speeds

_WORKLOAD = {"prompt": 512, "generate": 32, "depth": 0, "repeats": 3}


def profile(target: Program | LLM, /, **work: Any) -> Profile:
    """Time each op.

    For a program, `work` is its inputs. For an LLM it may set `prompt`, `generate`, `depth` and `repeats`, which mean
    what `-p`, `-n`, `-d` and `-r` mean to `seamline bench`.
    """
    if isinstance(target, Program):
        return target._profile(work)
    if not isinstance(target, LLM):
        raise OptionError(f"profile takes what `load` or `compile` returns, not {type(target).__name__}.")
    for name, value in work.items():
        if name not in _WORKLOAD:
            raise OptionError(f"profile has no keyword {name} for a model. It has: {', '.join(_WORKLOAD)}.")
        least = int(name == "repeats")
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise OptionError(f"{name} is {value!r}; it must be a whole number of {least} or more.")
    if isinstance(target, EmbeddingLLM) and not work.get("generate") and not work.get("depth"):
        work = _WORKLOAD | work
        return target._alone(lambda packer: embedding_profile(packer, work["prompt"], work["repeats"]))
    return batcher_of(target).alone(lambda session: profile_session(session, **(_WORKLOAD | work)))


def profile_session(session: Session, prompt: int, generate: int, depth: int, repeats: int) -> Profile:
    if not prompt and not generate:
        raise OptionError("prompt and generate are both 0, so there is nothing to profile. Raise one of them.")
    work = RandomWork(session, max(prompt, generate), depth)
    profiler = Profiler(session.loaded)
    session.cache.clear()
    try:
        for name, run, count in (("prefill", work.prefill, prompt), ("decode", work.decode, generate)):
            if count:
                profiler.measure(name, partial(run, count), work.reset, repeats, count * len(work.sequences))
    finally:
        session.cache.clear()
    return profiler.finish()


def unprofiled_speeds(profiled: Profile) -> Speeds:
    """Those of the usual runs that a model's profile is compared with."""
    runs = {
        name: [phase.tokens / s for s in phase.unprofiled] for name, phase in profiled._phases.items() if phase.tokens
    }
    return Speeds(runs.get("prefill", []), runs.get("decode", []))
