"""A plan as plain text. It is ASCII and has no colours, so that it survives any terminal and a bug report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..scheduler.plan import Plan
from .summary import (
    MOST_SPLITS_LISTED,
    device_rows,
    grouped,
    headline,
    in_mebibytes,
    rate,
    size,
    speed_rows,
    split_rows,
    traffic,
)

Columns = Mapping[str, Sequence[str]]


def plan_table(plan: Plan, model: str, parallel: int = 1) -> str:
    verdict = "fits" if plan.fits else "DOES NOT FIT"
    sections = [
        [f"{model} {verdict}: {', '.join(headline(plan, parallel))}"],
        _devices(plan),
        _cache_parts(plan),
        *(_splits(plan, phase) for phase in plan.phases),
        _speed(plan),
        _listed("Choices", plan.choices),
        _listed("Hints", plan.hints),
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


def comparison_table(found: Mapping[str, Any]) -> str:
    """Of `plan --compare`."""
    models = found["models"]
    cells = [_compared(row) for row in models]
    columns = {heading: [row[heading] for row in cells] for heading in cells[0]}
    optional = ("Experts on host", "Paged MiB")
    columns = {name: own for name, own in columns.items() if name not in optional or set(own) != {"-"}}
    lines = list(_aligned(columns, [name for name in columns if name not in ("Quant", "Fits")]))
    estimates = [row["estimate"] for row in models if row["estimate"]]
    sources = {name: source for each in estimates for name, source in each["rates"].items()}
    reasons = dict.fromkeys(row["no_estimate"] for row in models if row["fits"] and row["no_estimate"])
    sections = [
        lines,
        ["Speeds are estimates, in tokens/s for one sequence: with an empty context, and (full) at the planned one"]
        * bool(estimates)
        + [f"  {name}: {source}" for name, source in sources.items()],
        [f"No estimate of speed: {reason}" for reason in reasons],
        _listed("Not planned", [f"{row['quant']}: {row['error']}" for row in models if row["error"]]),
        _listed("Warnings", found["warnings"]),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _compared(row: Mapping[str, Any]) -> dict[str, str]:
    verdict = "error" if row["error"] else "yes" if row["fits"] else f"{in_mebibytes(row['shortfall'])} MiB short"
    speeds = {"Prefill": "prefill_tps", "Decode": "decode_tps", "Decode (full)": "decode_full_tps"}
    return {
        "Quant": row["quant"],
        "Size MiB": in_mebibytes(row["size"]),
        "Fits": verdict,
        "Layers on card": f"{row['card_layers']} of {row['layers']}" if row["fits"] else "-",
        "Experts on host": f"{row['cpu_moe']} layers" if row["fits"] and row["cpu_moe"] else "-",
        "Paged MiB": in_mebibytes(row["mapped"] or None),
        "Longest context": str(row["longest_context"] or "-"),
        **{heading: rate(row["estimate"][key]) if row["estimate"] else "-" for heading, key in speeds.items()},
    }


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
    devices = [device for device in plan.describe_devices() if device["cache"]]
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


def _speed(plan: Plan) -> Iterator[str]:
    estimate = plan.estimate
    if isinstance(estimate, str):
        yield from [f"No estimate of speed: {estimate}"] * plan.fits
        return
    yield "Estimated speed, for one sequence"
    headings = ("Phase", "Context", "Tokens/s", "Limited by")
    columns = dict(zip(headings, zip(*speed_rows(plan, estimate), strict=True), strict=True))
    yield from _aligned(columns, ["Tokens/s"], "  ")
    yield from (f"  {name}: {source}" for name, source in estimate.sources.items())


def _listed(heading: str, items: Sequence[str]) -> list[str]:
    return [heading, *(f"  - {item}" for item in items)] if items else []


def _aligned(columns: Columns, to_the_right: Sequence[str], indent: str = "") -> Iterator[str]:
    padded = []
    for heading, cells in columns.items():
        width, pad = max(map(len, (heading, *cells))), str.rjust if heading in to_the_right else str.ljust
        padded.append([pad(cell, width) for cell in (heading, *cells)])
    return (indent + "  ".join(line).rstrip() for line in zip(*padded, strict=True))
