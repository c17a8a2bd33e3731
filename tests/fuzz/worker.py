"""Tries mutated models one after another, under caps, and prints a line of JSON before and after each."""

import faulthandler
import json
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random

from mutations import mutate

import seamline
from seamline.engine.loading import describe
from seamline.engine.weights.conversion import write_model
from seamline.options import Options

PROCESSOR_SECONDS, WALL_SECONDS = 30, 600
RESIDENT_BYTES = 768 << 20
ADDRESS_BYTES = 4 << 30
"""It keeps the machine safe. Running into it counts as a fault, even if a SeamlineError reports it."""
TEXT = "the sky é"


def use(model: Path, rng: Random, scratch: Path) -> str:
    """How far the model got."""
    stage = "refused at load"
    try:
        if rng.random() < 0.1:
            with suppress(seamline.SeamlineError):
                write_model(describe(model, Options(threads=1), download=False), scratch / "out.gguf", "q8_0")
        # Given a context, most cases share their kernels. Without one, the file's own length is planned for.
        context = rng.choice((64, 64, 64, None))
        with seamline.load(model, devices="cpu@64MiB", threads=1, batch=32, context=context) as llm:
            stage = "refused while running"
            llm.logits([1, 2, 300])
            llm.tokenizer.decode(llm.generate(TEXT, max_tokens=2, seed=0).tokens)
            llm.chat([{"role": "user", "content": TEXT}], max_tokens=2, seed=0)
    except seamline.SeamlineError as error:
        if isinstance(error.__context__, MemoryError):
            raise
        return stage
    return "ran"


def main(seeds: Path, cases: range) -> None:
    warnings.simplefilter("ignore", seamline.SeamlineWarning)
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's complaints of overflow would reach the user
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_BYTES, ADDRESS_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for case in cases:
        rng = Random(case)
        seed = rng.choice(sorted(seeds.iterdir()))
        with tempfile.TemporaryDirectory(dir=seeds.parent) as scratch:
            model, changes = mutate(rng, seed, Path(scratch))
            print(json.dumps({"case": case, "seed": seed.name, "changes": changes}), flush=True)
            signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
            faulthandler.dump_traceback_later(WALL_SECONDS, exit=True)
            try:
                result = {"outcome": use(model, rng, Path(scratch))}
            except BaseException:  # Rust's panics are no Exception
                result = {"outcome": "fault", "detail": traceback.format_exc(-4)}
        if (peak := _peak_resident_bytes()) > RESIDENT_BYTES:
            sys.exit(f"{peak:,} bytes were resident")
        print(json.dumps(result), flush=True)


def _peak_resident_bytes() -> int:
    """`getrusage` would count what the parent held when it started this process."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


if __name__ == "__main__":
    main(Path(sys.argv[1]), range(*map(int, sys.argv[2:])))
