"""The cpu back end on 1 to 16 cores: a machine with a card often has more of them than any other at hand."""

from functools import partial
from statistics import median

from seamline import load
from seamline.engine.profiling.speed import measure_speed

from ..conversation import room_for
from ..setting import Workload
from ..worker import Worker

_THREADS = (1, 2, 4, 8, 12, 16)
_PROMPT, _GENERATE = 128, 16
"""Short, as one core is slow."""


def run(worker: Worker) -> None:
    counts = [count for count in _THREADS if count <= worker.setting.facts["cores"]]
    worker.run({str(count): partial(_time, count, worker.setting.workload) for count in counts})


def _time(threads: int, workload: Workload) -> dict[str, float]:
    with load(workload.on_cpu.file, devices="cpu", threads=threads, **room_for(_PROMPT, 1)) as llm:
        speeds = measure_speed(llm._session, _PROMPT, _GENERATE, 0, workload.repeats)
    return {f"Prefill {_PROMPT}": median(speeds.prefill), f"Decode {_GENERATE}": median(speeds.decode)}
