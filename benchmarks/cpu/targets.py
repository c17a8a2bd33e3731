"""The targets, and whether the figures meet them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import truediv
from statistics import geometric_mean, median

from .contest import Figures
from .engines import LLAMA_CPP, OURS
from .files import EIGHT_FILES, title
from .further_peers import IK, MISTRAL_RS
from .results import Results
from .speed_rows import DEPTH, HYBRID_DEPTH, LONG_DEPTH

MiB = 1 << 20
_NOT_TINY = 5 * 10**8
Row = Mapping[str, Figures]


@dataclass(frozen=True)
class Verdict:
    work: str
    target: str
    measured: str = ""
    met: bool | None = None
    """None if nothing was measured."""


def ratio(figures: Figures, phase: str, peer: str = LLAMA_CPP) -> float:
    return float(median(figures[phase][OURS]) / median(figures[phase][peer]))


def share_of_bandwidth(figures: Figures) -> float:
    return float(median(figures["decode"][OURS]) * figures["bytes_per_token"] / median(figures["read_bandwidth"]))


def share_of_scans(figures: Figures) -> float:
    return float(sum(figures["shares"].get(op, 0) for op in ("recur", "convolve")))


def share_left(figures: Figures, engine: str = OURS) -> float:
    """Of an engine's speed, beside a busy process."""
    return float(median(figures["busy"]["decode"][engine]) / median(figures["quiet"]["decode"][engine]))


def over_one(count: str, figures: Figures) -> float:
    return float(median(map(truediv, figures["seconds"][count], figures["seconds"]["1"])))


def over_limit(count: str, figures: Figures) -> float:
    return float(median(map(truediv, figures["seconds"][count], figures["limits"][count])))


def later_than_llama_cpp(figures: Figures) -> float:
    return _median_of("warm", figures) - _median_of(LLAMA_CPP, figures)


def mebibytes_beyond_plan(figures: Figures) -> float:
    return float(figures["peak"] - figures["planned"]) / MiB


def kl_ratio(figures: Figures) -> float:
    return float(figures["kl"]["seamline"] / figures["kl"]["llama_cpp"])


def verdicts(results: Results) -> list[Verdict]:
    groups = (_native, _held_to_avx2, _types, _limits, _depth, _families, _overheads, _accuracy)
    return [verdict for group in groups for verdict in group(results)]


def _native(results: Results) -> Iterator[Verdict]:
    row = results.row("speed")
    yield from _speed(row, results.machine.has_vnni)
    yield _ahead(f"{_prefill_of(row)} against {MISTRAL_RS}, every file that it runs", row, "prefill", MISTRAL_RS)


def _held_to_avx2(results: Results) -> Iterator[Verdict]:
    row = results.row("avx2")
    for verdict in _speed(row, has_vnni=False) if row else ():
        yield replace(verdict, work=f"On AVX2: {verdict.work}")


def _speed(row: Row, has_vnni: bool) -> Iterator[Verdict]:
    mean, least = (2.5, 1.3) if has_vnni else (1.5, 1.1)
    prefill = _prefill_of(row)
    yield _on_average(f"{prefill}, geometric mean", row, "prefill", mean)
    yield _at_least(f"{prefill}, every file", row, lambda own: ratio(own, "prefill"), least, "{:.2f}×")
    against, least = _run_by(IK, row), 1.9 if has_vnni else 1.6
    yield _on_average(f"{prefill} against {IK}, geometric mean", against, "prefill", least, IK)
    yield _on_average("Decode, geometric mean", row, "decode", 1.25)
    yield _at_least("Decode, every file", row, lambda own: ratio(own, "decode"), 1.05, "{:.2f}×")
    for is_large, which, share in ((True, "from 0.6B up", 0.9), (False, "below that", 0.8)):
        files = {file: own for file, own in row.items() if (own["parameters"] >= _NOT_TINY) == is_large}
        yield _at_least(f"Decode's share of the read bandwidth, {which}", files, share_of_bandwidth, share, "{:.0%}")


def _types(results: Results) -> Iterator[Verdict]:
    row = results.row("types")
    for phase in ("prefill", "decode"):
        yield _at_least(f"Each type's {phase}", row, partial(ratio, phase=phase), 1.3, "{:.2f}×")
        yield _ahead(f"Each type's {phase} against {IK}", row, phase, IK)


def _limits(results: Results) -> Iterator[Verdict]:
    row = results.row("steps")
    for count, most in (("4", 1.2), ("8", 1.5)) if results.machine.has_vnni else ():
        yield _at_most(f"A step of {count} tokens over a step of one", row, partial(over_one, count), most, "{:.2f}×")
    work = "A step of up to 32 tokens over the slower of the two limits"
    yield _at_most(work, row, lambda own: max(over_limit(count, own) for count in own["limits"]), 1.25, "{:.2f}×")
    for name, share in (("dense", 0.85), ("experts", 0.75)):
        work = f"Prefill's share of the int8 limit, {name}"
        yield _at_least(work, results.row(name), partial(_median_of, "share"), share, "{:.0%}")


