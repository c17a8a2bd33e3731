"""Runs one rank's part of a phase. Rank 0 starts each step and ends it, and may start others in between."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Bindings, Executable, rank_of
from ..errors import UnsupportedError
from ..graph.alias import storage_of
from ..graph.lazy import lazy
from ..graph.node import Node
from ..graph.ops import Input
from ..graph.types import Sizes, TensorType
from ..passes.phase import Phase
from .crossings import crossing_of, first_return
from .pipeline import Pipeline, Step
from .relay import Relay, inputs_on
from .runner import Arrays, Pending, Runner


def refuse_inspection() -> NoReturn:
    raise UnsupportedError("Single nodes cannot be read, checked or timed across ranks. Do that in one process.")


class RankRunner(Runner):
    def __init__(self, phase: Phase, bindings: Bindings, relay: Relay) -> None:
        self._relay, self._rank = relay, relay.mesh.rank
        self._wanted = inputs_on(phase.graph.nodes, self._rank)
        super().__init__(phase, bindings)

    def follow(self, step: Mapping[str, Any]) -> None:
        """Do this rank's part of a step that rank 0 announced."""
        with self._relay.mesh.shared_fate():
            if "copy" in step:
                self.copy_page(*step["copy"])
            else:
                run = self.repeat if step["repeat"] else self.run
                run(self._relay.inputs_of(step, self._wanted), step["sizes"])

    def trace(self, inputs: Arrays, sizes: Sizes) -> Iterator[tuple[Node, bool]]:
        refuse_inspection()

    def _compile(self, nodes: Sequence[Node]) -> list[Executable]:
        steps: list[Executable] = []
        for crosses, run in groupby(nodes, lambda node: crossing_of(node, self._devices) is not None):
            if not crosses:
                steps += super()._compile([node for node in run if rank_of(node.device) == self._rank])
                continue
            for node in run:
                crossing = crossing_of(node, self._devices)
                if crossing and crossing.sender == self._rank:
                    steps.append(partial(self._relay.send, crossing, self._tensor(node.inputs[0])))
                elif crossing and crossing.receiver == self._rank:
                    steps.append(partial(self._relay.receive, crossing, self._tensor(node)))
        return steps


class _Program(NamedTuple):
    """A step or a repeat, cut where the first value comes back."""

    repeat: bool
    beginning: Sequence[Executable]
    end: Sequence[Executable]
    followers: Mapping[int, Mapping[str, TensorType]]
    """The other ranks that take part, with the inputs of each."""
    late_inputs: Mapping[Node, str]
    """Those that the end reads. Later steps will have overwritten them."""


class FrontRunner(RankRunner):
    def __init__(self, name: str, phase: Phase, bindings: Bindings, relay: Relay, pipeline: Pipeline) -> None:
        self._name, self._pipeline = name, pipeline
        super().__init__(phase, bindings, relay)

    def submit(self, inputs: Arrays, sizes: Sizes) -> Pending:
        self._pipeline.end_all_but(self._pipeline.depth - 1)
        return self._begin(self._whole, inputs, sizes)

    def run(self, inputs: Arrays, sizes: Sizes) -> None:
        self.submit(inputs, sizes)

    def repeat(self, inputs: Arrays, sizes: Sizes) -> None:
        self._pipeline.end_all_but(0)
        self._begin(self._repeated, inputs, sizes)

    def copy_page(self, window: int | None, source: int, target: int) -> None:
        with self._relay.mesh.shared_fate():
            for rank in self._whole.followers:
                self._relay.announce(rank, {"phase": self._name, "copy": [window, source, target]}, {}, {})
            super().copy_page(window, source, target)

    def read(self, node: Node, sizes: Sizes, result: int = 0) -> NDArray[Any]:
        self._pipeline.end_all_but(0)
        return self._read_now(node, sizes, result)

    def output(self, name: str, sizes: Sizes, best: object = None) -> NDArray[Any]:
        return super().output(name, sizes)

    def _read_now(self, node: Node, sizes: Sizes, result: int = 0) -> NDArray[Any]:
        if rank_of(node.device):
            refuse_inspection()
        self._relay.mesh.check()
        return super().read(node, sizes, result)

    def _prepare(self) -> None:
        self._whole = self._program(self.phase.graph.nodes, repeat=False)

    @lazy
    def _repeated(self) -> _Program:
        return self._program(self.phase.repeatable, repeat=True)

    def _program(self, nodes: Sequence[Node], repeat: bool) -> _Program:
        cut = first_return(nodes)
        followers = {rank: inputs_on(nodes, rank) for rank in sorted({rank_of(node.device) for node in nodes} - {0})}
        read = (storage_of(x).node for node in nodes[cut:] for x in node.inputs if rank_of(x.device) == 0)
        late_inputs = {node: node.op.key for node in read if isinstance(node.op, Input)}
        return _Program(repeat, self._compile(nodes[:cut]), self._compile(nodes[cut:]), followers, late_inputs)

    def _begin(self, program: _Program, inputs: Arrays, sizes: Sizes) -> Pending:
        kept = {node: np.array(inputs[key]) for node, key in program.late_inputs.items() if key in inputs}
        sizes, outputs = dict(sizes), self.phase.graph.outputs
        end = partial(self._end, program, kept, sizes)
        step = Step(self._pipeline, end, lambda name: self._read_now(outputs[name], sizes))
        # A step that is left half done would put the ranks out of step for good.
        with self._relay.mesh.shared_fate():
            for rank, wanted in program.followers.items():
                self._relay.announce(
                    rank, {"phase": self._name, "repeat": program.repeat, "sizes": sizes}, wanted, inputs
                )
            self._upload(inputs, sizes)
            for work in program.beginning:
                work(sizes)
            self._pipeline.steps.append(step)
        if self._pipeline.depth == 1:  # its end may need what its beginning left in the arena
            self._pipeline.end_all_but(0)
        return step

    def _end(self, program: _Program, inputs: Mapping[Node, NDArray[Any]], sizes: Sizes) -> None:
        with self._relay.mesh.shared_fate():
            self._pipeline.steps.popleft()
            for node, values in inputs.items():
                self._devices[node.device].upload(self._tensor(node), values, sizes)
            for work in program.end:
                work(sizes)
