"""The rows of what is not arithmetic: start-up, memory and Python's share. Each gives one file's figures."""

import json
import os
import subprocess
import sys
import time
from compileall import compile_dir, compile_file
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import seamline
from seamline.backends.cpu.kernel_cache import CACHE_VARIABLE
from seamline.backends.cpu.pool import ThreadPool

from ..processes import BenchmarkError, run
from .contest import Figures
from .engines import LLAMA_CPP, Setup, llama_cpp_start
from .speed_rows import Settings

_QUESTION = "Why is the sky blue?"
_SHARE_TOKENS = 128
_MEMORY_TOKENS = 4
_FILL_THE_PLAN = """
import json, sys
import seamline
file, threads, prompt, generate = sys.argv[1], *map(int, sys.argv[2:])
with seamline.load(file, devices="cpu", threads=threads, context=prompt + generate) as llm:
    llm.generate([token % 256 for token in range(prompt)], max_tokens=generate, ignore_eos=True)
    planned = sum(host[kind] for host in llm.plan.to_dict()["devices"] for kind in ("weights", "cache", "compute"))
if sys.platform == "linux":  # where getrusage would count the parent's peak too
    peak = 1024 * int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
elif sys.platform == "win32":
    peak = __import__("psutil").Process().memory_info().peak_wset
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"planned": planned, "peak": peak}))
"""


def first_token(file: Path, settings: Settings) -> Figures:
    """Seconds from the start of `seamline run` to its first output, with no compiled kernels and then with them; and
    from the start of a program on llama.cpp's library to the logits of as long a prompt."""
    seconds: dict[str, list[float]] = {"cold": [], "warm": [], LLAMA_CPP: []}
    tokenizer = seamline.load_tokenizer(file)
    is_chat = tokenizer.chat_template is not None
    prompt = tokenizer.encode_chat([{"role": "user", "content": _QUESTION}]) if is_chat else tokenizer.encode(_QUESTION)
    # Installing compiles the bytecode. A checkout has none where PYTHONDONTWRITEBYTECODE is set.
    package = Path(seamline.__file__).parent
    for part in package.glob("[!.]*"):
        (compile_dir if part.is_dir() else compile_file)(part, quiet=2)
    # Most tokens of a shape have no text.
    flags = () if is_chat else ("--raw", "--logit-bias", f"{prompt[-1]}+100")
    for _ in range(settings.rounds):
        with TemporaryDirectory() as kernels:
            for cache in ("cold", "warm"):
                seconds[cache].append(seconds_to_first_output(file, settings.threads, kernels, *flags))
        seconds[LLAMA_CPP].append(llama_cpp_start(Setup(file, settings.threads, len(prompt), 1)))
    return seconds


def peak_memory(file: Path, settings: Settings) -> Figures:
    """The context is filled, since pages of the plan that are never touched would hide what lies beyond it."""
    arguments = (file, settings.threads, settings.prompt, _MEMORY_TOKENS)
    figures: Figures = json.loads(run(sys.executable, "-c", _FILL_THE_PLAN, *arguments))
    return figures


def pythons_share(file: Path, settings: Settings) -> Figures:
    """All of a streamed reply's time that is spent outside the thread pool's calls, from its first piece on."""
    in_pool, run_natively = 0.0, ThreadPool.run

    def timed(*arguments: Any) -> None:
        nonlocal in_pool
        start = time.perf_counter()
        run_natively(*arguments)
        in_pool += time.perf_counter() - start

    shares = []
    options = {"devices": "cpu", "threads": settings.threads, "draft": "auto"}
    with patch.object(ThreadPool, "run", timed), seamline.load(file, **options) as llm:
        llm.generate(_QUESTION, max_tokens=8, ignore_eos=True)
        for seed in range(settings.rounds):
            pieces = llm.stream(_QUESTION, max_tokens=_SHARE_TOKENS, ignore_eos=True, seed=seed)
            next(pieces, None)
            in_pool, start = 0.0, time.perf_counter()
            for _ in pieces:
                pass
            if not in_pool:
                raise BenchmarkError(f"{file.name} streamed no text before its last token. Use a trained model.")
            shares.append(1 - in_pool / (time.perf_counter() - start))
    return {"share": shares}


def seconds_to_first_output(file: Path, threads: int, kernels: str, *more: str) -> float:
    flags = ["-p", _QUESTION, "-n", "4", "--seed", "0", "-t", str(threads), "--devices", "cpu", *more]
    command, pipe = [sys.executable, "-m", "seamline", "run", str(file), *flags], subprocess.PIPE
    environment = {**os.environ, CACHE_VARIABLE: kernels}
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        errors = process.communicate()[1].decode(errors="replace")
    if process.returncode:
        raise BenchmarkError(f"`seamline run` failed on {file.name}: {errors.strip()}")
    return seconds
