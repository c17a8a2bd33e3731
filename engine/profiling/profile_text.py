"""A profile's figures as plain tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]
_COLUMNS = ("calls", "ms", "share", "GB/s", "of limit", "GMAC/s", "of limit")


def profile_text(profile: Figures) -> str:
    limits = [
        f"Limits of {device} ({own['isa']}, threads: {own['threads']}): reads {own['read_gb_per_s']:.1f} GB/s; "
        f"multiplies {own['int8_gmac_per_s']:.0f} GMAC/s in int8 and {own['f32_gmac_per_s']:.0f} in f32"
        for device, own in profile["limits"].items()
    ]
    phases = [part for name, phase in profile["phases"].items() for part in _phase(name, phase)]
    return "\n\n".join([*(limits or ["Limits are measured only for cpu, which ran none of these ops."]), *phases])


def _phase(name: str, phase: Figures) -> Iterator[str]:
    total, usual = phase["total"]["seconds"], phase["unprofiled_seconds"]
    tokens = f"tokens: {phase['tokens']}, " if phase["tokens"] else ""
    yield (
        f"{name} ({tokens}steps: {phase['steps']}). Run one by one, a step's ops sum to {total * 1e3:.3f} ms: "
        f"{total / usual:.0%} of an unprofiled step, which takes {usual * 1e3:.3f} ms."
    )
    several_devices = len({op["device"] for op in phase["ops"]}) > 1
    rows = []
    for op in phase["ops"]:
        label = f"{op['op']} on {op['device']}" if several_devices else op["op"]
        if len(parts := op["by_weights"]) == 1:
            rows.append((f"{label} {parts[0]['weights']}".rstrip(), op))
        else:
            rows += [(label, op), *((f"  {part['weights']}", part) for part in parts)]
    yield _table("op", [*rows, ("all", phase["total"])], total)
    if any(own["layer"] is not None for own in phase["layers"]):
        layers = [("none" if own["layer"] is None else str(own["layer"]), own) for own in phase["layers"]]
        yield _table("layer", layers, total)


def _table(heading: str, rows: Sequence[tuple[str, Figures]], total: float) -> str:
    lines = [(heading, *_COLUMNS), *((label, *_cells(figures, total)) for label, figures in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in lines
    )


def _cells(figures: Figures, total: float) -> list[str]:
    def share(value: float | None) -> str:
        return "" if value is None else f"{value:.0%}"

    multiplying = [f"{figures['gmac_per_s']:.1f}", share(figures["of_mac_limit"])] if figures["macs"] else ["", ""]
    return [
        f"{figures['calls']:.4g}",
        f"{figures['seconds'] * 1e3:.3f}",
        f"{figures['seconds'] / total if total else 0:.1%}",
        f"{figures['gb_per_s']:.1f}",
        share(figures["of_read_limit"]),
        *multiplying,
    ]
