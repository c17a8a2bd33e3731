"""Seamline and llama.cpp, loaded side by side and timed on request."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from seamline.backends.cpu.isa import ISA_VARIABLE
from seamline.engine.loading import describe, start_session
from seamline.engine.profiling.random_work import RandomWork
from seamline.options import Options

from .. import llama_cpp
from ..peer_cache import cached
from .worker import worker

OURS, LLAMA_CPP = "Seamline", "llama.cpp"
WARM_UP_TOKENS = 32
COSTLY_SECONDS = 3.0
_DRIVER = Path(__file__).with_name("llama_speed.cpp")

Timer = Callable[[str], float]
"""Does one phase once, and gives tokens per second."""


@dataclass(frozen=True)
class Setup:
    """What all engines are given alike. `precision` concerns only Seamline."""

    file: Path
    threads: int
    prompt: int
    generate: int
    depth: int = 0
    cache_type: str = "f16"
    precision: str = "fast"
    avx2_only: bool = False
    lora: tuple[Path, ...] = ()
    """At most one."""

    @property
    def tokens(self) -> dict[str, int]:
        """By phase, leaving out one that has none."""
        return {phase: count for phase, count in (("prefill", self.prompt), ("decode", self.generate)) if count}

    @property
    def cells(self) -> int:
        return self.depth + max(self.prompt, self.generate)


def warmed_up(setup: Setup, speed: Callable[[str, int], float]) -> Timer:
    """A short run touches every weight. A whole prefill follows only if it is quick, when page faults would show."""
    if setup.prompt and setup.prompt / speed("prefill", min(setup.prompt, WARM_UP_TOKENS)) < COSTLY_SECONDS:
        speed("prefill", setup.prompt)
    speed("decode", min(setup.generate, 2))
    return lambda phase: speed(phase, setup.tokens[phase])


@contextmanager
def seamline_timer(setup: Setup) -> Iterator[Timer]:
    options = {"devices": "cpu", "threads": setup.threads, "context": setup.cells, "precision": setup.precision}
    cache = {"cache_type_k": setup.cache_type, "cache_type_v": setup.cache_type}
    chosen = Options.from_keywords({**options, **cache, "lora": list(setup.lora)})
    with patch.dict(os.environ, {ISA_VARIABLE: "avx2"} if setup.avx2_only else {}):
        session = start_session(describe(setup.file, chosen, download=True))

    def speed(phase: str, count: int) -> float:
        work.reset()
        start = time.perf_counter()
        (work.prefill if phase == "prefill" else work.decode)(count)
        return count / (time.perf_counter() - start)

    try:
        work = RandomWork(session, max(setup.prompt, setup.generate), setup.depth)
        yield warmed_up(setup, speed)
    finally:
        session.loaded.close()


@contextmanager
def llama_cpp_timers(setup: Setup, flash_attention: Sequence[str]) -> Iterator[dict[str, Timer]]:
    """One for each setting of flash attention. They share the weights."""
    program = llama_cpp.own_program(_DRIVER, setup.avx2_only)
    # llama.cpp reads a quantized V cache only with flash attention.
    settings = flash_attention if setup.cache_type == "f16" else ["on"]
    model = program, setup.file
    with worker(LLAMA_CPP, *model, setup.threads, setup.cells, setup.cache_type, setup.depth, *setup.lora) as ask:

        def speed(setting: str, phase: str, count: int) -> float:
            return float(ask(phase, setting, count))

        for setting in settings if setup.depth else ():
            ask("load", setting, cached(_filled_cache_name(setup, setting), partial(ask, "save", setting)))
        yield {setting: warmed_up(setup, partial(speed, setting)) for setting in settings}


def llama_cpp_start(setup: Setup) -> float:
    """Seconds to load, and to read the prompt."""
    program, start = llama_cpp.own_program(_DRIVER, setup.avx2_only), time.perf_counter()
    with worker(LLAMA_CPP, program, setup.file, setup.threads, setup.cells, setup.cache_type, 0) as ask:
        ask("prefill", "on", setup.prompt)
        return time.perf_counter() - start


def _filled_cache_name(setup: Setup, flash_attention: str) -> str:
    """Filling the depth takes far longer than what is timed, so it is done once and kept."""
    facts = setup.file.stat()
    file = hashlib.sha256(f"{setup.file.resolve()} {facts.st_size} {facts.st_mtime_ns}".encode()).hexdigest()[:12]
    return f"{llama_cpp.FOLDER}/depth/{file}-{setup.depth}-{setup.cache_type}-{flash_attention}.bin"
