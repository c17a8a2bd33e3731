"""The GPU check's command: its bundle, its processes, and a whole rehearsal."""

import json
import os
import runpy
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest
from source_tree import copy_source

from seamline.benchmarks import gpu_check
from seamline.benchmarks.gpu import bundle, driver
from seamline.benchmarks.gpu.journal import ITEMS, SETTING_UP, Journal, Record
from seamline.benchmarks.gpu.setting import Setting
from seamline.benchmarks.gpu.stages import STAGES
from seamline.benchmarks.processes import BenchmarkError

# It stands in for the card and the stages. The worker and the driver are the real ones.
CHILD = """
import json, os, subprocess, sys, time

if sys.argv[1] == "facts" and os.environ.get("FAULT"):
    sys.exit(os.environ["FAULT"])
if sys.argv[1] in ("facts", "untested"):
    facts = {"card": os.environ.get("CARD", "A"), "capability": 90, "free_bytes": 1 << 40, "plain": ["matmul"]}
    sys.exit(print(json.dumps(facts | {"warnings": ["it is hot"], "versions": {}, "cpu": "", "cores": 2})))
if sys.argv[1] == "build":
    time.sleep(600)
if os.environ["ITEMS"] == "none":
    os._exit(3)

from seamline.benchmarks.gpu.setting import Setting
from seamline.benchmarks.gpu.worker import NotApplicableError, Worker

job, setting = sys.argv[1], Setting.from_json(sys.argv[2])
def act(name):
    with open(setting.out / "ran", "a") as ran:
        print(job, name, file=ran)
    if name == "fails" and not (setting.out / "fixed").exists():
        raise ValueError("a wrong sum")
    if name == "dies":
        print("last words")
        os._exit(9)
    if name == "skips":
        raise NotApplicableError("no room")
    if name == "hangs":
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (setting.out / "draft").write_text(str(sleeper.pid))
        (setting.out / "draft").rename(setting.out / "sleeper")
        sleeper.wait()
    return {"Figure": 1.5}

Worker(job, setting).run({name: lambda name=name: act(name) for name in os.environ["ITEMS"].split()})
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(driver, "_WORKER", (sys.executable, "-c", CHILD))

    def run(items, *arguments):
        monkeypatch.setenv("ITEMS", items)
        with pytest.raises(SystemExit) as ending:
            gpu_check.main([*arguments, "--out", str(tmp_path)])
        return ending.value.code

    return run


def outcomes(folder, stage):
    return {record.item: record.status for record in Journal(folder).records(stage) if record.item != ITEMS}


def ran(folder):
    return (folder / "ran").read_text().splitlines()


def test_each_item_runs_once_whatever_becomes_of_the_others(check, tmp_path):
    assert check("a fails dies skips b c", "ops") == 1
    wrong = {"fails": "failed", "dies": "crashed", "skips": "skipped"}
    assert outcomes(tmp_path, "ops") == dict.fromkeys("abc", "passed") | wrong
    assert len(ran(tmp_path)) == 6
    report = (tmp_path / "report.md").read_text("utf-8")
    for words in ("ValueError: a wrong sum", "last words\nStatus: 9", "no room", "plain variant: matmul", "it is hot"):
        assert words in report


def test_a_later_call_runs_only_what_it_is_asked_to_repeat(check, tmp_path):
    assert check("a fails", "logits") == check("a fails", "logits") == 1
    (tmp_path / "fixed").touch()
    assert check("a fails", "logits", "--retry") == check("a fails", "logits", "--again") == 0
    assert [line.split()[1] for line in ran(tmp_path)] == ["a", "fails", "fails", "a", "fails"]


def test_the_time_limit_ends_every_process_and_leaves_the_item_for_later(check, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver.time, "monotonic", lambda: 1e6 * (tmp_path / "sleeper").exists())
        assert check("a hangs b", "logits", "replay") == 0
    assert Journal(tmp_path).remaining("logits") == ["hangs", "b"]
    assert outcomes(tmp_path, "logits") == {"a": "passed"}
    assert not outcomes(tmp_path, "replay")
    sleeper = Path("/proc", (tmp_path / "sleeper").read_text(), "cmdline")
    for _ in range(1000):  # a signal takes a moment
        time.sleep(0.01 * (alive := sleeper.exists() and bool(sleeper.read_bytes())))
    assert not alive


def test_a_process_that_dies_before_any_item_is_not_replaced_for_ever(check, tmp_path):
    assert check("none", "logits") == 1
    assert outcomes(tmp_path, "logits") == {SETTING_UP: "crashed"}
    assert check("a", "logits") == 0


def test_test_seconds_limits_only_the_tests(check, tmp_path):
    assert check("a", "ops", "logits", "tests", "--test-seconds", "0") == 0
    assert ran(tmp_path) == ["logits a"]


def test_the_build_runs_beside_untimed_stages_only(check, monkeypatch):
    def look(setting, stage, *_):
        building[stage.name] = any("build" in child.cmdline() for child in psutil.Process().children() if runs(child))

    def runs(child):
        while child.status() != psutil.STATUS_ZOMBIE and not child.cmdline():  # it is still starting
            time.sleep(0.01)
        return child.status() != psutil.STATUS_ZOMBIE

    building = {}
    monkeypatch.setattr(driver, "run_stage", look)
    check("", "ops", "logits", "speed", "llama.cpp", "tests")
    assert building == {"ops": True, "logits": True, "speed": False, "llama.cpp": False, "tests": False}


def test_a_card_that_fails_its_self_test_is_still_checked(check, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "rope is off")
    assert check("works", "ops") == 1
    assert (tmp_path / "ran").read_text() == "ops works\n" and "rope is off" in (tmp_path / "report.md").read_text()
    monkeypatch.delenv("FAULT")
    assert check("works", "ops") == 0


def test_the_results_of_two_cards_are_not_mixed(check, monkeypatch):
    assert check("a", "logits") == 0
    monkeypatch.setenv("CARD", "B")
    assert "has results of A, not B" in check("a", "replay")


def test_a_line_that_was_cut_short_spoils_no_other(tmp_path):
    journal = Journal(tmp_path)
    journal.add(first := Record("ops", "a", "passed"))
    journal.add(Record("ops", "b", "failed", "a long traceback"))
    os.truncate(tmp_path / "results.jsonl", (tmp_path / "results.jsonl").stat().st_size - 20)
    journal.add(last := Record("ops", "c", "passed"))
    assert journal.records() == [first, last]


@pytest.mark.parametrize("arguments", [["opz"], ["--seconds", "nan"], ["--llama-bench", "no-such-program"]])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(arguments)


def test_without_a_card_it_says_so(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match=r"(?s)cuda:0.*--rehearse"):
        gpu_check.main(["--out", str(tmp_path)])


def test_a_missing_package_comes_from_the_bundle_or_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "FOLDER", tmp_path)
    monkeypatch.setattr(bundle, "_LACKING", ("absent", "pytest"))
    with pytest.raises(BenchmarkError, match=r"absent is not installed.*--pack"), bundle.opened():
        pass
    for name in ("absent", "pytest"):
        with ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    asking = (
        "import importlib.util as u; print(*(u.find_spec(n).origin for n in ('absent', 'seamline', 'pytest')), sep=';')"
    )
    with bundle.opened():
        absent, own, installed = subprocess.check_output([sys.executable, "-c", asking], text=True).strip().split(";")
        assert Path(own).resolve() == bundle.ROOT / "__init__.py"
    assert (Path(own).parents[1], installed) == (Path(absent).parent, pytest.__file__)


def test_the_trimmed_source_leaves_out_other_back_ends_and_tools(tmp_path):
    kept = ["ggml/src/ggml-cuda/a.cu", "ggml/src/ggml-cpu/a.c", "ggml/src/ggml-quants.c", "tools/llama-bench/a.cpp"]
    kept += ["tools/batched-bench/a.cpp", *(f"{name}/a" for name in bundle._SOURCES)]
    for name in (*kept, "ggml/src/ggml-metal/a.m", "tools/server/a.cpp", "models/a.gguf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    bundle.write_trimmed(tmp_path, tmp_path / "a.tar.xz", b"")
    with tarfile.open(tmp_path / "a.tar.xz") as archive:
        files = {member.name for member in archive if member.isfile()}
    assert files == {*kept, "tools/CMakeLists.txt", f"{bundle.HEADERS}/nvml.h"}


@pytest.mark.slow
def test_a_rehearsal_passes_every_stage_from_a_checkout_of_another_name(tmp_path):
    copy_source(checkout := tmp_path / "another-name")
    samples = [{"n_prompt": 8, "samples_ts": [1234.0]}, {"n_prompt": 0, "samples_ts": [56.5]}]
    for name, output in {
        "llama-bench": samples,
        "llama-batched-bench": [{"speed_tg": 1.0}, {"speed_tg": 78.5}],
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{json.dumps(output)}'")
        (tmp_path / name).chmod(0o755)
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--llama-bench", tmp_path / "llama-bench"]
    limits = ["--seconds", "inf", "--test-seconds", "inf"]
    environment = os.environ | {"SEAMLINE_PEERS_CACHE": str(tmp_path / "cache")}
    status = subprocess.call([*command, *limits], cwd=checkout, env=environment)
    out = checkout / "gpu-rehearsal"
    report = (out / "report.md").read_text("utf-8")
    assert status == 0, report
    assert {stage: set(outcomes(out, stage).values()) for stage in STAGES} == {stage: {"passed"} for stage in STAGES}
    assert all(map(Setting(out).journal.is_finished, STAGES))
    assert all(words in report for words in ("no CUDA graphs", "torch, bf16", "rehearsal-hybrid", "56.5", "78.5"))
    assert isinstance(runpy.run_path(out / "tuned.py")["TUNED"], dict)
    assert len(list(out.iterdir())) <= 8
