"""Time from a picture to the first token, against llama.cpp on the same files: `python -m benchmarks.images`."""

import argparse
import base64
import io
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import seamline

from . import llama_cpp
from .compare import positive
from .machine import cpu_name, usable_cores
from .processes import BenchmarkError
from .table import markdown_table

OURS, QUESTION = "Seamline", "What is in this picture?"
PEER_SETTINGS = {"on": 1, "off": 0}
"""Of flash attention. The faster counts."""


class Work(NamedTuple):
    model: Path
    projector: Path
    picture: Image.Image
    threads: int


class Timing(NamedTuple):
    seconds: float
    rows: int
    token: int


def picture(width: int, height: int) -> Image.Image:
    blobs = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)


def question(url: str) -> list[dict[str, Any]]:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}]


def seamline_timer(llm: seamline.LLM, work: Work) -> Callable[[], Timing]:
    """Its time includes decoding a PNG, which llama.cpp is spared."""
    rounds = itertools.count()

    def timed() -> Timing:
        changed, file = work.picture.copy(), io.BytesIO()
        changed.putpixel((0, 0), (next(rounds) % 256, 0, 0))  # or the rows would be cached
        changed.save(file, "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        start = perf_counter()
        reply = llm.chat(question(url), max_tokens=1, temperature=0)
        seconds = perf_counter() - start
        vision = llm._vision
        rows = sum(part.count for part in vision.layout_of(url) if not isinstance(part, str)) if vision else 0
        return Timing(seconds, rows, reply.tokens[0] if reply.tokens else -1)

    return timed


@contextmanager
def llama_cpp_timer(work: Work, prompt: str, flash_attention: int) -> Iterator[Callable[[], Timing]]:
    program = llama_cpp.own_program(Path(__file__).with_name("llama_images.cpp"), images=True)
    with TemporaryDirectory() as scratch, Path(scratch, "log").open("w+", errors="replace") as log:
        Path(scratch, "pixels").write_bytes(work.picture.tobytes())
        arguments = (work.model, work.projector, Path(scratch, "pixels"), *work.picture.size, work.threads)
        command = [*map(str, (program, *arguments, flash_attention))]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as peer:

            def answer() -> list[str]:
                if peer.stdout and (line := peer.stdout.readline()):
                    return line.split()
                log.seek(0)
                raise BenchmarkError(f"llama.cpp failed:\n{log.read()[-1000:]}")

            def timed() -> Timing:
                print(prompt.replace("\n", "\t"), file=peer.stdin, flush=True)
                seconds, rows, token = answer()
                return Timing(float(seconds), int(rows), int(token))

            answer()
            yield timed


def compare(work: Work, rounds: int, settings: Sequence[str] = tuple(PEER_SETTINGS)) -> list[str]:
    """A row of the table."""
    with ExitStack() as stack:
        options = {"mmproj": work.projector, "devices": "cpu", "threads": work.threads, "context": 4096}
        llm = stack.enter_context(seamline.load(work.model, **options))
        plain = llm.tokenizer.encode_chat([{"role": "user", "content": f"<__media__>{QUESTION}"}])
        prompt = llm.tokenizer.decode(plain)
        timers = {each: stack.enter_context(llama_cpp_timer(work, prompt, PEER_SETTINGS[each])) for each in settings}
        timers[OURS] = seamline_timer(llm, work)
        return [work.projector.name, *race(timers, rounds)]


def race(timers: Mapping[str, Callable[[], Timing]], rounds: int) -> list[str]:
    order, timings = list(timers), {name: list[Timing]() for name in timers}
    for _ in range(rounds):
        for name in order:
            timings[name].append(timers[name]())
        order.reverse()  # so that a steady drift favours nobody
    seconds = {name: median(each.seconds for each in taken) for name, taken in timings.items()}
    best = min(timers.keys() - {OURS}, key=seconds.__getitem__)
    ours, theirs = timings[OURS][0], timings[best][0]
    if ours.rows != theirs.rows:
        raise BenchmarkError(
            f"Seamline makes {ours.rows} tokens of the picture, and llama.cpp {theirs.rows}. Choose another --size."
        )
    times = (f"{seconds[name]:.2f}" for name in (OURS, best))
    same = "yes" if ours.token == theirs.token else "no"
    return [str(ours.rows), *times, best, same, f"{seconds[best] / seconds[OURS]:.2f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--files", nargs=2, type=Path, metavar=("MODEL", "MMPROJ"), help="in place of SmolVLM-256M")
    parser.add_argument("--types", nargs="+", default=["q8_0", "f16"], help="of SmolVLM's files")
    parser.add_argument("--size", nargs=2, type=positive, default=[1024, 768], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--flash-attention", nargs="+", choices=PEER_SETTINGS, default=list(PEER_SETTINGS))
    parser.add_argument("--rounds", type=positive, default=3, help="turns of each engine")
    parser.add_argument("-t", "--threads", type=positive, default=usable_cores(), help="threads of each engine")
    given = parser.parse_args(argv)
    try:
        files = [given.files] if given.files else map(llama_cpp.smolvlm_ggufs, given.types)
        works = [Work(model, projector, picture(*given.size), given.threads) for model, projector in files]
        rows = [compare(work, given.rounds, given.flash_attention) for work in works]
    except (BenchmarkError, seamline.SeamlineError) as error:
        sys.exit(str(error))
    print(f"{cpu_name()}; a picture of {given.size[0]} × {given.size[1]}, threads {given.threads}")
    print("Seconds to the first token: the medians of the rounds\n")
    header = ("Projector", "Image tokens", OURS, "llama.cpp", "Its flash attention", "Same token", "Ratio")
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
