"""What a LoRA adapter on all of a model's matrices costs, here and in llama.cpp: `python -m benchmarks.lora`."""

import argparse
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGUFWriter

from seamline.formats import open_model

from .compare import positive
from .cpu.engines import LLAMA_CPP, OURS, Setup, Timer, llama_cpp_timers, seamline_timer
from .cpu.files import title
from .machine import cpu_name, usable_cores
from .model_names import model_file
from .processes import BenchmarkError
from .table import markdown_table

TARGET = 0.15
"""The share of decode's speed that rank 16 may cost."""
_SETTLE_SECONDS = 0.05


def write_adapter(
    model: Path, names: Iterable[str], rank: int, path: Path, seed: int = 0, spread: float = 0.02
) -> None:
    """A random one in f16, as llama.cpp's converter writes them."""
    file, rng = open_model(model), np.random.default_rng(seed)
    writer = GGUFWriter(path, file.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for name in names:
        *stack, rows, columns = file.tensors[name].type.bounds
        shapes = [(*stack, rank, columns), (*stack, rows, rank)]
        for part, shape in zip("ab", [(rows, rank), (columns, rank)] if "token_embd" in name else shapes, strict=True):
            writer.add_tensor(f"{name}.lora_{part}", rng.normal(0, spread, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def in_turns(pair: list[Timer], phase: str, rounds: int) -> tuple[float, float, float]:
    """The median speeds without and with the adapter, and the median share that it costs within a round."""
    speeds: list[list[float]] = [[], []]
    for number in range(rounds):
        for which in (1, 0) if number % 2 else (0, 1):
            time.sleep(_SETTLE_SECONDS)
            speeds[which].append(pair[which](phase))
    return median(speeds[0]), median(speeds[1]), median(1 - b / a for a, b in zip(*speeds, strict=True))


def compare(plain: Setup, adapter: Path, engine: str, rounds: int) -> dict[str, tuple[float, float, float]]:
    with ExitStack() as stack:
        setups = plain, replace(plain, lora=(adapter,))
        if engine == OURS:
            pair = [stack.enter_context(seamline_timer(each)) for each in setups]
        else:
            pair = [stack.enter_context(llama_cpp_timers(each, ["on"]))["on"] for each in setups]
        return {phase: in_turns(pair, phase, rounds) for phase in plain.tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default="llama-3.2-1b:Q4_K_M", help=model_file.__doc__)
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("-p", type=int, default=128, help="tokens of prefill")
    parser.add_argument("-n", type=positive, default=16, help="tokens of decode")
    parser.add_argument("-t", type=positive, default=usable_cores(), help="threads")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    given = parser.parse_args()
    try:
        plain = Setup(model_file(given.file), given.t, given.p, given.n)
        tensors = open_model(plain.file).tensors.items()
        names = [name for name, each in tensors if name.startswith("blk.") and len(each.type.shape) > 1]
        with TemporaryDirectory() as folder:
            write_adapter(plain.file, names, given.rank, adapter := Path(folder, "adapter.gguf"))
            engines = [OURS] if given.alone else [OURS, LLAMA_CPP]
            found = {engine: compare(plain, adapter, engine, given.rounds) for engine in engines}
    except BenchmarkError as error:
        sys.exit(str(error))
    rows = [
        [engine, f"{phase} of {plain.tokens[phase]}", f"{before:.1f}", f"{after:.1f}", f"{cost:.1%}"]
        for engine, phases in found.items()
        for phase, (before, after, cost) in phases.items()
    ]
    print(f"{cpu_name()}, {given.t} threads; {title(given.file)}; tokens a second\n")
    print(markdown_table(("Engine", "Phase", "Plain", f"Rank {given.rank}", "Cost"), rows))
    print(f"\nThe target for rank 16 is at most {TARGET:.0%} of decode.")
    raise SystemExit(given.rank <= 16 and found[OURS]["decode"][2] > TARGET)


if __name__ == "__main__":
    main()
