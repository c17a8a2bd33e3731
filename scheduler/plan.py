"""The plan: what will be allocated and run, and why."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from ..backends.interface import rank_of
from ..errors import OptionError
from ..graph.alias import weight_of
from ..graph.lazy import lazy
from ..graph.node import Node
from ..graph.splits import Split, needs_kernel
from ..passes.phase import Phase
from .footprint import CachePart, Footprint
from .trials import DECODE, Trial

if TYPE_CHECKING:
    from ..backends.remote.mesh import Mesh
    from .speed.estimate import Estimate

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Programs may rely on `to_dict`, `why`, and the attributes `fits`, `context`, `batch`, `choices`, `warnings`."""

    architecture: str
    layers: Sequence[int]
    trial: Trial
    choices: Sequence[str]
    warnings: Sequence[str]
    remedies: Sequence[str] = ()
    """For a plan that does not fit: changes that were planned, and do."""
    mesh: "Mesh | None" = None
    """The running ranks that are to load it."""
    hints: Sequence[str] = ()
    """Flags that were planned, fit, and should be much faster."""
    may_measure: bool = True
    """Whether the estimate may time this processor, if that was never done."""

    @property
    def fits(self) -> bool:
        return self.trial.fits()

    @property
    def context(self) -> int:
        return self.trial.arrangement.context

    @property
    def batch(self) -> int:
        return self.trial.arrangement.batch

    @property
    def snapshots(self) -> int:
        return self.trial.arrangement.snapshots

    @property
    def phases(self) -> Mapping[str, Phase]:
        return self.trial.phases

    @property
    def ranks(self) -> int:
        return max(map(rank_of, self.trial.devices)) + 1

    @property
    def own_footprints(self) -> dict[str, Footprint]:
        """Those of this process."""
        rank = self.mesh.rank if self.mesh else 0
        return {name: own for name, own in self.trial.footprints.items() if rank_of(name) == rank}

    @property
    def device_names(self) -> list[str]:
        """The back end that runs what the host declines is left out while it holds nothing."""
        spare = [name for rank in range(self.ranks) for name in self._any_phase.target.hosts_on(rank)[1:]]
        return [name for name, own in self.trial.footprints.items() if name not in spare or own.total or own.in_file]

    @property
    def layer_devices(self) -> dict[int, str]:
        target = self._any_phase.target
        return {layer: target.layers.get(layer, target.hosts[0]) for layer in self.layers}

    @property
    def head_device(self) -> str:
        target = self._any_phase.target
        return target.head or target.hosts[0]

    @property
    def _any_phase(self) -> Phase:
        return next(iter(self.phases.values()))

    @lazy
    def estimate(self) -> "Estimate | str":
        """Or why there is none. It is worked out when it is first asked for, so loading does not wait for it."""
        from .speed.estimate import estimate, product_kinds, working_devices
        from .speed.known_rates import UnknownRatesError, rates_of

        if DECODE not in self.phases:
            return "only the speed of generating text is estimated"
        if not self.fits:
            return "the model does not fit"
        if self.ranks > 1:
            return "the rates of other ranks and of the network are unknown"
        devices = [self.trial.devices[name] for name in working_devices(self.trial)]
        devices.sort(key=lambda device: device.name == "cpu")  # it is not measured in vain
        try:
            rates = {
                device.name: rates_of(device, product_kinds(self.trial, device.name), self.may_measure)
                for device in devices
            }
            return estimate(self.trial, rates)
        except UnknownRatesError as reason:
            return str(reason)

    def to_dict(self) -> dict[str, Any]:
        """Sizes are bytes. A budget that is unknown or unlimited is None."""
        found = self.estimate
        return {
            "format": FORMAT,
            "architecture": self.architecture,
            "context": self.context,
            "batch": self.batch,
            "fits": self.fits,
            "devices": self.describe_devices(),
            "phases": {name: describe_phase(phase) for name, phase in self.phases.items()},
            "choices": list(self.choices),
            "warnings": list(self.warnings),
            "remedies": list(self.remedies),
            "estimate": None if isinstance(found, str) else found.to_dict(),
            "no_estimate": found if isinstance(found, str) else None,
            "hints": list(self.hints),
        }

    def describe_devices(self) -> list[dict[str, Any]]:
        layer_counts = Counter(self.layer_devices.values())
        return [self._describe_device(name, layer_counts[name]) for name in self.device_names]

    def _describe_device(self, name: str, layers: int) -> dict[str, Any]:
        device, own = self.trial.devices[name], self.trial.footprints[name]
        return {
            "name": name,
            "budget": device.settings.budget,
            "reserve": device.reserve,
            "layers": layers,
            **{str(kind): size for kind, size in own.sizes.items()},
            **{part: own.cache_parts[part] for part in get_args(CachePart)},
            "mapped": sum(weight.type.nbytes for weight in own.in_file),
            "shortfall": int(max(self.trial.excess(name), 0)),
        }

    def why(self, pattern: str) -> list[dict[str, str]]:
        """The phase, name, op, device and reason of each node whose name, or whose weight's, matches."""
        try:
            matches = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise OptionError(f"{pattern!r} is not a regular expression: {error}.") from None
        found = [
            {"phase": name, "node": node.name, "op": node.op.name, "device": node.device, "reason": _reason(node)}
            for name, phase in self.phases.items()
            for node in phase.graph.nodes
            if matches(node.name) or any(matches(x.name) for x in node.inputs if not x.inputs or weight_of(x))
        ]
        if not found:
            raise OptionError(f"No node's name matches {pattern!r}. `seamline graph` lists them.")
        return found

    def refusal(self) -> str:
        """Of a plan that does not fit."""
        lines = ["The model does not fit."]
        for device in (device for device in self.describe_devices() if device["shortfall"]):
            parts = ", ".join(
                f"{kind} {mebibytes(device[kind])}" for kind in ("weights", "cache", "compute", "reserve")
            )
            shortfall, budget = mebibytes(device["shortfall"]), mebibytes(device["budget"])
            lines.append(f"  {device['name']} is {shortfall} short of its {budget}: {parts}")
        if not self.remedies:
            return "\n".join(
                [*lines, "None of the changes that were tried makes it fit. Use a smaller model, or more memory."]
            )
        return "\n".join([*lines, "Each of these was planned, and fits:", *(f"  {remedy}" for remedy in self.remedies)])

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return f"<Plan of {self.architecture} on {', '.join(self.device_names)}: {verdict}>"


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**17 or not nbytes else f"{nbytes:,.0f} bytes"


def _reason(node: Node) -> str:
    return node.placement.reason if node.placement else ""


def describe_phase(phase: Phase) -> dict[str, Any]:
    splits = [_describe_split(split) for split in phase.splits]
    return {"nodes": sum(split["nodes"] for split in splits), "splits": splits}


def _describe_split(split: Split) -> dict[str, Any]:
    work = [node for node in split.nodes if needs_kernel(node)]
    layers = [node.layer for node in work if node.layer is not None]
    # A fallback is what the reader most needs to see; after it, whatever holds the largest operand there.
    anchor = max(
        [node for node in work if node.layer is not None or (node.placement and node.placement.fell_back)] or work,
        key=lambda n: (bool(n.placement and n.placement.fell_back), max(x.type.nbytes for x in n.inputs)),
    )
    return {
        "device": split.device,
        "nodes": len(work),
        "input_bytes": sum(node.type.nbytes for node in split.transfers),
        "reason": _reason(anchor).partition("; fused")[0],
        "layers": [min(layers), max(layers)] if layers else None,
    }
