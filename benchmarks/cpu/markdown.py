"""The figures as tables for the docs."""

from collections.abc import Iterator, Sequence
from operator import truediv
from statistics import median

from ..table import markdown_table
from .contest import Figures
from .engines import LLAMA_CPP, OURS
from .files import title
from .further_peers import FURTHER_PEERS
from .results import Results
from .targets import (
    MiB,
    kl_ratio,
    mebibytes_beyond_plan,
    over_limit,
    over_one,
    ratio,
    share_left,
    share_of_bandwidth,
    verdicts,
)

_PHASES = ("prefill", "decode")
_MODEL_ROWS = {
    **dict.fromkeys(("speed", "families", "hybrid"), ""),
    **dict.fromkeys(("depth-f16", "long-f16", "hybrid-depth"), ", at depth {depth}"),
    **dict.fromkeys(("depth-q8_0", "long-q8_0"), ", at depth {depth} in q8_0"),
    "avx2": ", all on AVX2",
}
"""Each with what follows a file's name."""
_OUTCOMES = {True: "met", False: "**missed**", None: "not measured"}
Section = tuple[str, Sequence[str], Sequence[Sequence[str]]]
"""A caption, a header and rows."""


def markdown(results: Results) -> str:
    judged = [(each.work, each.target, each.measured, _OUTCOMES[each.met]) for each in verdicts(results)]
    caption = f"{results.machine}. Ratios are to llama.cpp or the named peer, built natively or, if said, for AVX2."
    sections = [(caption, ("Work", "Target", "Measured", ""), judged), *_speeds(results), *_others(results)]
    tables = [f"{caption}\n\n{markdown_table(header, rows)}" for caption, header, rows in sections if rows]
    return "\n\n".join([*tables, *_notes(results)])


def _speeds(results: Results) -> Iterator[Section]:
    for name, rows in (("Models", _MODEL_ROWS), ("Four layers of Llama-3.2-1B in each type", {"types": ""})):
        files = [
            (title(file) + note.format(**own), own)
            for row, note in rows.items()
            for file, own in results.row(row).items()
        ]
        peers = [peer for peer in FURTHER_PEERS if any(peer in own["decode"] for _, own in files)]
        header = ["File"]
        for phase in _PHASES:
            counts = " or ".join(map(str, sorted({own["tokens"][phase] for _, own in files})))
            header += [f"{phase.capitalize()} of {counts}", LLAMA_CPP, *peers]
        cells = [
            [file, *(cell for phase in _PHASES for cell in _duel(own, phase, peers)), _bandwidth(own)]
            for file, own in files
        ]
        caption = f"{name}: our tokens a second, and our ratio to each peer. Ranges are those of the rounds."
        yield caption, [*header, "Of bandwidth"], cells


def _others(results: Results) -> Iterator[Section]:
    rows = [
        [
            title(file),
            count,
            f"{1000 * median(seconds):.1f}",
            *(f"{over(count, own):.2f}" for over in (over_one, over_limit)),
        ]
        for file, own in results.row("steps").items()
        for count, seconds in own["seconds"].items()
    ]
    yield "A step of several tokens.", ("File", "Tokens", "ms", "Over one", "Over the limit"), rows
    rows = [
        [title(file), f"{median(own['share']):.0%}"]
        for row in ("dense", "experts")
        for file, own in results.row(row).items()
    ]
    yield "The matmuls of a prefill, or those of its experts.", ("File", "Of the int8 limit"), rows
    rows = [
        [title(file), *(f"{median(own[key]):.2f}" for key in ("cold", "warm", LLAMA_CPP))]
        for file, own in results.row("start").items()
    ]
    yield "Seconds from the start of a process to its first token.", ("File", "Compiling", OURS, LLAMA_CPP), rows
    rows = [
        [title(file), engine, *_quiet_and_busy(own, engine)]
        for file, own in results.row("busy").items()
        for engine in (OURS, LLAMA_CPP)
    ]
    yield "Decode while another process keeps one core busy.", ("File", "Engine", "Quiet", "Busy", "Left"), rows
    rows = [
        [title(file), *(f"{own[key] / MiB:.0f}" for key in ("planned", "peak")), f"{mebibytes_beyond_plan(own):.0f}"]
        for file, own in results.row("memory").items()
    ]
    yield "Peak resident memory, in MiB.", ("File", "Plan", "Peak", "Beyond the plan"), rows
    rows = [
        [title(file), precision, *_divergences(own), f"{ratio(own, 'decode'):.2f}" if "decode" in own else ""]
        for name, precision in (("kl", "fast"), ("high", "high"))
        for file, own in results.row(name).items()
    ]
    header = ("File", "Precision", OURS, LLAMA_CPP, "Ratio", "Ratio in decode speed")
    yield "Mean KL divergence from an exact f32 run of the same file; less is better.", header, rows


def _notes(results: Results) -> Iterator[str]:
    if results.machine.isa == "avx2":
        yield "AVX2 is this machine's best instruction set, so the native figures are also those for AVX2."
    failures = [
        f"- {title(file)}{_MODEL_ROWS.get(row, '')}: {' '.join(reason.split())}"
        for row in ("speed", "types", "avx2")
        for file, own in results.row(row).items()
        for reason in own["failures"].values()
    ]
    if failures:
        yield "\n".join(["Peers that did not run a file:", "", *failures])


def _duel(figures: Figures, phase: str, peers: Sequence[str]) -> list[str]:
    ours = figures[phase][OURS]
    rounds = sorted(map(truediv, ours, figures[phase][LLAMA_CPP]))
    spread = f" ({rounds[0]:.1f}–{rounds[-1]:.1f})" if len(rounds) > 1 else ""
    return [rate(median(ours)), f"**{ratio(figures, phase):.2f}**{spread}", *(_peer(figures, phase, p) for p in peers)]


def _peer(figures: Figures, phase: str, peer: str) -> str:
    if peer not in figures[phase]:
        return "fails" if peer in figures.get("failures", ()) else ""
    return f"{ratio(figures, phase, peer):.2f}"


def _bandwidth(figures: Figures) -> str:
    return f"{share_of_bandwidth(figures):.0%}" if figures.get("read_bandwidth") else ""


def _quiet_and_busy(figures: Figures, engine: str) -> list[str]:
    speeds = [_spread(figures[load]["decode"][engine]) for load in ("quiet", "busy")]
    return [*speeds, f"{share_left(figures, engine):.0%}"]


def _divergences(figures: Figures) -> list[str]:
    return [f"{figures['kl']['seamline']:.3g}", f"{figures['kl']['llama_cpp']:.3g}", f"{kl_ratio(figures):.3g}"]


def _spread(speeds: Sequence[float]) -> str:
    return rate(median(speeds)) + (f" ({rate(min(speeds))}–{rate(max(speeds))})" if len(speeds) > 1 else "")


def rate(speed: float) -> str:
    return f"{speed:.0f}" if speed >= 100 else f"{speed:.1f}"
