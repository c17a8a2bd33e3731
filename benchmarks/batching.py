"""Total decode speed of several sequences, against llama-batched-bench: `python -m benchmarks.batching`.

Seamline serves real requests, with default sampling and text. The peer feeds random tokens and samples nothing. It
gets its best of flash attention on or off, with a unified cache or one for each sequence.
"""

import argparse
import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from time import perf_counter

import seamline
from seamline.engine.batching.generation import Caller, Event, Piece, Request
from seamline.engine.llm import batcher_of, sampling_for

from . import llama_cpp
from .compare import positive
from .machine import cpu_name, usable_cores
from .model_names import model_file
from .processes import BenchmarkError, run
from .table import markdown_table, median_and_range

OURS = "seamline"
PEER_SETTINGS = ("-fa on", "-fa off", "-fa on -kvu", "-fa off -kvu")
_ATTEMPTS = 10
"""The peer prints from a thread that it does not wait for, so a short run may lose its result."""


@dataclass(frozen=True)
class Workload:
    file: Path
    threads: int
    sequences: int
    prompt: int
    generate: int

    @property
    def context(self) -> int:
        return self.sequences * (self.prompt + self.generate)


def time_seamline(work: Workload) -> float:
    """From when every reply has its first token, as the peer's clock starts after its prompts."""
    with seamline.load(
        work.file, devices="cpu", threads=work.threads, parallel=work.sequences, context=work.context
    ) as llm:
        llm.generate_many([[0]] * work.sequences, max_tokens=2, ignore_eos=True)
        batcher, begun, ended = batcher_of(llm), set[int](), SimpleQueue[Event]()
        starts: list[tuple[int, float]] = []

        def hear(sequence: int, event: Event) -> None:
            if not isinstance(event, Piece):
                ended.put(event)
            elif not starts:
                begun.add(sequence)
                if len(begun) == work.sequences:
                    starts.append(
                        (batcher.counts().generated_tokens + 1, perf_counter())
                    )  # this token is not counted yet

        generations = []
        for seed in range(work.sequences):
            sampling = sampling_for(llm, {"max_tokens": work.generate + 1, "ignore_eos": True, "seed": seed})
            request = Request(random.Random(seed).choices(range(256), k=work.prompt), sampling)
            generations.append(batcher.prepare(request, partial(hear, seed), Caller()))
        batcher.start(generations)
        for _ in generations:
            if isinstance(outcome := batcher.receive(ended), Exception):
                raise BenchmarkError(f"A request failed: {outcome}")
        ((before, start),) = starts
        return (batcher.counts().generated_tokens - before) / (perf_counter() - start)


def time_llama_cpp(work: Workload, setting: str) -> float:
    sizes = {"-c": work.context, "-npp": work.prompt, "-ntg": work.generate, "-npl": work.sequences, "-t": work.threads}
    flags = [str(word) for pair in sizes.items() for word in pair] + setting.split()
    for _ in range(_ATTEMPTS):
        printed = run(llama_cpp.program("llama-batched-bench"), "-m", work.file, *flags, "--output-format", "jsonl")
        if lines := [line for line in printed.splitlines() if line.endswith("}")]:
            return float(json.loads(lines[-1])["speed_tg"])
    raise BenchmarkError(f"llama-batched-bench printed no result for {' '.join(flags)}. Run it by hand to see why.")


def compare(work: Workload, rounds: int) -> list[str]:
    """A row of the table."""
    speeds: dict[str, list[float]] = {contender: [] for contender in (OURS, *PEER_SETTINGS)}
    order = list(speeds)
    for number in range(rounds):
        print(f"{work.sequences} sequences: round {number + 1} of {rounds}", file=sys.stderr)
        for contender in order:
            speeds[contender].append(time_seamline(work) if contender == OURS else time_llama_cpp(work, contender))
        order.reverse()  # so that a steady drift favours nobody
    best = max(PEER_SETTINGS, key=lambda setting: median(speeds[setting]))
    spreads = [median_and_range(each) for each in (speeds[OURS], speeds[best])]
    return [str(work.sequences), *spreads, best, f"{median(speeds[OURS]) / median(speeds[best]):.2f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", nargs="?", default="llama-3.2-1b:Q4_K_M", help=model_file.__doc__)
    parser.add_argument("--sequences", type=positive, nargs="+", default=[4, 16], help="how many decode at once")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each engine and setting takes")
    parser.add_argument("-t", "--threads", type=positive, default=usable_cores(), help="threads of each engine")
    parser.add_argument("-p", "--prompt", type=positive, default=32, help="tokens of each prompt, which are not timed")
    parser.add_argument("-n", "--generate", type=positive, default=32, help="tokens that each sequence decodes")
    given = parser.parse_args(argv)
    try:
        file = model_file(given.file)
        works = [Workload(file, given.threads, count, given.prompt, given.generate) for count in given.sequences]
        rows = [compare(work, given.rounds) for work in works]
    except (BenchmarkError, seamline.SeamlineError) as error:
        sys.exit(str(error))
    print(f"{cpu_name()}; {file.stem}, threads {given.threads}, {given.generate} tokens after {given.prompt}")
    print("Tokens per second over all sequences: the median of the rounds (slowest to fastest)\n")
    print(markdown_table(("Sequences", "Seamline", "llama.cpp", "Its best setting", "Ratio"), rows))


if __name__ == "__main__":
    main()
