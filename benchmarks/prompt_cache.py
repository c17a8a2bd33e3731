"""What a prompt cache on disk gains after a restart, and costs in decode: `python -m benchmarks.prompt_cache`."""

import argparse
import os
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from queue import SimpleQueue
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import seamline
from seamline.engine.batching.generation import Event, Piece, Request
from seamline.engine.llm import batcher_of, sampling_for

from .compare import positive
from .machine import cpu_name, usable_cores
from .processes import BenchmarkError
from .shapes import shape_gguf
from .table import markdown_table

_COMPARED_TOKENS, _SHORT_PROMPT = 16, 8


class Start(NamedTuple):
    load_seconds: float
    first_token_seconds: float
    cached_tokens: int
    reply: list[object]
    """Its tokens with their log-probabilities, in which a changed bit of the cache would show."""


def random_prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(256), k=length)


def start_and_ask(model: Path, prompt: list[int], options: dict[str, Any]) -> Start:
    started, events = time.perf_counter(), SimpleQueue[Event]()
    with seamline.load(model, **options) as llm:
        sampling = sampling_for(llm, {"max_tokens": _COMPARED_TOKENS, "temperature": 0, "ignore_eos": True})
        loaded = time.perf_counter()
        batcher_of(llm).submit(Request(prompt, sampling, top_logprobs=5), events.put)
        event, seconds, reply = events.get(), time.perf_counter() - loaded, list[object]()
        while isinstance(event, Piece):
            reply += event.logprobs
            event = events.get()
        if isinstance(event, Exception):
            raise event
        return Start(loaded - started, seconds, event.cached_tokens, reply)


def drop_from_memory(folder: str) -> None:
    """So that the disk is read, and not the system's copy of it. Only some systems can."""
    for path in Path(folder).iterdir() if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart_rows(model: Path, length: int, options: dict[str, Any], folder: str) -> list[list[str]]:
    """Each start is a process of its own."""
    options, starts = {**options, "context": length + _COMPARED_TOKENS, "prompt_cache": folder}, []
    for _ in range(2):
        drop_from_memory(folder)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            starts.append(process.submit(start_and_ask, model, random_prompt(length, 0), options).result())
    cold, warm = starts
    if warm.reply != cold.reply or not warm.cached_tokens:
        raise BenchmarkError("The restart changed the reply, or reused nothing. That is a fault of Seamline's.")
    times = {
        f"First token after {length:,}, of which {warm.cached_tokens:,} cached (s)": [
            each.first_token_seconds for each in starts
        ],
        "The same with the load (s)": [each.load_seconds + each.first_token_seconds for each in starts],
    }
    return [[name, f"{slow:.2f}", f"{quick:.2f}", f"{slow / quick:.0f}"] for name, (slow, quick) in times.items()]


def decode_speed(llm: seamline.LLM, prompt: list[int], tokens: int) -> float:
    """From the first token until all that the reply leaves is written."""
    batcher, events = batcher_of(llm), SimpleQueue[Event]()
    sampling = sampling_for(llm, {"max_tokens": tokens + 1, "temperature": 0, "ignore_eos": True})
    batcher.submit(Request(prompt, sampling), events.put)
    times = [time.perf_counter() for _ in iter(lambda: isinstance(events.get(), Piece), False)]
    batcher.alone(lambda session: session.writer.flush() if session.writer else None)
    return tokens / (time.perf_counter() - times[0])


def decode_row(model: Path, tokens: int, rounds: int, options: dict[str, Any], folder: str) -> list[str]:
    """Each round has a new prompt, so all of its pages are written."""
    options = {**options, "context": 256 + tokens}
    with seamline.load(model, **options) as plain, seamline.load(model, prompt_cache=folder, **options) as writing:
        speeds: dict[seamline.LLM, list[float]] = {plain: [], writing: []}
        for seed in range(rounds):
            for llm in [plain, writing][:: (-1) ** seed]:  # so that a steady drift favours nobody
                speeds[llm].append(decode_speed(llm, random_prompt(_SHORT_PROMPT, seed + 1), tokens))
    low, ratio, high = quantiles(ours / theirs for ours, theirs in zip(speeds[writing], speeds[plain], strict=True))
    medians = (f"{median(each):.1f}" for each in speeds.values())
    return [f"Decode of {tokens} (tokens/s)", *medians, f"{ratio:.3f} ({low:.3f} to {high:.3f})"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, help="by default Llama-3.2-1B's shape in Q4_K_M")
    parser.add_argument("-p", "--prompt", type=int, default=8000, help="its tokens; 0 leaves the restart out")
    parser.add_argument("-n", "--generate", type=int, default=64, help="a round's tokens; 0 leaves decode out")
    parser.add_argument("--rounds", type=positive, default=20, help="of decode; at least 2")
    parser.add_argument("-t", "--threads", type=positive, default=usable_cores(), help="threads of the model")
    parser.add_argument("--disk", default=".", help="a folder on the disk to be measured")
    given = parser.parse_args(argv)
    options, rows = {"devices": "cpu", "threads": given.threads}, []
    try:
        model = given.model or shape_gguf("llama-3.2-1b", "Q4_K_M")
        with TemporaryDirectory(dir=given.disk) as folder:
            if given.prompt > 0:
                rows += restart_rows(model, given.prompt, options, folder)
            if given.generate > 0:
                rows.append(decode_row(model, given.generate, max(given.rounds, 2), options, folder))
    except (BenchmarkError, seamline.SeamlineError) as error:
        sys.exit(str(error))
    print(f"{cpu_name()}; {model.name}, threads {given.threads}")
    print("Decode's ratio is the median of those within a round, with their quartiles\n")
    print(markdown_table(("Work", "Without", "With", "Ratio"), rows))


if __name__ == "__main__":
    main()
