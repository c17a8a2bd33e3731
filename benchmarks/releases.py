"""This checkout against another, such as the last release: speed, cold start and compute buffers, in one run.

git worktree add /tmp/release/seamline COMMIT
python -m benchmarks.releases /tmp/release/seamline
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from .compare import positive
from .cpu.files import EIGHT_FILES, title
from .cpu.overhead_rows import seconds_to_first_output
from .cpu.worker import worker
from .machine import usable_cores
from .model_names import model_file
from .processes import BenchmarkError, run
from .table import markdown_table

_SETTLE_SECONDS = 0.05
_TIMER = """
import sys
from pathlib import Path
from seamline.benchmarks.cpu.engines import Setup, seamline_timer
with seamline_timer(Setup(Path(sys.argv[1]), *map(int, sys.argv[2:]))) as timer:
    print("answer ready", flush=True)
    for phase in sys.stdin:
        print("answer", timer(phase.strip()), flush=True)
"""
Variables = Mapping[str, str]


def main() -> None:
    arguments = _parser().parse_args()
    if not (arguments.other / "__init__.py").is_file():
        sys.exit(f"{arguments.other} is no checkout of Seamline. Make one with `git worktree add`.")
    try:
        with TemporaryDirectory() as ours, TemporaryDirectory() as theirs:
            sides = [_importing(Path(__file__).parents[1], ours), _importing(arguments.other, theirs)]
            rows = [[title(name), *_compared(model_file(name), sides, arguments)] for name in arguments.files]
    except BenchmarkError as error:
        sys.exit(str(error))
    print(markdown_table(["File", "Prefill", "Decode", "Cold start", "Compute buffer, bytes"], rows))


def _importing(checkout: Path, folder: str) -> Variables:
    """A checkout's folder may have any name."""
    (Path(folder) / "seamline").symlink_to(checkout.resolve(), target_is_directory=True)
    return {"PYTHONPATH": folder, "PYTHONSAFEPATH": "1"}


def _compared(file: Path, sides: list[Variables], arguments: argparse.Namespace) -> list[str]:
    figures = {name: [list[float](), list[float]()] for name in ("prefill", "decode", "start")}
    with ExitStack() as stack:
        command = (sys.executable, "-c", _TIMER, file, arguments.threads, arguments.prompt, arguments.generate)
        timers = [stack.enter_context(worker("Seamline", *command, environment=side)) for side in sides]
        for phase in ("prefill", "decode"):
            for side in _turns(arguments.rounds):
                time.sleep(_SETTLE_SECONDS)
                figures[phase][side].append(float(timers[side](phase)))
    for side in _turns(arguments.start_rounds):
        with TemporaryDirectory() as kernels, patch.dict(os.environ, sides[side]):
            figures["start"][side].append(
                seconds_to_first_output(file, arguments.threads, kernels, "--raw", "-c", "4096")
            )
    cells = [
        *(_ratio(*each) for each in figures.values()),
        " / ".join(_compute(file, side, arguments) for side in sides),
    ]
    print(file.name, *cells, sep="; ", file=sys.stderr)
    return cells


def _turns(rounds: int) -> Iterator[int]:
    """Each side goes first in every other round."""
    return (side ^ number % 2 for number in range(rounds) for side in (0, 1))


def _ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of the ratios within each round, which the machine's drift touches least."""
    ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
    return f"{median(ours):.4g} / {median(theirs):.4g} = **{ratio:.2f}**"


def _compute(file: Path, side: Variables, arguments: argparse.Namespace) -> str:
    flags = ("--json", "--devices", "cpu", "-t", arguments.threads, "-c", 4096)
    with patch.dict(os.environ, side):
        plan = json.loads(run(sys.executable, "-m", "seamline", "plan", file, *flags))
    return f"{plan['devices'][0]['compute']:,}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.releases", description=__doc__)
    add = parser.add_argument
    add("other", type=Path, help="the other checkout")
    add("--files", nargs="+", default=list(EIGHT_FILES), metavar="FILE", help=model_file.__doc__)
    add("--rounds", type=positive, default=7, help="turns of each, in each phase")
    add("--start-rounds", type=positive, default=3, help="starts of each, with no compiled kernels")
    add("-t", "--threads", type=positive, default=usable_cores())
    add("-p", "--prompt", type=positive, default=512, help="tokens of prefill")
    add("-n", "--generate", type=positive, default=32, help="tokens of decode")
    return parser


if __name__ == "__main__":
    main()
