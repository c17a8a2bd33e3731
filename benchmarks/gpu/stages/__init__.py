"""The stages, in the order that tells most in the least time. Each module's `run` gives its items to a worker."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    module: str
    timed: bool = False
    """Nothing else may run meanwhile."""
    shared: bool = False
    """Its time goes to compiling kernels, so a process for each core takes items."""
    tests: bool = False
    """It counts against --test-seconds."""
    follows: str | None = None
    """The stage whose results it reads."""


STAGES = {
    stage.name: stage
    for stage in (
        Stage("ops", "gpu_tests", shared=True, tests=True),
        Stage("logits", "logits"),
        Stage("replay", "replay"),
        Stage("memory", "memory"),
        Stage("architectures", "architectures", shared=True, tests=True),
        Stage("speed", "speed", timed=True),
        Stage("profile", "profile", timed=True),
        Stage("llama.cpp", "llama_cpp", timed=True),
        Stage("candidates", "tile_candidates", shared=True),
        Stage("tiles", "tile_timing", timed=True, follows="candidates"),
        Stage("cpu", "cpu_scaling", timed=True),
        Stage("tests", "gpu_tests", shared=True, tests=True),
    )
}
