"""A plan as plain text. It is ASCII and has no colours, so that it survives any terminal and a bug report."""

from collections.abc import Iterator, Mapping, Sequence

from ..scheduler.plan import Plan
from .summary import MOST_SPLITS_LISTED, device_rows, grouped, headline, in_mebibytes, size, split_rows, traffic

Columns = Mapping[str, Sequence[str]]


def plan_table(plan: Plan, model: str, parallel: int = 1) -> str:
    verdict = "fits" if plan.fits else "DOES NOT FIT"
    sections = [
        [f"{model} {verdict}: {', '.join(headline(plan, parallel))}"],
        _devices(plan),
        _cache_parts(plan),
        *(_splits(plan, phase) for phase in plan.phases),
        _listed("Choices", plan.choices),
        _listed("Warnings", plan.warnings),
        [] if plan.fits else [plan.refusal()],
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def why_table(found: Sequence[Mapping[str, str]]) -> str:
    """Of `Plan.why`'s rows. A node that is placed alike in every phase gets one line."""
    phases: dict[tuple[str, ...], dict[str, None]] = {}
    for row in found:
        phases.setdefault((row["node"], row["op"], row["device"], row["reason"]), {})[row["phase"]] = None
    node, op, device, reason = zip(*phases, strict=True)
    every = {name for names in phases.values() for name in names}
    when = ["all" if len(names) == len(every) > 1 else ", ".join(names) for names in phases.values()]
    return "\n".join(_aligned({"Node": node, "Op": op, "Phase": when, "Device": device, "Reason": reason}, ()))


def _devices(plan: Plan) -> Iterator[str]:
    rows = device_rows(plan)
    kinds = ["weights", "cache", "compute", "reserve", "free", "budget", "mapped"]
    shown = [kind for kind in kinds if kind not in ("reserve", "mapped") or any(getattr(row, kind) for row in rows)]
    sizes = {kind.title(): [in_mebibytes(getattr(row, kind)) for row in rows] for kind in shown}
    layers = [f"{row.layers} ({row.holds})" if row.holds else "0" for row in rows]
    probed = " and ".join(row.name for row in rows if row.probed)
    yield "Memory, in MiB" + f"; the budget of {probed} is what is free now" * bool(probed)
    yield from _aligned({"Device": [row.name for row in rows], "Layers": layers, **sizes}, list(sizes), "  ")


def _cache_parts(plan: Plan) -> Iterator[str]:
    devices = [device for device in plan.to_dict()["devices"] if device["cache"]]
    if any(device["state"] or device["snapshots"] for device in devices):
        headings = {"kv_cache": "KV cache", "state": "State", "snapshots": f"Snapshots ({plan.snapshots})"}
        sizes = {heading: [in_mebibytes(device[part]) for device in devices] for part, heading in headings.items()}
        yield "Cache, in MiB"
        yield from _aligned({"Device": [device["name"] for device in devices], **sizes}, list(sizes), "  ")


def _splits(plan: Plan, phase: str) -> Iterator[str]:
    rows = split_rows(plan, phase)
    yield f"{phase.title()}: {traffic(rows)}"
    if len(rows) > MOST_SPLITS_LISTED:
        rows = grouped(rows)
        columns = {"Splits": [f"{row.count} x" for row in rows]}
    else:
        columns = {"Split": [str(number) for number in range(1, len(rows) + 1)]}
    columns |= {
        "Device": [row.device for row in rows],
        "Layers": [row.layer_span for row in rows],
        "Nodes": [str(row.nodes) for row in rows],
        "Values in": [size(row.values) if row.values else "-" for row in rows],
    }
    if any(row.weights for row in rows):
        columns["Weights in"] = [size(row.weights) if row.weights else "-" for row in rows]
    columns["Reason"] = [row.reason for row in rows]
    yield from _aligned(columns, ("Split", "Splits", "Nodes", "Values in", "Weights in"), "  ")


def _listed(heading: str, items: Sequence[str]) -> list[str]:
    return [heading, *(f"  - {item}" for item in items)] if items else []


def _aligned(columns: Columns, to_the_right: Sequence[str], indent: str = "") -> Iterator[str]:
    padded = []
    for heading, cells in columns.items():
        width, pad = max(map(len, (heading, *cells))), str.rjust if heading in to_the_right else str.ljust
        padded.append([pad(cell, width) for cell in (heading, *cells)])
    return (indent + "  ".join(line).rstrip() for line in zip(*padded, strict=True))
