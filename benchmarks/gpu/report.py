"""The journal as a page to read, and as the table of tiles to commit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from ..peer_cache import whole_or_absent
from ..table import markdown_table, median_and_range
from .journal import ITEMS, WRONG, Journal
from .points import LLAMA_CPP, RATES
from .setting import Setting
from .stages import STAGES
from .tiles.candidates import label
from .tiles.table import tuned_source

Row = Mapping[str, Any]
_MOST_LISTED = 20
_MOST_KERNELS = 25


def write(setting: Setting) -> str:
    """Gives the part that fits a terminal."""
    journal = setting.journal
    summary = "\n\n".join([*_header(setting), *_overview(journal), *_speed(setting)])
    files = {"report.md": "\n\n".join([summary, *_details(setting), *_tracebacks(journal)]) + "\n"}
    # What the table has for a question must go if trying it went wrong.
    failed: dict[str, Any] = {record.item: {} for record in journal.records("tiles") if record.status in WRONG}
    if winners := failed | {key: value["tile"] for key, value in journal.values("tiles").items()}:
        files["tuned.py"] = tuned_source(setting.facts["capability"], winners)
    else:
        (setting.out / "tuned.py").unlink(missing_ok=True)
    for name, text in files.items():
        with whole_or_absent(setting.out / name) as draft:
            draft.write_text(text, "utf-8")
    return summary + "\n"


def progress(journal: Journal, stage: str) -> str:
    counts = Counter(str(r.status) for r in journal.records(stage) if r.item != ITEMS and r.status != "started")
    counts["not reached"] = len(journal.remaining(stage) or ())
    nothing = "nothing to do" if journal.is_finished(stage) else "not reached"
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()) if count) or nothing


def _header(setting: Setting) -> Iterator[str]:
    facts = setting.facts
    yield "# GPU check" + ": a rehearsal, whose figures say nothing about a card" * setting.rehearse
    lines = [
        f"{facts['card']}, sm_{facts['capability']}, {facts['free_bytes'] >> 20:,} MiB free",
        f"{facts['cpu']}, {facts['cores']} cores",
        ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        f"Kernel families that fell back to their plain variant: {', '.join(facts['plain']) or 'none'}",
        *(f"Warning: {warning}" for warning in facts["warnings"]),
    ]
    yield "\n".join(f"- {line}" for line in lines)


def _overview(journal: Journal) -> Iterator[str]:
    yield markdown_table(("Stage", "Items"), [(stage, progress(journal, stage)) for stage in STAGES])
    if wrong := [record for record in journal.records() if record.status in WRONG]:
        lines = [f"- {record.status} in {record.stage}: `{record.item}`" for record in wrong[:_MOST_LISTED]]
        yield "\n".join(lines)
        yield f"The end of report.md has the tracebacks of all {len(wrong)}. `--retry` runs them again."
    if not all(map(journal.is_finished, STAGES)):
        yield "Run it again to reach the rest."


def _speed(setting: Setting) -> Iterator[str]:
    timings = setting.journal.values("speed")
    rates = timings.pop(RATES, None)
    every = sorted([*timings.values(), *setting.journal.values(LLAMA_CPP).values()], key=lambda each: each["point"])
    peers = {tuple(each["point"]): each for each in every if each["engine"] == LLAMA_CPP}
    rows, workload = [], setting.workload
    for each in every:
        row = dict(zip(("Model", "Depth", "Sequences"), each["point"], strict=True)) | {"Engine": each["engine"]}
        peer = peers.get(tuple(each["point"]), {})
        for phase, length, limit, unit, tokens in (
            ("decode", workload.generate, "bandwidth", "bytes", row["Sequences"]),
            ("prefill", workload.prompt, "matmul", "operations", 1),
        ):
            if speeds := each[phase]:
                row[f"{phase.title()} {length}"] = median_and_range(speeds)
                row[f"Of {limit}"] = rates and f"{median(speeds) / tokens * each[unit] / rates[unit]:.0%}"
                row[f"× llama.cpp's {phase}"] = peer and f"{median(speeds) / median(peer[phase]):.2f}"
        rows.append(row)
    yield from _section("Speed, in tokens a second", rows)
    if rates:
        reading, multiplying = rates["bytes"] / 1e9, rates["operations"] / 1e12
        yield f"Measured: {reading:,.0f} GB/s of reading, and {multiplying:,.1f} TFLOP/s in f16."


def _details(setting: Setting) -> Iterator[str]:
    values = setting.journal.values
    for stage in ("logits", "replay", "memory", "architectures"):
        yield from _section(stage.title(), [{"Model": item, **value} for item, value in values(stage).items()])
    for point, phases in values("profile").items():
        for phase, profile in phases.items():
            yield from _section(f"Kernels of {phase}: {point}", profile["kernels"][:_MOST_KERNELS])
            busy = sum(kernel["µs a step"] for kernel in profile["kernels"])
            yield f"Kernels and copies take {busy:,.0f} µs. Unprofiled, a step takes {profile['step_us']:,.0f}."
    tiles = [
        {"Question": key, "Usual, µs": each["usual_us"], "Best, µs": each["best_us"], "Tile": label(each["tile"])}
        for key, each in values("tiles").items()
    ]
    yield from _section("Tiles", tiles)
    rows, alone = [], values("cpu").get("1")
    for threads, speeds in values("cpu").items():
        gains = {f"{name}, × one thread": speed / alone[name] for name, speed in speeds.items()} if alone else {}
        rows.append({"Threads": threads, **speeds, **gains})
    yield from _section(f"cpu, {setting.workload.on_cpu.name}, in tokens a second", rows)
    skipped = [record for record in setting.journal.records() if record.status == "skipped"]
    yield from _section("Skipped", [{"Stage": r.stage, "Item": r.item, "Why": r.value} for r in skipped])


def _tracebacks(journal: Journal) -> Iterator[str]:
    for record in journal.records():
        if record.status in WRONG:
            yield f"## {record.status.title()} in {record.stage}: `{record.item}`\n\n````\n{record.value.strip()}\n````"


def _section(title: str, rows: Sequence[Row]) -> Iterator[str]:
    if columns := list(dict.fromkeys(name for row in rows for name, value in row.items() if _cell(value))):
        yield f"## {title}"
        yield markdown_table(columns, [[_cell(row.get(name)) for name in columns] for row in rows])


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value in (None, {}) else " ".join(str(value).split())
