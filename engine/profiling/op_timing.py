"""Runs any work node by node, on any back end, and times each node."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from ...backends.interface import FINISHED, Event, Executable
from ...errors import UnsupportedError
from ...graph.node import Node
from ...graph.splits import does_work
from ...graph.types import Sizes
from ...scheduler.loaded import Loaded
from ...scheduler.runner import Arrays, Runner
from ...scheduler.speed.op_costs import Cost, cost_of
from .profile import PhaseProfile, Profile, Span


class _Log:
    def __init__(self, counts_costs: bool = False) -> None:
        self.counts_costs = counts_costs
        self.steps = 0
        self.costs: list[Cost] = []
        self.times: list[tuple[Node, float, float]] = []

    @property
    def seconds(self) -> float:
        return sum(stop - start for _, start, stop in self.times)


class _TimedRunner(Runner):
    """The same phase in the same memory, with each node compiled alone and waited for."""

    def __init__(self, runner: Runner) -> None:
        self.log = _Log()
        super().__init__(runner.phase, runner._bindings)

    def run(self, inputs: Arrays, sizes: Sizes) -> None:
        self.log.steps += 1
        super().run(inputs, sizes)

    def _compile(self, nodes: Sequence[Node]) -> list[Executable]:
        compile_alone = super()._compile
        return [partial(self._timed, node, compile_alone([node])) for node in filter(does_work, nodes)]

    def _timed(self, node: Node, steps: Sequence[Executable], sizes: Sizes) -> Event:
        device = self._devices[node.device]
        if self.log.counts_costs:
            self.log.costs.append(cost_of(node, sizes, device, lambda operand: self.read(operand, sizes)))
        start = time.perf_counter()
        for step in steps:
            step(sizes).wait()
        device.synchronize()
        self.log.times.append((node, start, time.perf_counter()))
        return FINISHED


class Profiler:
    def __init__(self, loaded: Loaded) -> None:
        if loaded.plan.ranks > 1:
            raise UnsupportedError("A profile cannot span several ranks. Profile the model in one process.")
        self._loaded = loaded
        self._timed = {name: _TimedRunner(runner) for name, runner in loaded.runners.items()}
        self._phases: dict[str, PhaseProfile] = {}

    def measure(
        self, name: str, work: Callable[[], object], reset: Callable[[], object], repeats: int, tokens: int | None
    ) -> None:
        """After `reset`, `work` must take the same steps each time, and wait for the last."""
        reset()
        with self._node_by_node(_Log(counts_costs=True)) as counted:  # which is also the warm-up
            work()
        logs, unprofiled = [], []
        for _ in range(repeats):
            reset()
            start = time.perf_counter()
            work()
            unprofiled.append(time.perf_counter() - start)
            reset()
            with self._node_by_node(_Log()) as log:
                work()
            logs.append(log)
        median = sorted(logs, key=lambda log: log.seconds)[(repeats - 1) // 2]
        spans = [
            Span(node, start, stop - start, cost)
            for (node, start, stop), cost in zip(median.times, counted.costs, strict=True)
        ]
        self._phases[name] = PhaseProfile(spans, median.steps, tokens, unprofiled)

    def finish(self) -> Profile:
        from ...backends.cpu.backend import CpuBackend
        from ...backends.cpu.limits import measure_limits

        used = {span.node.device for phase in self._phases.values() for span in phase.spans}
        devices = self._loaded.plan.trial.devices.values()
        limits = {d.name: measure_limits(d) for d in devices if d.name in used and isinstance(d, CpuBackend)}
        return Profile(self._phases, limits)

    @contextmanager
    def _node_by_node(self, log: _Log) -> Iterator[_Log]:
        usual: Mapping[str, Runner] = dict(self._loaded.runners)
        for runner in self._timed.values():
            runner.log = log
        self._loaded.runners.update(self._timed)
        try:
            yield log
        finally:
            self._loaded.runners.update(usual)
