"""Simulates a step on more cores than this machine has: `python -m benchmarks.many_cores`.

The work is divided as for so many threads. Each chunk runs here alone and is timed, and is then handed to whichever
simulated thread is free first. A stage takes at least as long as its weights take to read, and a shared one ends in a
barrier. A step's limit is its work spread evenly, or the reading of its weights if that takes longer.
"""

import argparse
import ctypes
import heapq
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

from seamline.backends.cpu import backend
from seamline.backends.cpu.isa import Isa, best_isa
from seamline.backends.cpu.kernels.limits import multiply_floats
from seamline.backends.cpu.pool import KERNEL, ThreadPool
from seamline.backends.cpu.tasks import Column, Count, Stage, Task, TaskTable
from seamline.engine.loading import describe, start_session
from seamline.engine.profiling.random_work import RandomWork
from seamline.errors import SeamlineError
from seamline.options import Options

from .compare import positive
from .cpu.files import EIGHT_FILES, title
from .machine import cpu_name
from .model_names import model_file
from .processes import BenchmarkError
from .table import markdown_table

_READ_WEIGHTS = ("matmul", "expert_matvec")
_WORTH_SHARING = 1 << 30


class _Table(TaskTable):
    def __init__(self, stages: Sequence[Stage], isa: Isa, threads: int) -> None:
        super().__init__(stages, isa, threads)
        self.stages = [stage for stage in stages if stage]


@dataclass
class Simulation:
    """Stands in for a thread pool."""

    threads: int
    bandwidth: float
    """In bytes a second. Weights count only in decode."""
    barrier: float
    stages: dict[tuple[str, int, int], list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """By first kernel, chunks and bytes of weights: how long each such stage takes, and all its chunks together."""

    def outcome(self) -> tuple[float, str]:
        """The step's share of its limit, and the kernel whose stages exceed their own limits the most.

        Like stages count by their median, since a virtual machine stalls now and then for as long as many of them.
        """
        seconds = spread = reading = 0.0
        lost = defaultdict[str, float](float)
        for (name, _, weights), timings in self.stages.items():
            taken, work = (len(timings) * median(each) for each in zip(*timings, strict=True))
            limits = work / self.threads, len(timings) * weights / self.bandwidth
            seconds, spread, reading = seconds + taken, spread + limits[0], reading + limits[1]
            lost[name] += taken - max(limits)
        return max(spread, reading) / seconds, max(lost, key=lost.__getitem__)

    def run(self, table: _Table) -> None:
        rows = iter(table.rows.tolist())
        for stage in table.stages:
            own = [next(rows) for _ in stage]
            chunks = [seconds for row in own for seconds in _chunk_seconds(row, self.threads)]
            weights = sum(task.cost for task in stage if task.kernel.kernel.body.__name__ in _READ_WEIGHTS)
            self.add(stage[0].kernel.kernel.body.__name__, chunks, weights, own[0][Column.MOST_SHARED] > 1)

    def add(self, name: str, chunks: Sequence[float], weights: int, is_shared: bool) -> None:
        is_shared = is_shared and len(chunks) > 1
        ends = [0.0] * (self.threads if is_shared else 1)
        for seconds in chunks:
            heapq.heapreplace(ends, ends[0] + seconds)
        taken = max(*ends, weights / self.bandwidth) + self.barrier * is_shared
        self.stages[name, len(chunks), weights].append((taken, sum(chunks)))


def _chunk_seconds(row: list[int], threads: int) -> list[float]:
    """The division is that of `kernels/dispatch.py`."""
    factors = [row[first : first + 4] for first in range(Column.FACTORS, len(row), 4)]
    units = prod(Count(ctypes.c_int64.from_address(cell).value, *rest).bound for cell, *rest in factors)
    count, kernel = min(units, row[Column.MOST_CHUNKS]), KERNEL(row[Column.KERNEL])
    even = (units * n // count for n in range(count))
    shrinking = (n + (units - count) * n * (2 * count - n) // count**2 for n in range(count))

    def seconds(first: int, stop: int) -> float:
        start = perf_counter()
        kernel(row[Column.SLOTS], first, stop, 0)
        return perf_counter() - start

    spans = list(pairwise([*(even if count <= threads else shrinking), units]))
    timings = [seconds(*span) for span in spans]
    call = min(seconds(0, 0) for _ in range(3)) if spans else 0
    return [max(each - call, 0) for each in timings]


def barrier_seconds() -> float:
    """Of two threads that have next to nothing to do."""
    isa, room = best_isa(), (ctypes.c_float * 128)()
    arguments = {"operands": ctypes.addressof(room), "out": ctypes.addressof(room) + 256}
    table = TaskTable([[Task(multiply_floats(), arguments, [Count(2)], _WORTH_SHARING)]] * 2000, isa, 2)
    pool, timings = ThreadPool(2, isa), []
    for _ in range(5):
        start = perf_counter()
        pool.run(table)
        timings.append((perf_counter() - start) / 2000)
    pool.close()
    return median(timings)


def simulate(file: Path, threads: int, given: argparse.Namespace, barrier: float) -> list[Simulation]:
    """A prefill, and decode after it."""
    options = Options(devices="cpu", threads=threads, context=given.prompt + 8)
    with (
        patch.object(backend, "TaskTable", _Table),
        patch.object(backend, "ThreadPool", lambda _, isa: ThreadPool(1, isa)),
    ):
        session = start_session(describe(file, options, download=True))
    try:
        work = RandomWork(session, given.prompt + 8, 0)
        for buffer in session.plan.trial.devices["cpu"].buffers:
            buffer.memory[::4096] += 0  # the first touch of a page would count as work
        phases = [Simulation(threads, rate, barrier) for rate in (float("inf"), given.bandwidth * 1e9 * threads)]
        for simulation, run, count in zip(phases, (work.prefill, work.decode), (given.prompt, 4), strict=True):
            with patch.object(ThreadPool, "run", simulation.run):
                run(count)
        return phases
    finally:
        session.loaded.close()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("files", nargs="*", default=list(EIGHT_FILES), help=model_file.__doc__)
    parser.add_argument("-t", "--threads", type=positive, nargs="+", default=[16, 64], help="to simulate")
    parser.add_argument("-p", "--prompt", type=positive, default=512, help="tokens of prefill, and the depth of decode")
    parser.add_argument("--bandwidth", type=positive, default=6, help="GB/s of memory for each thread")
    given, rows, barrier = parser.parse_args(argv), [], barrier_seconds()
    try:
        for name in given.files:
            rows.append([title(name)])
            for threads in given.threads:
                # Threads report to one counter, which is taken to cost a hand-over for each doubling of them.
                for each in simulate(model_file(name), threads, given, barrier * max(threads.bit_length() - 1, 1)):
                    rows[-1].append("{:.0%} ({})".format(*each.outcome()))
    except (BenchmarkError, SeamlineError) as error:
        sys.exit(str(error))
    print(f"Simulated from chunks timed on {cpu_name()}, where a barrier of two threads takes {barrier * 1e6:.2f} µs.")
    print("Each step's share of its limit, and the kernel that loses the most time.\n")
    print(markdown_table(["File", *(f"{phase}, {n}" for n in given.threads for phase in ("Prefill", "Decode"))], rows))


if __name__ == "__main__":
    main()
