"""The plan against what the operating system sees."""

import json
import re
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from tiny_gguf import LLAMA, MiB, some_tokens, write_tiny

import seamline
from seamline.backends import host_probe
from seamline.backends.cpu import tasks
from seamline.backends.cpu.pool import ThreadPool
from seamline.benchmarks.shapes import write_shape

MEASURE = """
import json, sys, psutil, seamline
resident = lambda: psutil.Process().memory_info().rss
def work(context):
    marks = [resident()]
    llm = seamline.load(sys.argv[1], context=context, devices="cpu")
    marks.append(resident())
    llm.generate([1] * (context - 2), max_tokens=2)
    marks.append(resident())
    memory = llm.memory()
    llm.close()
    return [mark - marks[0] for mark in (*marks[1:], resident())], memory
work(40)  # so that LLVM and the kernels are resident already
print(json.dumps(work(1024)))
"""


@pytest.fixture(scope="module")
def wide_cache(tmp_path_factory):
    """80 MiB of weights, and 64 MiB of cache at a context of 1024."""
    path = tmp_path_factory.mktemp("memory") / "model.gguf"
    shape = replace(
        LLAMA, layers=8, width=256, ffn=10240, heads=16, kv_heads=16, head_size=128, vocab=512, context=1024, tied=True
    )
    write_shape(shape, "Q8_0", path, fill=True)
    return path


def measure(path):
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, path]))


def test_weights_are_held_once_the_cache_is_committed_as_it_fills_and_close_frees_all(wide_cache):
    (loaded, filled, closed), memory = measure(wide_cache)
    own = memory["cpu"]
    assert own["weights"] == pytest.approx(wide_cache.stat().st_size, rel=0.1)
    assert own["cache"] == 64 * MiB
    slack = 24 * MiB  # the tokenizer and the graphs
    assert own["weights"] - 4 * MiB < loaded < own["weights"] + slack
    assert own["weights"] + own["cache"] - 4 * MiB < filled < sum(own.values()) + slack
    assert closed < slack


def test_close_also_frees_weights_that_ran_from_the_file(wide_cache, monkeypatch):
    def mapped():
        return sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(wide_cache))

    monkeypatch.setattr(host_probe, "free_memory", lambda: 130 * MiB)
    with pytest.warns(seamline.SeamlineWarning, match="mapped file"), seamline.load(wide_cache, devices="cpu") as llm:
        llm.logits([1])
        assert mapped() > 40 * MiB
    assert mapped() < 8 * MiB


def test_a_long_prefill_returns_to_python_often_enough_to_see_ctrl_c(wide_cache, monkeypatch):
    with seamline.load(wide_cache, devices="cpu") as llm:
        calls = []
        monkeypatch.setattr(ThreadPool, "run", lambda *_: calls.append(1))
        llm.generate([1], max_tokens=1)
        assert len(calls) == 1
        llm.generate([2] * 512, max_tokens=1)
        assert len(calls) > 3


def test_a_warm_step_allocates_and_compiles_nothing(tmp_path, monkeypatch):
    with seamline.load(write_tiny(tmp_path / "model.gguf"), devices="sim", gpu_layers=2) as llm:
        llm.logits(some_tokens(40))
        monkeypatch.delattr(tasks, "address_of")
        for device in llm.plan.trial.devices.values():
            monkeypatch.setattr(device, "allocate", None)
            monkeypatch.setattr(device, "compile", None)
        assert len(llm.generate(some_tokens(300, seed=1), max_tokens=50, ignore_eos=True).tokens) == 50
        assert len(llm.logits(some_tokens(77))) == 77


def test_an_idle_models_threads_sleep_and_close_ends_them(tmp_path):
    before = set(threading.enumerate())
    with seamline.load(write_tiny(tmp_path / "model.gguf"), threads=3) as llm:
        workers = set(threading.enumerate()) - before
        assert len(workers) == 3  # two of them help the one that runs the steps
        for _ in range(2):  # they wake for the second round, and sleep again
            llm.logits(some_tokens(40))
            assert _eventually(lambda: all(psutil.Process(w.native_id).status() == "sleeping" for w in workers))
    assert not any(worker.is_alive() for worker in workers)


def _eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def _asks_for_huge_pages(buffer):
    """From a huge page's boundary on. Whether the system has any to give is its own affair."""
    address = buffer.memory.ctypes.data
    for region in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, stop = (int(end, 16) for end in region.split()[0].split("-"))
        if start <= address < stop:
            return address % (2 * MiB) == 0 and "hg" in region.split("VmFlags:")[1].split()
    raise AssertionError("it is not mapped")


def test_weights_and_arena_get_huge_pages_and_the_cache_once_the_context_is_long(wide_cache):
    with seamline.load(wide_cache, devices="cpu", context=1024) as llm, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ThreadPool, "run", lambda *_: None)
        buffers = llm.plan.trial.devices["cpu"].buffers
        for tokens, wanted in ((100, {"weights", "compute"}), (1000, {"weights", "compute", "cache"})):
            llm.generate([2] * tokens, max_tokens=1)
            assert {buffer.kind for buffer in buffers if _asks_for_huge_pages(buffer)} == wanted
