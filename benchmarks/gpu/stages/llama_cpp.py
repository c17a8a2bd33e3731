"""llama.cpp's CUDA build, on the same files and at the same points as the stage `speed`."""

import json
import re
from functools import partial
from pathlib import Path

from ... import processes
from ..llama_build import build
from ..points import LLAMA_CPP, Figures, Point, points
from ..setting import Workload
from ..worker import NotApplicableError, Worker

_FLAGS = ("-ngl", "999", "-sm", "none", "-fa", "1")
_PADDING = 256
"""llama.cpp rounds each sequence's context to this."""


def run(worker: Worker) -> None:
    workload, bench = worker.setting.workload, worker.setting.llama_bench or build(worker.setting)
    worker.run({point.name: partial(time_point, bench, point, workload) for point in points(workload)})


def time_point(bench: Path, point: Point, workload: Workload) -> Figures:
    if point.sequences > 1:
        return point.figures(LLAMA_CPP, [], _batched(bench.with_name("llama-batched-bench"), point, workload))
    sizes = f"-p {workload.prompt} -n {workload.generate} -d {point.depth} -r {workload.repeats} -o json".split()
    tests = json.loads(processes.run(bench, "-m", point.model.file, *_FLAGS, *sizes))
    speeds = {bool(test["n_prompt"]): test["samples_ts"] for test in tests}
    return point.figures(LLAMA_CPP, speeds[True], speeds[False])


def _batched(bench: Path, point: Point, workload: Workload) -> list[float]:
    """One prompt is copied to every sequence, which reads as much in decode and is far quicker to set up."""
    if not bench.exists():
        raise NotApplicableError(f"Several sequences need {bench}.")
    context = point.sequences * (point.depth + workload.generate + _PADDING)
    # The first run warms up. The last is a spare, as the program may exit before its last line is written.
    runs = ",".join(map(str, [*[workload.generate] * (1 + workload.repeats), _PADDING // 2]))
    sizes = f"-c {context} -npp {max(point.depth, 1)} -pps -ntg {runs} -npl {point.sequences} --output-format jsonl"
    try:
        output = processes.run(bench, "-m", point.model.file, *_FLAGS, *sizes.split())
    except processes.BenchmarkError as error:
        if "out of memory" in str(error):
            raise NotApplicableError("It does not fit this card.") from None
        raise
    if not (speeds := re.findall(r'"speed_tg": ([\d.]+)', output)[1 : 1 + workload.repeats]):
        raise processes.BenchmarkError(f"{bench} printed no speeds:\n{output[-2000:]}")
    return [float(speed) for speed in speeds]
