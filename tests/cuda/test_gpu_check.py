"""The check for whoever has a card, as far as it runs without one."""

import json
import sys
from dataclasses import replace

import pytest
from tiny_gguf import HYBRID, LLAMA

from seamline.backends.cuda.hardware import Interpreter
from seamline.benchmarks import gpu_check

pytestmark = pytest.mark.interpreter


def test_the_speed_report_has_a_row_for_each_engine(interpreter, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_REPEATS", 1)
    samples = [{"n_prompt": 6, "samples_ts": [1234.0]}, {"n_prompt": 0, "samples_ts": [56.5]}]
    (bench := tmp_path / "llama-bench").write_text(f"#!{sys.executable}\nprint({json.dumps(samples)!r})")
    bench.chmod(0o755)
    workload = gpu_check.Workload(replace(LLAMA, layers=1), "F32", prompt=6, generate=1, probe_side=32)
    lines = gpu_check.speed_report(workload, Interpreter(), bench).splitlines()[4:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert [row[0] for row in rows] == [
        "Seamline, F32",
        "Seamline, F32, no CUDA graphs",
        "llama.cpp, F32",
        "torch, bf16",
    ]
    assert rows[2][1::2] == ["56.5", "1,234"]


@pytest.mark.slow
def test_a_hybrid_is_timed_without_the_llama_in_torch(interpreter, monkeypatch):
    monkeypatch.setattr(gpu_check, "_REPEATS", 1)
    shape = replace(HYBRID, layers=2, extra_keys={**HYBRID.extra_keys, "full_attention_interval": 2})
    workload = gpu_check.Workload(shape, "F32", prompt=2, generate=1, probe_side=32)
    lines = gpu_check.speed_report(workload, Interpreter()).splitlines()[4:]
    assert [line.split("|")[1].strip() for line in lines] == ["Seamline, F32", "Seamline, F32, no CUDA graphs"]


def test_failures_crashes_and_tests_that_time_did_not_reach_are_told_apart(tmp_path, monkeypatch):
    tests = {"a": "pass", "b": "assert False", "c": "os._exit(9)", "d": "time.sleep(600)"}
    source = "".join(f"def test_{name}():\n    {body}\n" for name, body in tests.items())
    (tmp_path / "test_some.py").write_text(f"import os, time\n{source}")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    outcomes = gpu_check.run_tests(["-k", "not test_d"], 3, 600) | gpu_check.run_tests(["-k", "test_d"], 1, 0)
    assert list(outcomes.values()) == ["passed", "failed", "crashed", "not reached"]
    report, passed = gpu_check.summary(outcomes)
    assert "failed: test_some.py::test_b" in report
    assert not passed


def test_without_a_card_it_says_so(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("seamline.backends.cuda.discovery.ROOT", tmp_path)
    with pytest.raises(SystemExit, match="no NVIDIA card"):
        gpu_check.main([])
