"""Compiles the real launch code for a card that is not there, and describes the machine code.

Triton either interprets or compiles in one process, so this is a program: ahead_of_time.py CAPABILITY JOB...
A job is a scenario's model, `scans:MODEL` or `attention:MODEL` for those ops alone, `overlap:MODEL` for launches
that overlap, or `cases:REGEX` for op cases.
It prints a JSON list with one entry for each kernel.
"""

import json
import mmap
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from op_cases import CASES
from tiny_adapters import random_adapter
from triton.backends.compiler import GPUTarget

import seamline
from seamline.backends.cuda import discovery
from seamline.backends.cuda.backend import CudaBackend
from seamline.backends.cuda.hardware import Interpreter
from seamline.backends.cuda.lowering.tuned import TUNED
from seamline.benchmarks.shapes import SHAPES, write_shape
from seamline.graph.fused_ops import Attention
from seamline.graph.node import Op
from seamline.graph.splits import needs_kernel
from seamline.graph.state_ops import Scan
from seamline.scheduler.residence import Residence

QUANTIZED_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
SCENARIOS = {
    "llama-q4": ("llama-3.1-8b", "Q4_K_M", {"context": 8192}),
    "llama-q8": ("llama-3.1-8b", "Q8_0", {"context": 131072, "parallel": 4}),
    "short-q4": (replace(SHAPES["llama-3.1-8b"], layers=2), "Q4_K_M", {"context": 8192, "skip_passes": ["drop_rows"]}),
    "short-q8": (replace(SHAPES["llama-3.1-8b"], layers=2), "Q8_0", {"context": 8192}),
    "short-bf16": (replace(SHAPES["llama-3.1-8b"], layers=2), "BF16", {"context": 8192, "cache_type_k": "f32"}),
    "qwq": ("qwq-32b", "Q4_K_M", {"context": 16384}),
    "phi": ("phi-3-mini", "Q4_0", {"context": 4096}),
    "phi-bf16": ("phi-3-mini", "BF16", {"context": 4096, "cache_type_v": "q4_0"}),
    "gemma": ("gemma-3-12b", "Q4_K_M", {"context": 4500, **QUANTIZED_CACHE}),
    "gpt-oss": ("gpt-oss-20b-8l", "MXFP4", {"context": 4096}),
    "delta-rule": (replace(SHAPES["qwen3.5-4b"], layers=4), "Q4_K_M", {"context": 8192, "parallel": 4}),
    "mamba": (replace(SHAPES["granite-4.0-h-1b"], layers=6), "Q8_0", {"context": 8192, "parallel": 4}),
    "adapted": (replace(SHAPES["llama-3.2-1b"], layers=1, vocab=1024), "Q4_K_M", {}),
    "granite": ("granite-1b-a400m", "F32", {"context": 4096}),
    **{mix: (replace(SHAPES["llama-3.1-8b"], layers=2), mix, {}) for mix in ("Q1_0", "Q2_0", "NVFP4", "F8_E4M3")},
}
WIDE_HEADS = {
    f"{name}-{kind}": (replace(shape, layers=2), "Q8_0", {"context": 8192, "cache_type_k": kind, "cache_type_v": kind})
    for name, shape in (("latent", SHAPES["glm-4.7-flash"]), ("wide", replace(SHAPES["llama-3.2-1b"], head_size=512)))
    for kind in ("f16", "q8_0", "q4_0", "f32")
}
KINDS = {"scans": Scan, "attention": Attention}
_NO_RESERVE = 0x4000


class StubDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Compiler(Interpreter):
    """A launch compiles its kernel, specialised to the real arguments, and runs nothing."""

    interpreted = False

    def __init__(self):
        super().__init__()
        self.kernels = {}
        self.job = None

    def zeros(self, nbytes):
        return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE), dtype=torch.uint8)

    def launch(self, kernel, grid, arguments):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 65536 for size in grid[1:])
        compiled = kernel.warmup(grid=grid, **arguments)
        self.kernels.setdefault(compiled.hash, (compiled, self.job, grid, arguments))

    def multiply(self, x, transposed_weight, result):
        assert (x.shape[1], *result.shape) == (transposed_weight.shape[0], x.shape[0], transposed_weight.shape[1])


