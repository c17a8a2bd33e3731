"""The time of each kernel in warm steps, as the card's own clock gives it to torch's profiler."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.profiler import ProfilerActivity, profile

from seamline.engine.profiling.random_work import RandomWork

from ...processes import BenchmarkError
from ..card import load_on_card
from ..conversation import room_for
from ..points import Point
from ..setting import Setting
from ..worker import Worker

ON_A_CARD = ("kernel", "gpu_memcpy", "gpu_memset")
_DECODED = 16


def run(worker: Worker) -> None:
    workload = worker.setting.workload
    dense, hybrid = workload.models
    chosen = [Point(dense), Point(dense, workload.depths[1]), Point(dense, 0, workload.sequences[-1]), Point(hybrid)]
    worker.run({point.name: partial(_profile, point, worker.setting) for point in chosen[: workload.cases]})


def _profile(point: Point, setting: Setting) -> dict[str, Any]:
    prompt, decoded, phases = setting.workload.prompt, min(setting.workload.generate, _DECODED), {}
    # The interpreter has no kernels to show, so a rehearsal reads torch's work on the host.
    activity, kinds = (ProfilerActivity.CPU, ("cpu_op",)) if setting.rehearse else (ProfilerActivity.CUDA, ON_A_CARD)
    with load_on_card(point.model, **room_for(point.depth + prompt, point.sequences)) as llm:
        work = RandomWork(llm._session, prompt, point.depth)
        runs = {"decode": (partial(work.decode, decoded), decoded), "prefill": (partial(work.prefill, prompt), 1)}
        for phase, (steps, count) in list(runs.items())[: 1 if point.sequences > 1 else None]:
            for _ in range(2):  # the first warms up, and the second is timed without the profiler
                work.reset()
                start = time.perf_counter()
                steps()
                seconds = time.perf_counter() - start
            work.reset()
            with profile(activities=[activity]) as profiler:
                steps()
            with TemporaryDirectory() as folder:
                profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
                kernels = by_kernel(json.loads(trace.read_bytes())["traceEvents"], kinds, count)
            phases[phase] = {"step_us": 1e6 * seconds / count, "kernels": kernels}
    return phases


def by_kernel(events: Iterable[Mapping[str, Any]], kinds: Collection[str], steps: int) -> list[dict[str, Any]]:
    """The slowest first. The grid tells one kernel's matrices apart."""
    groups = defaultdict(list)
    for event in events:
        if event.get("cat") in kinds:
            details = event.get("args", {})
            grid = "×".join(map(str, details.get("grid", ())))
            groups[event["name"][:60], grid, details.get("registers per thread")].append(float(event["dur"]))
    if not groups:
        raise BenchmarkError("torch's profiler saw no kernels. It needs CUPTI, and no other profiler may be running.")
    return [
        {"Kernel": name, "Grid": grid, "Registers": registers}
        | {"Calls a step": len(times) / steps, "µs a call": sum(times) / len(times), "µs a step": sum(times) / steps}
        for (name, grid, registers), times in sorted(groups.items(), key=lambda group: -sum(group[1]))
    ]
