"""Check the cuda back end on a real card, then time it: `python -m benchmarks.gpu_check`.

It needs a clone with the extras `cuda` and `test`, 5 GB of temporary disk space, and no network.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from pathlib import Path
from statistics import median

import torch

from seamline import SeamlineError, load
from seamline.backends.cuda.backend import CudaBackend
from seamline.backends.cuda.hardware import Hardware
from seamline.backends.devices import open_devices
from seamline.engine.profiling.speed import measure_speed

from .machine import usable_cores
from .processes import BenchmarkError, run
from .shapes import SHAPES, Shape, tensor_dims, write_shape
from .table import markdown_table
from .torch_llama import TorchLlama

ROOT = Path(__file__).resolve().parent.parent
CARD = "cuda:0"
_ROOM_FOR_8B = 20 << 30
"""For the peer in bf16."""
_MOST_WORKERS = 8
_WORKER_BYTES = 3 << 29
_REPEATS = 5
_FIRST_TESTS = ("replay", "convolve-", "recur-", "cuda_state", "cuda_ops")
"""Words in the names of those that a slow machine must reach, in order."""


@dataclass(frozen=True)
class Workload:
    shape: Shape
    mix: str = "Q4_K_M"
    prompt: int = 512
    generate: int = 128
    probe_side: int = 8192
    """Of the square matrices that measure the card."""


@dataclass(frozen=True)
class Timing:
    engine: str
    prefill: float
    decode: float
    weight_bytes: int
    """Those that one token reads."""


def run_tests(selection: Sequence[str], workers: int, seconds: float) -> dict[str, str]:
    """Each test's outcome. Most of the time goes to compiling kernels, so processes share the tests."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    listing = subprocess.run([*pytest, "--collect-only", "-q", *selection], cwd=ROOT, capture_output=True, text=True)
    names = [line for line in listing.stdout.splitlines() if "::" in line]
    if listing.returncode or not names:
        raise BenchmarkError(f"The tests cannot be listed. Is the `test` extra installed?\n{listing.stdout[-2000:]}")
    names.sort(key=lambda name: [word not in name for word in _FIRST_TESTS])
    outcomes, deadline = dict.fromkeys(names, "not reached"), time.monotonic() + seconds
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in names[:workers]]
        children = [
            subprocess.Popen([*pytest, "-v", "--tb=short", *names[index::workers]], cwd=ROOT, stdout=log, stderr=log)
            for index, log in enumerate(logs)
        ]
        for index, (child, log) in enumerate(zip(children, logs, strict=True)):
            try:
                if child.wait(max(deadline - time.monotonic(), 0)) not in (0, 1):
                    outcomes |= dict.fromkeys(names[index::workers], "crashed")
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
            log.seek(0)
            for name, outcome in re.findall(r"^(\S+::.*) (PASSED|FAILED|ERROR)\b", log.read(), re.MULTILINE):
                outcomes[name] = "passed" if outcome == "PASSED" else "failed"
    return outcomes


def seconds_of(work: Callable[[], object], hardware: Hardware) -> float:
    """Under a CUDA graph, after a warm-up."""

    def submit() -> None:
        work()

    times = []
    with hardware.current():
        submit()
        replay = hardware.capture(submit)
        for _ in range(_REPEATS):
            hardware.synchronize()
            start = time.perf_counter()
            replay()
            hardware.synchronize()
            times.append(time.perf_counter() - start)
    return median(times)


def card_rates(hardware: Hardware, side: int) -> tuple[float, float]:
    """Bytes read, and f16 operations, in a second."""
    with hardware.current():
        square = torch.randn(side, side, dtype=torch.float16, device=hardware.device)
        large = torch.randn(4 * side * side, device=hardware.device)
    reading = seconds_of(lambda: [large.sum() for _ in range(8)], hardware) / 8
    multiplying = seconds_of(lambda: [square @ square for _ in range(4)], hardware) / 4
    return large.nbytes / reading, 2 * side**3 / multiplying


def time_seamline(file: Path, workload: Workload, graphs: bool) -> Timing:
    context = workload.prompt + workload.generate
    with load(file, devices=CARD, gpu_layers=-1, context=context, strict=True, cuda_graphs=graphs) as llm:
        planned = {device["name"]: device for device in llm.plan.to_dict()["devices"]}[CARD]
        if any(planned[kind] != size for kind, size in llm.memory()[CARD].items()):
            raise BenchmarkError(f"The plan was {planned}, but {llm.memory()[CARD]} is allocated.")
        speeds = measure_speed(llm._session, workload.prompt, workload.generate, 0, _REPEATS)
    name = f"Seamline, {workload.mix}" + ("" if graphs else ", no CUDA graphs")
    return Timing(name, median(speeds.prefill), median(speeds.decode), planned["weights"])


