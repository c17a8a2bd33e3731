"""The tile search's second half: time the candidates that gave the right results, with nothing else running."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from seamline.backends.cuda.lowering.tiles import HOPPER

from ..setting import Workload
from ..tiles import overlap
from ..tiles.candidates import Tile, label
from ..tiles.problems import Problem, problems
from ..tiles.trial import Trial
from ..worker import Item, Worker

_CLEAR_WIN = 0.97


def run(worker: Worker) -> None:
    workload, right = worker.setting.workload, worker.setting.journal.values("candidates").values()
    items: dict[str, Item] = {
        key: partial(_search, problem, [each["tile"] for each in right if each["question"] == key], workload)
        for key, problem in problems(workload).items()
    }
    if worker.setting.rehearse or worker.setting.facts["capability"] >= HOPPER:
        items = {overlap.KEY: partial(_search_overlap, workload)} | items
    worker.run(items)


def _search_overlap(workload: Workload) -> dict[str, Any]:
    overlap.require_same_logits(workload)
    return choose([overlap.ON], partial(overlap.token_microseconds, workload))


def _search(problem: Problem, tiles: Sequence[Tile], workload: Workload) -> dict[str, Any]:
    trial = Trial(problem, workload.beyond_l2)
    return choose(tiles, lambda tile: 1e6 * trial.seconds(tile, workload.repeats**2))


def choose(tiles: Sequence[Tile], time: Callable[[Tile], float]) -> dict[str, Any]:
    """The fastest of many is flattered by chance, so it must win clearly a second time."""
    usual, times = time({}), [time(tile) for tile in tiles]
    best, winner = min(zip(times, tiles, strict=True), key=lambda pair: pair[0], default=(usual, {}))
    if best < _CLEAR_WIN * usual:
        usual, best = min(usual, time({})), max(best, time(winner))
    wins, every = best < _CLEAR_WIN * usual, dict(zip(map(label, tiles), times, strict=True))
    return {"usual_us": usual, "best_us": best if wins else usual, "tile": winner if wins else {}, "all_us": every}
