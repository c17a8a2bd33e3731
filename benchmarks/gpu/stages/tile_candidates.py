"""The tile search's first half: compile each candidate, on all cores, and compare its results with the usual tile's."""

from functools import lru_cache, partial
from typing import Any

from seamline import DeviceError

from ...processes import BenchmarkError
from ..conversation import worst_error
from ..tiles.candidates import Tile, candidates, label
from ..tiles.problems import Problem, problems
from ..tiles.trial import Results, Trial
from ..worker import NotApplicableError, Worker, card_still_works

_TOLERANCE = 0.03
"""One of the two may round its activations to 8 bits."""


def run(worker: Worker) -> None:
    workload = worker.setting.workload

    @lru_cache(maxsize=1)
    def prepared(key: str) -> tuple[Trial, Results]:
        trial = Trial(by_key[key], least_bytes=1)
        return trial, trial.results({})

    def check(problem: Problem, tile: Tile) -> dict[str, Any]:
        return {"question": problem.question.key, "tile": tile, "error": compare(*prepared(problem.question.key), tile)}

    by_key = problems(workload)
    worker.run(
        {
            f"{key}: {label(tile)}": partial(check, problem, tile)
            for key, problem in by_key.items()
            for tile in candidates(problem.question)[: workload.cases]
        },
        spread=True,
    )


def compare(trial: Trial, usual: Results, tile: Tile) -> float:
    try:
        results = trial.results(tile)
    except DeviceError as error:
        if not card_still_works():
            raise
        raise NotApplicableError(str(error).partition(". `seamline check`")[0]) from None
    if (difference := max(worst_error(results[name], wanted) for name, wanted in usual.items())) > _TOLERANCE:
        raise BenchmarkError(f"Its results differ from the usual tile's by {difference:.3g}.")
    return difference
