"""A tiny model of every architecture, on the card and on the cpu back end."""

from functools import partial

import numpy as np

from seamline import load

from ...processes import BenchmarkError
from ..bundle import CHECKPOINTS, FOLDER, from_tests
from ..setting import CARD
from ..worker import Worker

_STEPS = (40, 6, 1, 1)
"""Longer together than every window of these models, and than a page."""


def run(worker: Worker) -> None:
    names = from_tests("tiny_models").BUILT_IN[: worker.setting.workload.cases]
    worker.run({name: partial(compare, name) for name in names})


def compare(name: str) -> dict[str, float]:
    tiny, packed = from_tests("tiny_models"), FOLDER / CHECKPOINTS / name
    folder = packed if packed.exists() else tiny.checkpoint(name)
    pieces = np.split(np.array(tiny.TOKENS), np.cumsum(_STEPS))[:-1]
    logits = []
    for devices in ("cpu", CARD):
        with load(folder, devices=devices, threads=1, batch=_STEPS[0], strict=True) as llm:
            logits.append(np.array([llm._session.extend(0, piece.tolist()).copy() for piece in pieces]))
    if not (divergence := tiny.worst_kl(*logits)) < tiny.KL_LIMIT:
        raise BenchmarkError(f"The KL divergence from cpu is {divergence:.3g}, and the limit is {tiny.KL_LIMIT}.")
    return {"KL divergence from cpu": divergence}
