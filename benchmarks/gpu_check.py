"""Check the cuda back end on a real card, then time and tune it. See docs/gpu-check.md.

python -m benchmarks.gpu_check --pack    # where there is a network: fetch what an offline machine lacks
python -m benchmarks.gpu_check           # where there is a card; run it again to go on
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

# Until the bundle is opened, only the standard library can be counted on.
from .gpu import bundle
from .gpu.stages import STAGES
from .processes import BenchmarkError


def _seconds(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError("it must be 0 or more")
    return float(text)


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"only these, of: {', '.join(STAGES)}")
    add("--seconds", type=_seconds, default=540, help="when this call stops (default: 540; inf for never)")
    add("--test-seconds", type=_seconds, default=270, help="how much of that may go to tests (default: 270)")
    add("--out", type=Path, help="the folder of results (default: gpu-results, or gpu-rehearsal)")
    add("--retry", action="store_true", help="run what failed in these stages again")
    add("--again", action="store_true", help="run all of these stages again")
    add("--llama-bench", type=Path, help="llama.cpp's program, built with CUDA, to time instead of building one")
    add("--rehearse", action="store_true", help="without a card: Triton's interpreter, tiny shapes and a few cases")
    add("--pack", action="store_true", help=f"fill {bundle.FOLDER.name}/ for an offline machine, and run nothing")
    add("--python-version", default="3.12", help="that machine's, for --pack (default: 3.12)")
    options = parser.parse_intermixed_args(argv)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. Choose among: {', '.join(STAGES)}")
    if options.llama_bench and not (options.llama_bench.is_file() and os.access(options.llama_bench, os.X_OK)):
        parser.error(f"--llama-bench: {options.llama_bench} is not a program")
    return options


def _run(options: argparse.Namespace) -> bool:
    from .gpu.driver import check
    from .gpu.setting import Setting

    out = options.out or bundle.ROOT / ("gpu-rehearsal" if options.rehearse else "gpu-results")
    setting = Setting(out.absolute(), options.rehearse, options.llama_bench and options.llama_bench.absolute())
    stages = [stage for name, stage in STAGES.items() if name in (options.stages or STAGES)]
    return check(setting, stages, options.seconds, options.test_seconds, retry=options.retry, again=options.again)


def main(argv: Sequence[str] | None = None) -> None:
    options = _options(argv)
    try:
        if options.pack:
            with bundle.opened():
                size = bundle.pack(options.python_version)
            print(f"Packed {size / 2**20:.1f} MiB in {bundle.FOLDER}. Take it along with the checkout.")
            return
        if os.environ.get("TRITON_INTERPRET") and not options.rehearse:
            raise BenchmarkError("TRITON_INTERPRET is set, and this is a check of a real card. Unset it.")
        with bundle.opened():
            passed = _run(options)
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. Run it again to go on.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped too
    main()
