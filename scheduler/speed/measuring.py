"""Times this processor on the kernels that models run. As a program it prints the rates, as JSON."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np

from ...backends.cpu.backend import CpuBackend
from ...backends.cpu.limits import read_buffer
from ...backends.interface import Buffer, BufferKind, DeviceSettings
from ...backends.reference import ReferenceBackend
from ...graph.builder import Builder
from ...graph.dtypes import DTYPES, Q8_0, DType
from ...graph.node import Graph
from ...graph.ops import PAGE_CELLS, Input
from ...models.common.step import Step, StepLimits
from ...options import Options
from ..residence import Residence
from ..runner import Runner
from ..trials import Arrangement, Trials, Workload
from .rates import ATTENTION, Rates

_WIDE, _NARROW, _SMALL_NODES = 2048, 512, 128
_TOKENS = 128
_HEADS, _KV_HEADS, _HEAD_SIZE, _DEPTH = 16, 4, 64, 2048
_MOST_WEIGHTS = 1 << 27
"""For each thread. Some types take long to unpack."""
_ROUNDS = 9


class _OneMemory(CpuBackend):
    """All weights are the same zeros, so nothing is loaded. No kernel's speed depends on the values."""

    weights: Buffer

    def allocate(self, kind: BufferKind, nbytes: int) -> Buffer:
        if kind == "weights" and hasattr(self, "weights"):
            assert nbytes <= self.weights.nbytes
            return self.weights
        return super().allocate(kind, nbytes)


def measure_rates(threads: int, kinds: Sequence[str]) -> tuple[Rates, float]:
    """Also gives the share of the time for which the threads had a core."""
    cpu = _OneMemory(DeviceSettings("cpu"), threads)
    try:
        with read_buffer(cpu) as memory:
            memory.fill(0)
            cpu.weights = Buffer("weights", memory)
            return _measure(cpu, {name: DTYPES[name] for name in kinds})
    finally:
        cpu.close()


def _measure(cpu: _OneMemory, products: dict[str, DType]) -> tuple[Rates, float]:
    room, work = cpu.weights.nbytes * 7 // 8, dict[tuple[str, int], tuple[Callable[[], None], int]]()
    for name, dtype in products.items():
        rows = min(room // dtype.nbytes(_WIDE), _MOST_WEIGHTS * cpu.threads // _WIDE) // 256 * 256
        for tokens, height in ((1, rows), (_TOKENS, min(_WIDE * cpu.threads // 2, rows))):
            work[name, tokens] = _step(cpu, _product(dtype, tokens, height)), tokens * height * _WIDE
    for tokens, layers in ((1, 8), (_TOKENS, 1)):
        macs = 2 * layers * tokens * _HEADS * _HEAD_SIZE * (_DEPTH - tokens // 2)
        work[ATTENTION, tokens] = _step(cpu, _attention(tokens, layers)), macs
    work["small", 1] = _step(cpu, _small_products()), _SMALL_NODES * _NARROW**2

    # Each takes its turn in every round, so that a slow moment spoils none, and none finds its weights in a cache.
    times: dict[tuple[str, int], list[float]] = {key: [] for key in work}
    began, used = time.perf_counter(), time.process_time()
    for _ in range(_ROUNDS):
        for key, (run, _) in work.items():
            start = time.perf_counter()
            run()
            times[key].append(time.perf_counter() - start)
    share = (time.process_time() - used) / (time.perf_counter() - began) / cpu.threads
    # Other work only ever slows a round, and the very best may be luck.
    rate = {key: macs / sorted(times[key])[2] for key, (_, macs) in work.items()}
    read = max(rate[name, 1] * dtype.block_bytes / dtype.block_values for name, dtype in products.items())
    batch, single = ({name: rate[name, tokens] for name in (*products, ATTENTION)} for tokens in (_TOKENS, 1))
    node = max(_NARROW**2 * (1 / rate["small", 1] - 1 / single["q8_0"]), 0)
    source = f"{read / 1e9:.1f} GB/s, {2 * batch['q4_k'] / 1e12:.2g} TFLOPS (measured, threads: {cpu.threads})"
    return Rates(read, batch, single, node, source), share


def _product(dtype: DType, tokens: int, rows: int) -> Graph:
    g = Builder()
    return g.finish(y=g.linear(g.input("x", [tokens, _WIDE]), g.weight("w", [rows, _WIDE], dtype)))


def _small_products() -> Graph:
    """With a norm before each and a sum after it, as in a layer."""
    g = Builder()
    x = g.input("x", [1, _NARROW])
    for number in range(_SMALL_NODES):
        normed = g.rms_norm(x, g.weight(f"norm{number}", [_NARROW]), 1e-5)
        x = x + g.linear(normed, g.weight(f"w{number}", [_NARROW, _NARROW], Q8_0))
    return g.finish(y=x)


def _attention(tokens: int, layers: int) -> Graph:
    g = Builder()
    step = Step(g, StepLimits(tokens, 1, _DEPTH, tokens))
    x, kv = (g.input(name, [*step.tokens.shape, n, _HEAD_SIZE]) for name, n in (("x", _HEADS), ("kv", _KV_HEADS)))
    for _ in range(layers):
        x = step.attend(x, kv, kv, scale=1.0)
    return g.finish(y=x)


def _step(cpu: _OneMemory, graph: Graph) -> Callable[[], None]:
    devices = [cpu, ReferenceBackend(DeviceSettings("reference"))]
    trial = Trials(Workload("rates", ["run"], lambda *_: graph, ()), devices, Options()).run(Arrangement(0, 0, ()))
    phase, residence = trial.phases["run"], Residence(trial.devices, trial.footprints)
    for cache in (buffer for buffer in cpu.buffers if buffer.kind == "cache"):
        cache.memory.fill(0)  # pages that were never written are all one page
    kinds = {node.name: node.type for node in graph.nodes if isinstance(node.op, Input)}
    inputs = {name: np.zeros(kind.bounds, np.int32) for name, kind in kinds.items()}
    tokens = kinds["x"].bounds[0]
    if "pages" in kinds:
        inputs["pages"][:] = np.arange(_DEPTH // PAGE_CELLS)
        inputs["positions"][:] = inputs["slots"][:] = np.arange(_DEPTH - tokens, _DEPTH)
    return partial(Runner(phase, residence.bind(phase, residence.arenas)).run, inputs, {"T": tokens, "S": _DEPTH})


if __name__ == "__main__":
    rates, share = measure_rates(int(sys.argv[1]), sys.argv[2:])
    print(json.dumps({"rates": asdict(rates), "share": share}))
