"""The figures as tables for the docs."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean, median

from ..table import markdown_table
from .contest import Figures
from .engines import LLAMA_CPP, OURS
from .files import title
from .further_peers import FURTHER_PEERS
from .results import Results
from .targets import MiB, Row, kl_ratio, mebibytes_beyond_plan, ratio, share_left, share_of_bandwidth, verdicts

_PHASES = ("prefill", "decode")
_PROFILED_OPS = ("linear", "recur", "convolve", "attention")
_OUTCOMES = {True: "met", False: "**missed**", None: "not measured"}
Section = tuple[str, Sequence[str], Sequence[Sequence[str]]]
"""A caption, a header and rows."""


def markdown(results: Results) -> str:
    judged = [(each.work, each.target, each.measured, _OUTCOMES[each.met]) for each in verdicts(results)]
    caption = f"{results.machine}. Ratios are to native llama.cpp unless another peer is named."
    sections = [(caption, ("Work", "Target", "Measured", ""), judged), *_speed(results.row("speed")), *_others(results)]
    tables = [f"{caption}\n\n{markdown_table(header, rows)}" for caption, header, rows in sections if rows]
    return "\n\n".join([*tables, *_notes(results)])


def _speed(row: Row) -> Iterator[Section]:
    peers = [peer for peer in FURTHER_PEERS if any(peer in own["prefill"] for own in row.values())]
    for phase in _PHASES if row else ():
        rows = [[title(file), *_duel(own, phase), *(_peer(own, phase, p) for p in peers)] for file, own in row.items()]
        mean = geometric_mean(ratio(own, phase) for own in row.values())
        rows.append(["Geometric mean", "", "", "", f"**{mean:.2f}**", *[""] * len(peers)])
        caption = f"{phase.capitalize()}, in tokens per second: the median of the rounds, and their range."
        further = " After a further peer's figure stands our ratio to it." if peers else ""
        yield caption + further, ("File", "Tokens", OURS, LLAMA_CPP, "Ratio", *peers), rows
    header = ("File", "MB a token", "Seamline, GB/s", "Read bandwidth, GB/s", "Share")
    yield "Decode against the read bandwidth.", header, [_bandwidth(file, own) for file, own in row.items()]


def _others(results: Results) -> Iterator[Section]:
    rows = [
        [title(file), f"{own['depth']}, {cache_type}", phase, *_duel(own, phase)]
        for cache_type in ("f16", "q8_0")
        for file, own in results.row(f"depth-{cache_type}").items()
        for phase in _PHASES
    ]
    duel = ("Tokens", OURS, LLAMA_CPP, "Ratio")
    yield "At depth, in tokens per second.", ("File", "Depth, cache", "Work", *duel), rows
    rows = [
        [title(file), str(own.get("depth", 0)), phase, *_duel(own, phase)]
        for phase in _PHASES
        for name in ("hybrid", "hybrid-depth")
        for file, own in results.row(name).items()
    ]
    yield "Hybrids, in tokens per second.", ("File", "Depth", "Work", *duel), rows
    rows = [
        [title(file), *(f"{own['shares'].get(op, 0):.1%}" for op in _PROFILED_OPS)]
        for file, own in results.row("hybrid").items()
    ]
    yield "Each op's share of a hybrid's prefill.", ("File", *(f"`{op}`" for op in _PROFILED_OPS)), rows
    rows = [[title(file), phase, *_duel(own, phase)] for file, own in results.row("avx2").items() for phase in _PHASES]
    yield "Both engines held to AVX2, in tokens per second.", ("File", "Work", *duel), rows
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
        f"- {title(file)}: {' '.join(reason.split())}"
        for file, own in results.row("speed").items()
        for reason in own["failures"].values()
    ]
    if failures:
        yield "\n".join(["Peers that did not run a file:", "", *failures])


def _duel(figures: Figures, phase: str) -> list[str]:
    speeds = [_spread(figures[phase][engine]) for engine in (OURS, LLAMA_CPP)]
    return [str(figures["tokens"][phase]), *speeds, f"**{ratio(figures, phase):.2f}**"]


def _peer(figures: Figures, phase: str, peer: str) -> str:
    if peer not in figures[phase]:
        return "fails" if peer in figures["failures"] else "not run"
    return f"{rate(median(figures[phase][peer]))} ({ratio(figures, phase, peer):.2f}×)"


def _bandwidth(file: str, figures: Figures) -> list[str]:
    share, bandwidth = share_of_bandwidth(figures), median(figures["read_bandwidth"]) / 1e9
    megabytes = figures["bytes_per_token"] / 1e6
    return [title(file), f"{megabytes:.0f}", f"{share * bandwidth:.1f}", f"{bandwidth:.1f}", f"{share:.0%}"]


def _quiet_and_busy(figures: Figures, engine: str) -> list[str]:
    speeds = [_spread(figures[load]["decode"][engine]) for load in ("quiet", "busy")]
    return [*speeds, f"{share_left(figures, engine):.0%}"]


def _divergences(figures: Figures) -> list[str]:
    return [f"{figures['kl']['seamline']:.3g}", f"{figures['kl']['llama_cpp']:.3g}", f"{kl_ratio(figures):.3g}"]


def _spread(speeds: Sequence[float]) -> str:
    return rate(median(speeds)) + (f" ({rate(min(speeds))}–{rate(max(speeds))})" if len(speeds) > 1 else "")


def rate(speed: float) -> str:
    return f"{speed:.0f}" if speed >= 100 else f"{speed:.1f}"