def time_torch(workload: Workload, hardware: Hardware) -> Timing:
    """Its decode repeats one position, halfway through the reply, and includes no transfer."""
    halfway = max(workload.generate // 2, 1)
    with hardware.current():
        model = TorchLlama(workload.shape, workload.prompt + workload.generate, hardware.device)
        steps = model.step(0, workload.prompt), model.step(halfway, halfway + 1)
    prefill, decode = (seconds_of(step, hardware) for step in steps)
    return Timing("torch, bf16", workload.prompt / prefill, 1 / decode, model.weight_bytes)


def time_llama_cpp(bench: Path, file: Path, workload: Workload, weight_bytes: int) -> Timing:
    flags = f"-p {workload.prompt} -n {workload.generate} -ngl 999 -sm none -fa 1 -o json".split()
    speeds = {bool(test["n_prompt"]): median(test["samples_ts"]) for test in json.loads(run(bench, "-m", file, *flags))}
    return Timing(f"llama.cpp, {workload.mix}", speeds[True], speeds[False], weight_bytes)


def speed_report(workload: Workload, hardware: Hardware, llama_bench: Path | None = None) -> str:
    bandwidth, rate = card_rates(hardware, workload.probe_side)
    hardware.release()
    with tempfile.TemporaryDirectory() as folder:
        write_shape(workload.shape, workload.mix, file := Path(folder, "model.gguf"), fill=True)
        timings = [time_seamline(file, workload, graphs) for graphs in (True, False)]
        if llama_bench:
            timings.append(time_llama_cpp(llama_bench, file, workload, timings[0].weight_bytes))
    if workload.shape.architecture == "llama":
        timings.append(time_torch(workload, hardware))
    operations = 2 * sum(prod(dims) for name, dims in tensor_dims(workload.shape) if name.startswith("blk."))
    rows = [
        (
            each.engine,
            f"{each.decode:,.1f}",
            f"{each.decode * each.weight_bytes / bandwidth:.0%}",
            f"{each.prefill:,.0f}",
            f"{each.prefill * operations / rate:.0%}",
        )
        for each in timings
    ]
    header = (
        "Tokens per second",
        f"Decode {workload.generate}",
        "Of bandwidth",
        f"Prefill {workload.prompt}",
        "Of matmul",
    )
    return f"Measured: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.1f} TFLOP/s in f16\n\n{markdown_table(header, rows)}"


def summary(outcomes: dict[str, str]) -> tuple[str, bool]:
    """With whether nothing went wrong."""
    kinds = sorted(set(outcomes.values()))
    counts = ", ".join(f"{list(outcomes.values()).count(kind)} {kind}" for kind in kinds)
    wrong = [f"  {outcome}: {name}" for name, outcome in outcomes.items() if outcome in ("failed", "crashed")]
    advice = ["Run again to reach the rest: compiled kernels are kept."] * ("not reached" in kinds)
    return "\n".join([f"Tests on the card: {counts}", *wrong, *advice]), not wrong and "passed" in kinds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, built with CUDA, to time as well")
    parser.add_argument("--test-seconds", type=float, default=270, help="when to stop testing and start timing")
    options = parser.parse_args(argv)
    try:
        if os.environ.get("TRITON_INTERPRET"):
            raise BenchmarkError("TRITON_INTERPRET is set, and this is a check of a real card. Unset it.")
        card = open_devices(CARD)[0]
        assert isinstance(card, CudaBackend)
        free = card.hardware.free_bytes()
        models = ("llama-3.1-8b", "qwen3.5-4b") if free >= _ROOM_FOR_8B else ("llama-3.2-1b", "qwen3.5-0.8b")
        print(
            f"{torch.cuda.get_device_name(0)}, sm_{card.capability}, {free >> 20} MiB free; torch {torch.__version__}"
        )
        workers = max(min(usable_cores(), _MOST_WORKERS, free // _WORKER_BYTES), 1)
        report, passed = summary(run_tests(["tests/cuda", "-m", "gpu"], workers, options.test_seconds))
        print(report)
        for model in models:
            print(f"\nTiming {model} with random weights", flush=True)
            print(speed_report(Workload(SHAPES[model]), card.hardware, options.llama_bench))
    except (BenchmarkError, SeamlineError) as error:
        sys.exit(str(error))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
