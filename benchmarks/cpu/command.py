"""Measures Seamline's CPU targets and prints the table. docs/benchmarks.md gives the method.

Figures are saved after each file of each row. A later run with the same --json measures only what is missing.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from seamline.errors import SeamlineError

from .. import ik_llama_cpp
from ..compare import positive
from ..machine import usable_cores
from ..model_names import model_file
from ..peer_cache import cache_root, whole_or_absent
from ..processes import BenchmarkError
from . import limit_rows, overhead_rows, speed_rows
from .chart import chart
from .contest import Figures
from .files import (
    EACH_TYPE,
    EIGHT_FILES,
    FAMILIES,
    GRANITE,
    HYBRIDS,
    LLAMA_1B,
    LLAMA_8B,
    ONE_LAYER,
    SMALL_EXPERTS,
    SMOLLM2_Q4_K_M,
    SMOLLM2_Q8_0,
    title,
)
from .further_peers import FURTHER_PEERS, IK, PREPARATIONS
from .markdown import markdown
from .results import Machine, Results
from .speed_rows import Settings


class Row(NamedTuple):
    measure: Callable[[Path, Settings], Figures]
    files: Sequence[str]


_SMALL_AND_MIDDLING = (SMOLLM2_Q8_0, LLAMA_1B)
_AT_LENGTH = partial(speed_rows.at_depth, usual_depth=speed_rows.LONG_DEPTH)
ROWS = {
    "speed": Row(speed_rows.speed, list(EIGHT_FILES)),
    "types": Row(speed_rows.of_a_type, list(EACH_TYPE)),
    "families": Row(speed_rows.alone_with_llama_cpp, list(FAMILIES)),
    "depth-f16": Row(partial(speed_rows.at_depth, cache_type="f16"), _SMALL_AND_MIDDLING),
    "depth-q8_0": Row(partial(speed_rows.at_depth, cache_type="q8_0"), _SMALL_AND_MIDDLING),
    "long-f16": Row(_AT_LENGTH, [ONE_LAYER]),
    "long-q8_0": Row(partial(_AT_LENGTH, cache_type="q8_0"), [ONE_LAYER]),
    "hybrid": Row(speed_rows.hybrid, list(HYBRIDS)),
    "hybrid-depth": Row(partial(speed_rows.at_depth, usual_depth=speed_rows.HYBRID_DEPTH), list(HYBRIDS)),
    "steps": Row(limit_rows.step_sizes, [LLAMA_1B]),
    "dense": Row(limit_rows.share_of_int8, ["llama-3.2-1b:Q8_0", LLAMA_1B]),
    "experts": Row(limit_rows.share_of_int8, [GRANITE, SMALL_EXPERTS]),
    "busy": Row(speed_rows.beside_a_busy_process, _SMALL_AND_MIDDLING),
    "start": Row(overhead_rows.first_token, [SMOLLM2_Q8_0, LLAMA_1B, LLAMA_8B]),
    "memory": Row(overhead_rows.peak_memory, list(EIGHT_FILES)),
    "python": Row(overhead_rows.pythons_share, [SMOLLM2_Q8_0]),
    "kl": Row(speed_rows.divergence, [SMOLLM2_Q8_0, SMOLLM2_Q4_K_M]),
    "high": Row(speed_rows.high_precision, [SMOLLM2_Q8_0, SMOLLM2_Q4_K_M]),
    "avx2": Row(speed_rows.avx2, list(EIGHT_FILES)),
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        results = _measured(arguments)
        print(markdown(results))
        if arguments.chart:
            with whole_or_absent(arguments.chart) as draft:
                draft.write_text(chart(results), "utf-8")
    except (BenchmarkError, SeamlineError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(f"Stopped. The same command goes on from what {arguments.json} holds.")


def _measured(arguments: argparse.Namespace) -> Results:
    machine, path = Machine.here(arguments.threads), arguments.json
    results = Results.read(path) if path.exists() or not arguments.rows else Results(machine)
    # With no wider set than AVX2, that row would only repeat the native one, or could not run.
    rows = [row for row in arguments.rows if row != "avx2" or machine.isa.startswith(("avx512", "avxvnni"))]
    wanted = [(row, name) for row in rows for name in arguments.files or ROWS[row].files]
    missing = [(row, name) for row, name in wanted if arguments.redo or name not in results.row(row)]
    if not missing:
        return results
    if results.machine != machine:
        raise BenchmarkError(f"{path} is from {results.machine}, and this is {machine}. Name another file with --json.")
    files = {name: model_file(name) for _, name in missing}
    results.write(path)  # a path that cannot be written should not cost a measurement
    _prepare(arguments.peers, {row for row, _ in missing})
    settings = Settings(**{name: getattr(arguments, name) for name in Settings.__dataclass_fields__})
    for row, name in missing:
        start = time.perf_counter()
        results.rows.setdefault(row, {})[name] = ROWS[row].measure(files[name], settings)
        results.write(path)
        print(f"{row}, {title(name)}: measured in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return results


def _prepare(peers: Sequence[str], rows: set[str]) -> None:
    """Beforehand, so that a peer that cannot be built is not taken for one that cannot run a file."""
    for peer in peers:
        try:
            if rows & {"speed", "types"}:
                PREPARATIONS[peer]()
            if "avx2" in rows and peer == IK:
                ik_llama_cpp.llama_bench(avx2_only=True)
        except BenchmarkError as error:
            raise BenchmarkError(f"{error}\n{peer} cannot be set up here. Leave it out of --peers.") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cpu", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, peers, flash = parser.add_argument, list(FURTHER_PEERS), Settings.flash_attention
    add("--rows", nargs="*", choices=ROWS, default=list(ROWS), help="with none, only print what is saved")
    add("--files", nargs="+", metavar="FILE", help=f"instead of each row's own. {model_file.__doc__}")
    add("--peers", nargs="*", choices=peers, default=peers, help="further peers in `speed`, `types` and `avx2`")
    add("--rounds", type=positive, default=Settings.rounds, help="turns of Seamline and of llama.cpp")
    add("--peer-rounds", type=positive, default=Settings.peer_rounds, help="how many of those the further peers join")
    add("--flash-attention", nargs="+", choices=flash, default=flash, help="llama.cpp's settings to try")
    add("-t", "--threads", type=positive, default=usable_cores(), help="threads of each engine")
    add("-p", "--prompt", type=positive, default=Settings.prompt, help="tokens of prefill")
    add("-n", "--generate", type=positive, default=Settings.generate, help="tokens of decode")
    add("-d", "--depth", type=positive, help="tokens in the cache, instead of each row's own depth")
    add("--json", type=Path, default=cache_root() / "cpu-figures.json", metavar="FILE", help="where figures are kept")
    add("--redo", action="store_true", help="measure the chosen rows and files even if they are saved")
    add("--chart", type=Path, metavar="FILE", help="draw the row `speed` as an SVG")
    return parser
