"""Total decode speed through `seamline serve`, streaming, against the same requests in one process."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx

import seamline

from .machine import cpu_name, usable_cores
from .model_names import model_file
from .processes import BenchmarkError
from .table import markdown_table, median_and_range


@contextmanager
def server_url(file: Path, options: dict[str, Any]) -> Iterator[str]:
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    command = [sys.executable, "-m", "seamline", "serve", str(file), "--port", "0", "--api-key", "bench", *flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = ""
            for line in server.stderr or ():
                if found := re.match(r"Serving .* at (\S+)$", line):
                    yield found[1]
                    return
            raise BenchmarkError(f"The server did not start: {line}")
        finally:
            server.terminate()


async def stream_all(client: httpx.AsyncClient, prompts: list[list[int]], sampling: dict[str, Any]) -> list[str]:
    async def stream(prompt: list[int]) -> str:
        async with client.stream("POST", "completions", json={"prompt": prompt, "stream": True, **sampling}) as reply:
            events = [line[6:] async for line in reply.raise_for_status().aiter_lines() if line.startswith("data: {")]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    return await asyncio.gather(*map(stream, prompts))


def measure(file: Path, sequences: int, generate: int, rounds: int, threads: int) -> tuple[list[float], list[float]]:
    """Tokens per second of each round, in process and through HTTP. Prompts are one token, so every step decodes."""
    options = {"devices": "cpu", "parallel": sequences, "context": sequences * (generate + 64), "threads": threads}
    options["draft"] = "none"  # the server would guess, and the other side would not
    with seamline.load(file, **options) as llm, server_url(file, options) as url, asyncio.Runner() as runner:
        # Random weights would choose padding, which has no text and so costs the server nothing to send.
        letters = [llm.tokenizer.encode(letter)[-1] for letter in "abcdefghijklmnopqrstuvwxyz"]
        prompts = [[letters[index % len(letters)]] for index in range(sequences)]
        key = {"Authorization": "Bearer bench"}
        client = httpx.AsyncClient(base_url=url, headers=key, timeout=None, trust_env=False)

        def in_process(sampling: dict[str, Any]) -> list[str]:
            return [reply.text for reply in llm.generate_many(prompts, **sampling)]

        def through_http(sampling: dict[str, Any]) -> list[str]:
            return runner.run(stream_all(client, prompts, sampling))

        speeds: dict[Any, list[float]] = {in_process: [], through_http: []}
        order = list(speeds)
        for seed, tokens in enumerate([2, *[generate] * rounds]):  # the first is a warm-up
            sampling = {"max_tokens": tokens, "seed": seed, "logit_bias": dict.fromkeys(letters, 100)}
            texts = []
            for contender in order:
                start = time.perf_counter()
                texts.append(contender(sampling))
                speeds[contender].append(sequences * tokens / (time.perf_counter() - start))
            if texts[0] != texts[1] or min(map(len, texts[0])) < tokens:
                raise BenchmarkError("The two did not write the same text for every token, so they cannot be compared.")
            order.reverse()  # so that a steady drift favours nobody
        runner.run(client.aclose())
    return speeds[in_process][1:], speeds[through_http][1:]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", nargs="?", default="llama-3.2-1b:Q4_K_M", help=model_file.__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[4, 16], help="requests at once")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("-n", "--generate", type=int, default=64, help="tokens of each reply")
    parser.add_argument("-t", "--threads", type=int, default=usable_cores(), help="threads of each side")
    given = parser.parse_args(argv)
    if min(*given.sequences, given.rounds, given.generate, given.threads) < 1:
        parser.error("every number must be 1 or more")
    rows = []
    try:
        file = model_file(given.file)
        for sequences in given.sequences:
            inside, served = measure(file, sequences, given.generate, given.rounds, given.threads)
            spreads = [median_and_range(each) for each in (inside, served)]
            rows.append((file.stem, str(sequences), *spreads, f"{median(served) / median(inside):.2f}"))
    except (BenchmarkError, seamline.SeamlineError) as error:
        sys.exit(str(error))
    print(f"{cpu_name()}; threads {given.threads}, {given.generate} tokens each; the client shares the cores")
    print("Tokens per second of all sequences: the median of the rounds (slowest to fastest)\n")
    print(markdown_table(("File", "Sequences", "In process", "Through HTTP", "Ratio"), rows))


if __name__ == "__main__":
    main()