def _depth(results: Results) -> Iterator[Verdict]:
    for (name, usual, least), cache_type in product((("depth", DEPTH, 1.5), ("long", LONG_DEPTH, 2)), ("f16", "q8_0")):
        row = results.row(f"{name}-{cache_type}")
        for phase in ("prefill", "decode"):
            work = f"{phase.capitalize()} at depth {_values(row, lambda own: own['depth'], usual)}, {cache_type} cache"
            yield _at_least(work, row, partial(ratio, phase=phase), least, "{:.2f}×")


def _families(results: Results) -> Iterator[Verdict]:
    for phase, least in (("prefill", 1.8), ("decode", 1.4)):
        work = f"Other families' {phase}"
        yield _at_least(work, results.row("families"), partial(ratio, phase=phase), least, "{:.2f}×")
    row, deep = results.row("hybrid"), results.row("hybrid-depth")
    for own, where in ((row, ""), (deep, f" at depth {_values(deep, lambda own: own['depth'], HYBRID_DEPTH)}")):
        for phase, least in (("prefill", 2), ("decode", 1.4)):
            yield _at_least(f"Hybrids' {phase}{where}", own, partial(ratio, phase=phase), least, "{:.2f}×")
    yield _at_most("The recurrence's and convolution's share of prefill", row, share_of_scans, 0.2, "{:.0%}")


def _overheads(results: Results) -> Iterator[Verdict]:
    work = "Decode beside a busy process, of our undisturbed speed"
    yield _at_least(work, results.row("busy"), share_left, 0.4, "{:.0%}")
    row = results.row("start")
    yield _at_most("Process start to first token, beyond llama.cpp's", row, later_than_llama_cpp, 0.4, "{:.2f} s")
    yield _at_most("The same in all, with no compiled kernels", row, partial(_median_of, "cold"), 10, "{:.2f} s")
    yield _at_most("Peak memory beyond the plan", results.row("memory"), mebibytes_beyond_plan, 250, "{:.0f} MiB")
    work = "Python's share of a decode step, with default sampling"
    yield _at_most(work, results.row("python"), partial(_median_of, "share"), 0.05, "{:.1%}")


def _accuracy(results: Results) -> Iterator[Verdict]:
    yield _at_most("KL from an exact run, over llama.cpp's", results.row("kl"), kl_ratio, 1.25, "{:.3g}×")
    yield _at_most("The same with `--precision high`", results.row("high"), kl_ratio, 0.1, "{:.2g}×")
    yield _ahead("Decode with `--precision high`", results.row("high"), "decode", LLAMA_CPP)


def _on_average(work: str, row: Row, phase: str, least: float, peer: str = LLAMA_CPP) -> Verdict:
    target = f"at least {least:.2f}×"
    if not row:
        return Verdict(work, target)
    mean = geometric_mean(ratio(own, phase, peer) for own in row.values())
    whole = row.keys() == EIGHT_FILES.keys()
    return Verdict(work, target, f"{mean:.2f}× ({_count(row)}{'' if whole else ', not the usual 8'})", mean >= least)


def _at_least(work: str, row: Row, figure: Callable[[Figures], float], least: float, form: str) -> Verdict:
    return _judge(work, f"at least {form.format(least)}", row, figure, min, lambda worst: worst >= least, form)


def _at_most(work: str, row: Row, figure: Callable[[Figures], float], most: float, form: str) -> Verdict:
    return _judge(work, f"at most {form.format(most)}", row, figure, max, lambda worst: worst <= most, form)


def _ahead(work: str, row: Row, phase: str, peer: str) -> Verdict:
    figure = partial(ratio, phase=phase, peer=peer)
    return _judge(work, "above 1×", _run_by(peer, row), figure, min, lambda worst: worst > 1, "{:.2f}×")


def _run_by(peer: str, row: Row) -> Row:
    return {file: own for file, own in row.items() if peer in own["decode"]}


def _judge(
    work: str,
    target: str,
    row: Row,
    figure: Callable[[Figures], float],
    worst_of: Callable[[list[tuple[float, str]]], tuple[float, str]],
    holds: Callable[[float], bool],
    form: str,
) -> Verdict:
    """The worst file decides."""
    if not row:
        return Verdict(work, target)
    worst, file = worst_of([(figure(own), file) for file, own in row.items()])
    among = f", the worst of {len(row)}" if len(row) > 1 else ""
    return Verdict(work, target, f"{form.format(worst)} ({title(file)}{among})", holds(worst))


def _median_of(key: str, figures: Figures) -> float:
    return float(median(figures[key]))


def _count(row: Row) -> str:
    return f"{len(row)} file{'s' * (len(row) > 1)}"


def _prefill_of(row: Row) -> str:
    return f"Prefill of {_values(row, lambda own: own['tokens']['prefill'], 512)}"


def _values(row: Row, setting: Callable[[Figures], int], usual: int) -> str:
    """A run with other sizes must not pass for the usual one."""
    return " or ".join(map(str, sorted({setting(own) for own in row.values()} or {usual})))
