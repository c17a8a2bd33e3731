"""Where the time of a run went, as figures, a table or a trace."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ...formats.atomic import replace_when_done
from ...graph.node import Node
from ...scheduler.speed.op_costs import Cost
from .profile_text import profile_text

if TYPE_CHECKING:
    from ...backends.cpu.limits import Limits

Key = TypeVar("Key")
_GIGA = 1e9


class Span(NamedTuple):
    """One node in one step."""

    node: Node
    start: float
    seconds: float
    cost: Cost


@dataclass(frozen=True)
class PhaseProfile:
    spans: Sequence[Span]
    """Those of the median run."""
    steps: int
    tokens: int | None
    unprofiled: Sequence[float]
    """The seconds of each run of the same work, done in the usual way."""


class Profile:
    """Get one from `seamline.profile`. Printing it gives the tables."""

    def __init__(self, phases: Mapping[str, PhaseProfile], limits: "Mapping[str, Limits]") -> None:
        self._phases, self._limits = phases, limits

    def __str__(self) -> str:
        return profile_text(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Times, bytes and multiply-adds are those of one step, averaged over a run's steps."""
        limits = {
            device: {
                "isa": own.isa,
                "threads": own.threads,
                "read_gb_per_s": own.read_bytes / _GIGA,
                "int8_gmac_per_s": own.int8_macs / _GIGA,
                "f32_gmac_per_s": own.f32_macs / _GIGA,
            }
            for device, own in self._limits.items()
        }
        return {"limits": limits, "phases": {name: self._summary(phase) for name, phase in self._phases.items()}}

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """In Chrome's trace format, which Perfetto opens: a process for each phase and a track for each device."""
        with replace_when_done(path) as partial:
            partial.write_text(json.dumps({"traceEvents": list(self._events())}), "utf-8")

    def _summary(self, phase: PhaseProfile) -> dict[str, Any]:
        def figures(spans: Sequence[Span]) -> dict[str, Any]:
            return self._figures(spans, phase.steps)

        ops = [
            {"op": op, "device": device, **figures(spans)}
            | {"by_weights": [{"weights": key, **figures(part)} for key, part in _slowest_first(spans, _weights)]}
            for (op, device), spans in _slowest_first(phase.spans, lambda node: (node.op.name, node.device))
        ]
        layers = _grouped(phase.spans, lambda node: node.layer)
        in_order = sorted(layers, key=lambda layer: (layer is None, layer))
        return {
            "steps": phase.steps,
            "tokens": phase.tokens,
            "unprofiled_seconds": statistics.median(phase.unprofiled) / phase.steps,
            "unprofiled_runs": [seconds / phase.steps for seconds in phase.unprofiled],
            "total": figures(phase.spans),
            "ops": ops,
            "layers": [{"layer": layer, **figures(layers[layer])} for layer in in_order],
        }

    def _figures(self, spans: Sequence[Span], steps: int) -> dict[str, Any]:
        seconds, cost = sum(span.seconds for span in spans) / steps, sum((s.cost for s in spans), Cost()) / steps
        devices = {span.node.device for span in spans}
        limits = self._limits.get(devices.pop()) if len(devices) == 1 else None
        rate = 1 / seconds if seconds else 0.0
        return {
            "calls": len(spans) / steps,
            "seconds": seconds,
            "bytes": round(cost.bytes),
            "macs": round(cost.macs),
            "gb_per_s": cost.bytes * rate / _GIGA,
            "gmac_per_s": cost.macs * rate / _GIGA,
            "of_read_limit": limits and cost.bytes / limits.read_bytes * rate,
            "of_mac_limit": limits and (cost.int8_macs / limits.int8_macs + cost.f32_macs / limits.f32_macs) * rate,
        }

    def _events(self) -> Iterator[dict[str, Any]]:
        origin = min((phase.spans[0].start for phase in self._phases.values() if phase.spans), default=0.0)
        tracks = 0
        for process, (name, phase) in enumerate(self._phases.items(), 1):
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
            for device, spans in _grouped(phase.spans, lambda node: node.device).items():
                tracks += 1
                track = {"pid": process, "tid": len(self._phases) + tracks}
                yield {"ph": "M", "name": "thread_name", **track, "args": {"name": device}}
                for node, start, seconds, cost in spans:
                    when = {"ts": round((start - origin) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
                    facts = {"node": node.name, "layer": node.layer, "weights": _weights(node)}
                    work = {"bytes": round(cost.bytes), "macs": round(cost.macs)}
                    yield {"ph": "X", "name": node.op.name, "cat": name, **track, **when, "args": facts | work}


def check_trace_path(path: str) -> None:
    """Refuse a path that cannot be written before the work, and not after it."""
    with suppress(_LeaveUnwrittenError), replace_when_done(path):
        raise _LeaveUnwrittenError


class _LeaveUnwrittenError(Exception):
    pass


def _weights(node: Node) -> str:
    return " ".join(str(matrix.type) for matrix in node.op.weight_matrices(node.inputs))


def _grouped(spans: Iterable[Span], key: Callable[[Node], Key]) -> dict[Key, list[Span]]:
    groups: dict[Key, list[Span]] = defaultdict(list)
    for span in spans:
        groups[key(span.node)].append(span)
    return groups


def _slowest_first(spans: Iterable[Span], key: Callable[[Node], Key]) -> list[tuple[Key, list[Span]]]:
    return sorted(_grouped(spans, key).items(), key=lambda group: -sum(span.seconds for span in group[1]))
