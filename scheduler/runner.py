"""Runs a compiled phase's splits, over any mix of devices."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from ..backends.host_memory import ArrayWeight
from ..backends.interface import FINISHED, Backend, Best, Bindings, Event, Executable, Tensor
from ..graph.lazy import lazy
from ..graph.node import Node
from ..graph.ops import Input, Transfer, Weight
from ..graph.splits import does_work
from ..graph.types import Sizes
from ..passes.phase import Phase
from .cache.parts import Part, caches_by_part, entry_bytes

Arrays = Mapping[str, NDArray[Any]]


class Pending(Protocol):
    """A step that was submitted."""

    def output(self, name: str, best: Best | None = None) -> NDArray[Any]:
        """Waits for it. Valid until any step is next submitted or collected. With `best`, only those need be right."""


class Runner:
    def __init__(self, phase: Phase, bindings: Bindings) -> None:
        self.phase = phase
        self._devices, self._bindings = phase.target.devices, bindings
        self._inputs: dict[Backend, list[tuple[str, Tensor]]] = {}
        for node in sorted(
            (n for n in bindings.results if isinstance(n.op, Input)), key=lambda n: self._tensor(n).offset
        ):
            self._inputs.setdefault(self._devices[node.device], []).append(
                (cast(Input, node.op).key, self._tensor(node))
            )
        self.sizes: Sizes = {}
        """Those of the latest run."""
        self._prepare()

    def _prepare(self) -> None:
        self._steps = self._compile(self.phase.graph.nodes)

    def run(self, inputs: Arrays, sizes: Sizes) -> None:
        """It may return before the devices are done: reading a value waits for it."""
        self._upload(inputs, sizes)
        for step in self._steps:
            step(sizes)

    def submit(self, inputs: Arrays, sizes: Sizes) -> Pending:
        """Start a step. Up to `Loaded.steps_in_flight` may be uncollected; they run, and are collected, in order."""
        self.run(inputs, sizes)
        return _Latest(self, sizes)

    def repeat(self, inputs: Arrays, sizes: Sizes) -> None:
        """After `run`, run the repeatable nodes again with a new value of their input."""
        self._upload(inputs, sizes)
        for step in self._repeated_steps:
            step(sizes)

    def trace(self, inputs: Arrays, sizes: Sizes) -> Iterator[tuple[Node, bool]]:
        """Run node by node. Stops before each (False) and after it (True), so that values can be read."""
        self._upload(inputs, sizes)
        for node in filter(does_work, self.phase.graph.nodes):
            yield node, False
            (step,) = self._compile([node])
            step(sizes).wait()
            yield node, True

    def copy_page(self, window: int | None, source: int, target: int) -> None:
        """In each of the phase's caches that has this window."""
        for device, tensor, _ in self._parts.get(window, ()):
            device.copy_entry(tensor, source, target)

    def download_part(self, part: Part, index: int, target: NDArray[np.uint8]) -> None:
        """A page or a slot of state, layer after layer."""
        for device, tensor, span in self._parts[part]:
            target[span] = device.download_entry(tensor, index)

    def upload_part(self, part: Part, index: int, data: NDArray[np.uint8]) -> None:
        for device, tensor, span in self._parts[part]:
            device.upload_entry(tensor, index, data[span])

    def read(self, node: Node, sizes: Sizes, result: int = 0) -> NDArray[Any]:
        """Valid until the next run."""
        return self._devices[node.device].download(self._bindings.results[node][result], sizes)

    def output(self, name: str, sizes: Sizes, best: Best | None = None) -> NDArray[Any]:
        node = self.phase.graph.outputs[name]
        if best:
            return self._devices[node.device].download_best(self._tensor(node), sizes, best)
        return self.read(node, sizes)

    @lazy
    def _repeated_steps(self) -> list[Executable]:
        return self._compile(self.phase.repeatable)

    @lazy
    def _parts(self) -> dict[Part, list[tuple[Backend, Tensor, slice]]]:
        """The caches in this process, each with its place in its part's bytes."""
        return {
            part: [
                (self._devices[node.device], self._tensor(node), slice(end - entry_bytes(node), end))
                for node, end in zip(caches, accumulate(map(entry_bytes, caches)), strict=True)
                if node in self._bindings.results
            ]
            for part, caches in caches_by_part(self.phase.graph).items()
        }

    def _tensor(self, node: Node) -> Tensor:
        return self._bindings.results[node][0]

    def _upload(self, inputs: Arrays, sizes: Sizes) -> None:
        self.sizes = sizes
        for device, own in self._inputs.items():
            device.upload_all([(tensor, inputs[key]) for key, tensor in own if key in inputs], sizes)

    def _compile(self, nodes: Sequence[Node]) -> list[Executable]:
        steps: list[Executable] = []
        for (device, moves), run in groupby(filter(does_work, nodes), lambda n: (n.device, isinstance(n.op, Transfer))):
            if moves:
                steps += [partial(self._transfer, node) for node in run]
            else:
                steps.append(self._devices[device].compile(list(run), self._bindings))
        return steps

    def _transfer(self, node: Node, sizes: Sizes) -> Event:
        source, *selection = node.inputs
        receiver, tensor = self._devices[node.device], self._tensor(source)
        if not isinstance(source.op, Weight):
            receiver.receive(self._tensor(node), self._devices[source.device], tensor, sizes)
            return FINISHED
        in_file = source.op.in_file
        data = (
            ArrayWeight(source.type, tensor.stored())
            if in_file
            else self._devices[source.device].download_weight(tensor)
        )
        experts = np.unique(receiver.download(self._tensor(selection[0]), sizes)).tolist() if selection else None
        receiver.upload_weight(self._tensor(node), data, experts)
        return FINISHED


class _Latest:
    def __init__(self, runner: Runner, sizes: Sizes) -> None:
        self._runner, self._sizes = runner, sizes

    def output(self, name: str, best: Best | None = None) -> NDArray[Any]:
        return self._runner.output(name, self._sizes, best)
