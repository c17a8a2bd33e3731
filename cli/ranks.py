"""Commands under torchrun: rank 0 runs the command, and the others only do their share of the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from ..errors import UnsupportedError
from .command import Command

_LOADS_WEIGHTS = {"run": True, "bench": True, "serve": True, "plan": False, "graph": False}
"""The commands that work over ranks."""


@contextmanager
def for_this_rank(command: Command) -> Iterator[Command]:
    if "WORLD_SIZE" not in os.environ:  # spares the imports
        yield command
        return
    from ..engine.cluster.ranks import current_launch, ending_with_the_cluster
    from ..engine.loading import do_share
    from .serve import model_for_ranks

    launch, name = current_launch(), str(command.name)
    if launch is None:
        yield command
        return
    if name not in _LOADS_WEIGHTS:
        raise UnsupportedError(f"{name} runs in one process. Start it without torchrun, or set SEAMLINE_CLUSTER=off.")

    def share(**given: Any) -> None:
        model = given["model"] if "model" in given else model_for_ranks(given["models"], given["serving"])
        do_share(launch, model, given["options"], loading=_LOADS_WEIGHTS[name])

    if launch.rank:
        command = copy(command)
        command.callback = share
    with ending_with_the_cluster():
        yield command
