"""The rows that hold Seamline against this machine's limits. Each function gives one file's figures."""

import time
from pathlib import Path
from statistics import median

import seamline
from seamline.backends.cpu.backend import CpuBackend
from seamline.backends.cpu.limits import measure_limits
from seamline.engine.loading import describe, start_session
from seamline.engine.session import Feed
from seamline.options import Options

from .contest import Figures
from .files import weights_of
from .speed_rows import Settings

STEP_SIZES = (1, 4, 8, 16, 32)
_STEPS_IN_A_ROUND = 5


def step_sizes(file: Path, settings: Settings) -> Figures:
    """For a dense file: seconds for a step of so many replies, and for the slower of reading and multiplying."""
    most, weights = STEP_SIZES[-1], weights_of(file)
    options = Options(devices="cpu", threads=settings.threads, parallel=most, context=most * 32)
    session = start_session(describe(file, options, download=True))
    device = session.plan.trial.devices["cpu"]
    assert isinstance(device, CpuBackend)

    def seconds(count: int) -> float:
        session.cache.clear()
        start = time.perf_counter()
        session.collect(session.submit([Feed(sequence, [sequence]) for sequence in range(count)], range(count)))
        return time.perf_counter() - start

    steps: dict[str, list[float]] = {str(count): [] for count in STEP_SIZES}
    limits: dict[str, list[float]] = {count: [] for count in steps}
    try:
        for _ in range(settings.rounds):
            turns = [[seconds(count) for count in STEP_SIZES] for _ in range(_STEPS_IN_A_ROUND)]
            rates = measure_limits(device)
            for count, own in zip(steps, zip(*turns, strict=True), strict=True):
                steps[count].append(median(own))
                multiplying = int(count) * weights.parameters / rates.int8_macs
                limits[count].append(max(weights.bytes_per_token / rates.read_bytes, multiplying))
    finally:
        session.loaded.close()
    return {"seconds": steps, "limits": limits}


def share_of_int8(file: Path, settings: Settings) -> Figures:
    """As `--profile` gives it for a prefill: for the experts' matmuls, or without experts for the others."""
    shares = []
    with seamline.load(file, devices="cpu", threads=settings.threads, context=settings.prompt) as llm:
        for _ in range(settings.rounds):
            profile = seamline.profile(llm, prompt=settings.prompt, generate=0, repeats=1).to_dict()
            ops = {op["op"]: op for op in profile["phases"]["prefill"]["ops"]}
            shares.append(ops.get("expert_linear", ops["linear"])["of_mac_limit"])
    return {"share": shares}
