"""The figures of a plan that the table and the page both show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby

from ..graph.alias import weight_of
from ..scheduler.plan import Plan, describe_phase
from ..scheduler.speed.estimate import Estimate

MOST_SPLITS_LISTED = 12
_CARD_COLOURS = ("#6fb1f0", "#f2b04e", "#63c9a5", "#d79be0", "#e3d65c", "#f0917f", "#9e9cf5", "#a5cf68")
_HOST_COLOURS = ("#aab2bd", "#c9b8a3")


@dataclass(frozen=True)
class DeviceRow:
    """Sizes are bytes."""

    name: str
    layers: int
    holds: str
    weights: int
    cache: int
    compute: int
    reserve: int
    mapped: int
    budget: int | None
    free: int | None
    """Negative for a shortfall, and None if the budget is unknown or unlimited."""
    probed: bool
    is_host: bool


@dataclass(frozen=True)
class SplitRow:
    """One split, or the sum of all that have the same device and reason."""

    count: int
    device: str
    layers: tuple[int, ...]
    """The first and the last, if it has any."""
    nodes: int
    values: int
    """The bytes of activations that cross into it."""
    weights: int
    """The bytes of weights that stream into it."""
    reason: str
    fell_back: bool

    @property
    def layer_span(self) -> str:
        return spans(range(self.layers[0], self.layers[1] + 1)) if self.layers else "-"


def headline(plan: Plan, parallel: int) -> list[str]:
    facts = [plan.architecture, counted(len(plan.layers), "layer"), f"context {plan.context}", f"batch {plan.batch}"]
    return facts + [f"parallel {parallel}"] * (parallel > 1)


def device_rows(plan: Plan) -> list[DeviceRow]:
    rows = []
    for device in plan.describe_devices():
        name = device["name"]
        layers = spans(layer for layer, home in plan.layer_devices.items() if home == name)
        holds = ", ".join(filter(None, (layers, "head" * (plan.head_device == name))))
        sizes = {key: device[key] for key in ("layers", "weights", "cache", "compute", "reserve", "mapped", "budget")}
        free = None if device["budget"] is None else -int(plan.trial.excess(name))
        backend = plan.trial.devices[name]
        probed = backend.settings.budget_is_probed and free is not None
        rows.append(DeviceRow(name=name, holds=holds, free=free, probed=probed, is_host=backend.is_host, **sizes))
    return rows


def split_rows(plan: Plan, phase: str) -> list[SplitRow]:
    rows = []
    for split, facts in zip(plan.phases[phase].splits, describe_phase(plan.phases[phase])["splits"], strict=True):
        weights = sum(node.type.nbytes for node in split.transfers if weight_of(node))
        fell_back = any(node.placement and node.placement.fell_back for node in split.nodes)
        layers, values = tuple(facts["layers"] or ()), facts["input_bytes"] - weights
        rows.append(SplitRow(1, split.device, layers, facts["nodes"], values, weights, facts["reason"], fell_back))
    return rows


def grouped(rows: Sequence[SplitRow]) -> list[SplitRow]:
    """In the order in which each pair of device and reason first occurs."""
    groups: dict[tuple[str, str], list[SplitRow]] = {}
    for row in rows:
        groups.setdefault((row.device, row.reason), []).append(row)
    return [_total(group) for group in groups.values()]


def _total(rows: Sequence[SplitRow]) -> SplitRow:
    layers = [layer for row in rows for layer in row.layers]
    return SplitRow(
        len(rows),
        rows[0].device,
        (min(layers), max(layers)) if layers else (),
        sum(row.nodes for row in rows),
        sum(row.values for row in rows),
        sum(row.weights for row in rows),
        rows[0].reason,
        any(row.fell_back for row in rows),
    )


def traffic(rows: Sequence[SplitRow]) -> str:
    """As in `2 splits; 8.0 MiB of values cross in a step`."""
    total = _total(rows)
    amounts = [f"{size(n)} of {what}" for what, n in (("values", total.values), ("weights", total.weights)) if n]
    return counted(total.count, "split") + (f"; up to {' and '.join(amounts)} cross in a step" if amounts else "")


def speed_rows(plan: Plan, estimate: Estimate) -> list[tuple[str, str, str, str]]:
    """The phase, the context, tokens a second, and what limits them."""
    return [
        (phase, f"full ({plan.context})" if full else "empty", rate(speed), f"{limit} ({share:.0%} of the time)")
        for (phase, full), (speed, limit, share) in sorted(estimate.speeds.items(), key=lambda x: x[0][0] != "prefill")
    ]


def rate(tokens_per_second: float) -> str:
    """An estimate is good for two digits at most."""
    rounded = float(f"{tokens_per_second:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def device_colours(plan: Plan) -> dict[str, str]:
    """All are light enough for black text, and show on white and on black."""
    cards, hosts = cycle(_CARD_COLOURS), cycle(_HOST_COLOURS)
    return {name: next(hosts if device.is_host else cards) for name, device in plan.trial.devices.items()}


def spans(numbers: Iterable[int]) -> str:
    """As in `0-3, 7`."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def size(nbytes: int) -> str:
    if nbytes < 2**10:
        return f"{nbytes} B"
    return f"{nbytes / 2**10:,.1f} KiB" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"


def in_mebibytes(nbytes: int | None) -> str:
    """For a column whose heading gives the unit. Nothing rounds to a zero."""
    if not nbytes:
        return "-" if nbytes is None else "0"
    return f"{nbytes / 2**20:,.1f}" if abs(nbytes) > 2**20 / 20 else "<0.1" if nbytes > 0 else "-0.1"
