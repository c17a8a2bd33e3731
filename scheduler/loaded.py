"""A plan, allocated and ready to run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Bindings, BufferKind, WeightData, rank_of
from ..errors import DeviceError, DoesNotFitError
from ..passes.phase import Phase
from .crossings import crossings, steps_in_flight
from .pipeline import Pipeline
from .plan import Plan, mebibytes
from .rank_runner import FrontRunner, RankRunner, refuse_inspection
from .relay import Memory, Relay
from .residence import Progress, Residence
from .runner import Runner


class Loaded:
    def __init__(self, plan: Plan, weights: Mapping[str, WeightData], progress: Progress) -> None:
        if not plan.fits:
            raise DoesNotFitError(plan.refusal())
        if plan.ranks > 1 and not plan.mesh:
            raise DeviceError(
                "devices describes a cluster, which one process can plan for and cannot run. "
                "Use `seamline plan`, or start every rank with torchrun."
            )
        self.plan = plan
        self.runners: dict[str, Runner] = {}
        self.steps_in_flight = steps_in_flight(plan.phases.values()) if plan.mesh else 1
        """How many submitted steps keep every stage of the pipeline busy."""
        self._devices = plan.trial.devices
        self._relay: Relay | None = None
        self._other_ranks: Memory = {}
        footprints = plan.own_footprints
        self._in_file = [weights[op.key] for own in footprints.values() for op in own.in_file]
        try:
            residence = self._residence = Residence(self._devices, footprints)
            residence.load(weights, progress)
            relay = Relay(plan.mesh, plan.trial, residence.mailboxes) if plan.mesh else None
            pipeline = Pipeline(self.steps_in_flight)
            for name, phase in plan.phases.items():
                self.runners[name] = _runner(name, phase, residence.bind(phase, residence.arenas), relay, pipeline)
            if relay:
                self._other_ranks = relay.connect(self._counted(footprints))
                self._relay = relay
        except DoesNotFitError as error:
            self.close()
            planned = [f"{mebibytes(own.total)} on {name}" for name, own in footprints.items() if own.total]
            raise DoesNotFitError(
                f"{error}\nThe plan was for {', '.join(planned)}. All of it is freed again."
            ) from None
        except BaseException:
            self.close()
            raise

    def disk_staging(self) -> list[NDArray[np.uint8]]:
        """What a prompt cache reads into, and what it writes from."""
        return [buffer.memory for buffer in self._residence.disk_staging]

    def follow(self) -> None:
        """On a rank other than 0: do its part of each step, until rank 0 closes the model."""
        assert self._relay
        for step in self._relay.steps():
            runner = self.runners[step["phase"]]
            assert isinstance(runner, RankRunner)
            runner.follow(step)

    @contextmanager
    def extra_phase(self, phase: Phase) -> Iterator[Runner]:
        """Another graph on the same weights and caches. It uses the planned arenas where they are large enough."""
        if any(map(rank_of, phase.arenas)):
            refuse_inspection()
        planned, own = self._residence.arenas, {}
        try:
            for name, arena in phase.arenas.items():
                if name not in planned or planned[name].nbytes < arena.size:
                    own[name] = self._devices[name].allocate("compute", arena.size)
            yield Runner(phase, self._residence.bind(phase, planned | own))
        finally:
            for name, buffer in own.items():
                self._devices[name].free(buffer)

    def memory(self) -> Memory:
        """Counted from the back ends' buffers, not from the plan. Other ranks counted theirs once they had loaded."""
        counted = self._counted(self.plan.device_names)
        return {name: dict(self._other_ranks.get(name, own)) for name, own in counted.items()}

    def _counted(self, names: Iterable[str]) -> Memory:
        return {
            name: {
                kind: sum(b.nbytes for b in self._devices[name].buffers if b.kind == kind)
                for kind in get_args(BufferKind)
            }
            for name in names
        }

    def close(self) -> None:
        if self._relay:
            self._relay.close()
        self._other_ranks = {}
        self.runners.clear()
        for weight in self._in_file:
            weight.release()
        self.__dict__.pop("_residence", None)
        for device in reversed(list(self._devices.values())):  # the host first, as it holds cards' pinned memory
            device.close()


def _runner(name: str, phase: Phase, bindings: Bindings, relay: Relay | None, pipeline: Pipeline) -> Runner:
    if relay and relay.mesh.rank:
        return RankRunner(phase, bindings, relay)
    if relay and crossings(phase):
        return FrontRunner(name, phase, bindings, relay, pipeline)
    return Runner(phase, bindings)