def pretend(capability, hardware):
    """From here on, cuda:0 is this hardware."""
    triton.runtime.driver.set_active(StubDriver(capability))
    discovery.open_card = lambda settings, _, graphs: CudaBackend(settings, capability, hardware, graphs)


def compile_scenario(name, folder, batches, kind=Op):
    model, mix, options = (SCENARIOS | WIDE_HEADS)[name]
    write_shape(model, mix, path := Path(folder, f"{name}.gguf"))
    if name == "adapted":
        options = {"lora": [random_adapter(path, Path(folder, f"{rank}.gguf"), rank=rank) for rank in (16, 4)]}
    plan = seamline.plan(path, devices="cuda:0,cpu@64GiB", strict=True, **options)
    card = plan.trial.devices["cuda:0"]
    residence = Residence({"cuda:0": card} | plan.trial.devices, plan.trial.footprints)
    for phase, counts in ((plan.phases["decode"], [1]), (plan.phases["prefill"], batches)):
        nodes = [node for node in phase.graph.nodes if needs_kernel(node) and node.device == card.name]
        split = card.compile(
            [node for node in nodes if isinstance(node.op, kind)], residence.bind(phase, residence.arenas)
        )
        for count in counts:
            split({"T": count, "R": 1})
    card.close()


def compile_cases(pattern, hardware):
    for case in (case for case in CASES if re.search(pattern, case.name)):
        hardware.job = case.name
        graph, maker = case.make()
        with seamline.compile(graph, maker.weights, devices="cuda:0", strict=True, **case.options) as program:
            program(**maker.inputs)


def _tool(name, cubin, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        path = getattr(triton.knobs.nvidia, name).path
        return subprocess.run([path, *flags, file.name], capture_output=True, text=True, check=True).stdout


def _lays_threads_across_rows(source):
    """In a load of a matrix of integers. Each thread would then read from another line of the cache."""
    layouts = dict(re.findall(r"(#\w+) = #ttg.blocked<.*threadsPerWarp = \[(\d+), ", source))
    loads = re.findall(r"tt.load .* : tensor<(\d+)x(\d+)x(?:\d+x)?!tt.ptr<i\d+>, (#\w+)>", source)
    return any(int(slabs) >= 32 and int(layouts.get(layout, 1)) > 1 for _, slabs, layout in loads)


def describe(compiled, job, grid, arguments):
    usage = _tool("cuobjdump", compiled.asm["cubin"], "-res-usage")
    # The main loop is a backward branch's span; the disassembly labels every target.
    listing = _tool("nvdisasm", compiled.asm["cubin"], "-c")
    instructions, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)(.*);", line):
            instructions.append(found[1])
            target = re.search(r"\.L_x_\d+", found[2])
            if found[1].startswith("BRA") and target and target[0] in labels:
                loops.append(len(instructions) - labels[target[0]])
    constants = {name: value for name, value in arguments.items() if not isinstance(value, (torch.Tensor, tuple))}
    constants["FOLLOWERS"] = len(arguments.get("FOLLOWERS") or ())
    return {
        "name": compiled.name,
        "job": job,
        "grid": grid,
        "warps": compiled.metadata.num_warps,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "instructions": Counter(name for name in instructions if name != "NOP"),
        "loops": loops,
        "weights_along_slabs": not _lays_threads_across_rows(compiled.asm["ttgir"]),
        "constants": {name: asdict(value) if is_dataclass(value) else value for name, value in constants.items()},
    }


def main(capability, *jobs):
    hardware = Compiler()
    pretend(int(capability), hardware)
    with tempfile.TemporaryDirectory() as folder:
        for job in jobs:
            hardware.job, (name, _, detail) = job, job.partition(":")
            if name == "overlap":
                with patch.dict(TUNED, {int(capability): {"overlap": {"on": 1}}}):
                    compile_scenario(detail, folder, [8])
            elif name == "cases":
                compile_cases(detail, hardware)
            elif name in KINDS:
                compile_scenario(detail, folder, [4, 512], KINDS[name])
            else:
                compile_scenario(name, folder, [int(batch) for batch in detail.split(",") if batch])
    print(json.dumps([describe(*kernel) for kernel in hardware.kernels.values()], default=repr))


if __name__ == "__main__":
    main(*sys.argv[1:])
