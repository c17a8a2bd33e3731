"""The GPU check's verdicts and figures: each must notice what it is there for."""

import runpy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from source_tree import ROOT

from seamline.backends.cuda import discovery
from seamline.backends.cuda.hardware import Interpreter
from seamline.backends.cuda.lowering import tuned
from seamline.benchmarks.gpu import report
from seamline.benchmarks.gpu.journal import ITEMS, Journal, Record
from seamline.benchmarks.gpu.points import Point
from seamline.benchmarks.gpu.setting import FACTS, REHEARSAL, Setting
from seamline.benchmarks.gpu.stages import logits, memory, profile, replay, tile_candidates, tile_timing
from seamline.benchmarks.gpu.tiles.candidates import KINDS, candidates
from seamline.benchmarks.gpu.tiles.problems import problems
from seamline.benchmarks.gpu.tiles.table import tuned_source
from seamline.benchmarks.gpu.tiles.trial import Trial
from seamline.benchmarks.gpu.worker import NotApplicableError
from seamline.benchmarks.processes import BenchmarkError


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SEAMLINE_PEERS_CACHE", str(tmp_path_factory.getbasetemp() / "gpu-check"))


def test_one_wrong_row_of_logits_fails():
    exact, noise, other = np.random.default_rng(0).standard_normal((3, 5, 999))
    cpu, card = exact + 0.05 * noise, exact + 0.06 * other
    assert logits.judge(card, cpu, exact)["Limit"] == pytest.approx(0.1, rel=0.1)
    for wrong in (exact[3] + 0.2 * other[3], np.nan):
        card[3] = wrong
        with pytest.raises(BenchmarkError, match="the limit"):
            logits.judge(card, cpu, exact)
    with pytest.raises(BenchmarkError):  # however much the model amplifies rounding
        logits.judge(other, noise, exact)


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_replay_that_runs_nothing_fails(interpreter, monkeypatch):
    monkeypatch.setattr(Interpreter, "capture", lambda *_: list)
    with pytest.raises(BenchmarkError, match="differ"):
        replay._compare(REHEARSAL.dense, replace(REHEARSAL, prompt=1, sequences=(1,)))


@pytest.mark.slow
@pytest.mark.interpreter
def test_launches_that_go_wrong_when_they_overlap_are_not_chosen(interpreter, monkeypatch):
    launch = Interpreter.launch
    monkeypatch.setattr(discovery, "DEFAULT_CAPABILITY", 90)
    monkeypatch.setattr(Interpreter, "launch", lambda *given: given[-1].get("launch_pdl") or launch(*given))
    with pytest.raises(BenchmarkError, match="differ"):
        tile_timing._search_overlap(replace(REHEARSAL, prompt=1, sequences=(1,)))


def test_memory_beyond_the_reserve_fails():
    assert (
        memory.judge(planned=8 << 20, reserve=2 << 20, loaded=9 << 20, running=10 << 20, closed=0)["Running, MiB"] == 10
    )
    for running, closed in ((11, 0), (10, 3)):
        with pytest.raises(BenchmarkError, match="reserve"):
            memory.judge(planned=8, reserve=2, loaded=9, running=running, closed=closed)


def test_a_profile_tells_a_kernels_grids_apart():
    events = [
        {"cat": "kernel", "name": "matvec", "dur": dur, "args": {"grid": [grid, 1, 1], "registers per thread": 96}}
        for grid, dur in ((8, 2), (64, 30), (8, 4), (64, 10))
    ]
    others = [{"cat": "cuda_runtime", "name": "cudaGraphLaunch", "dur": 99}, {"ph": "M"}]
    rows = [tuple(row.values()) for row in profile.by_kernel([*events, *others], profile.ON_A_CARD, steps=2)]
    assert rows == [("matvec", "64×1×1", 96, 1, 20, 20), ("matvec", "8×1×1", 96, 1, 3, 3)]
    with pytest.raises(BenchmarkError, match="no kernels"):
        profile.by_kernel(others, profile.ON_A_CARD, 2)


def test_the_report_gives_shares_of_the_card_and_of_llama_cpp(tmp_path):
    setting, point = Setting(tmp_path, rehearse=True), Point(REHEARSAL.dense, depth=10, sequences=4)
    facts = {"card": "", "capability": 90, "free_bytes": 0, "plain": [], "warnings": [], "versions": {}, "cpu": ""}
    setting.journal.add(Record(*FACTS, "passed", facts | {"cores": 1}))
    step = (64 * (4 * 64 + 2 * 32 + 64) + 288 * 64) * 34 // 32 + 4 * 10 * 2 * 32 * 2
    setting.journal.add(Record("speed", "rates", "passed", {"bytes": 200 * step, "operations": 1}))
    setting.journal.add(Record("speed", "a", "passed", point.figures("Seamline", [], [390, 400, 900])))
    setting.journal.add(Record("llama.cpp", "a", "passed", point.figures("llama.cpp", [], [320])))
    (line,) = (line for line in report.write(setting).splitlines() if "| Seamline" in line)
    assert [cell.strip() for cell in line.split("|")[5:-1]] == ["400.0 (390.0 to 900.0)", "50%", "1.25"]


def test_overlap_leaves_the_table_when_a_later_search_finds_it_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "TUNED", {90: {"overlap": {"on": 1}, "kept": {"rows": 4}}})
    setting = Setting(tmp_path, rehearse=True)
    facts = {"card": "", "capability": 90, "free_bytes": 0, "plain": [], "warnings": [], "versions": {}, "cpu": ""}
    setting.journal.add(Record(*FACTS, "passed", facts | {"cores": 1}))
    setting.journal.add(Record("tiles", "overlap", "failed", "Rows differ."))
    report.write(setting)
    assert runpy.run_path(tmp_path / "tuned.py")["TUNED"] == {90: {"kept": {"rows": 4}}}


def test_pytests_failures_and_import_errors_are_items(tmp_path):
    bodies = {"good": "pass", "bad": "assert 1 == 2", "new": "raise ValueError('Unrecognized model identifier: x')"}
    (tmp_path / "test_some.py").write_text("".join(f"def test_{name}(): {body}\n" for name, body in bodies.items()))
    (tmp_path / "test_broken.py").write_text("import no_such_package\n")
    Journal(tmp_path).add(Record(*FACTS, "passed", {"free_bytes": 0}))
    script = (
        "import pathlib; from seamline.benchmarks.gpu import setting, worker\n"
        "from seamline.benchmarks.gpu.stages.gpu_tests import run_selection\n"
        "run_selection(worker.Worker('tests', setting.Setting(pathlib.Path.cwd())), ['.'])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    broken, good, bad, new = (record for record in Journal(tmp_path).records("tests") if record.item != ITEMS)
    assert (broken.status, good.status, bad.status, new.status) == ("failed", "passed", "failed", "skipped")
    assert "no_such_package" in broken.value
    assert "assert 1 == 2" in bad.value


@pytest.mark.interpreter
def test_each_problem_asks_the_models_question_and_takes_the_candidate(interpreter, monkeypatch):
    launched = []
    monkeypatch.setattr(Interpreter, "launch", lambda _, kernel, grid, arguments: launched.append((grid, arguments)))
    found = problems(replace(REHEARSAL, cases=None)).values()
    assert {problem.question.kind for problem in found} == set(KINDS)
    for problem in found:
        trial, usual = Trial(problem, least_bytes=1), problem.question.usual
        different = {"threads": 256} if problem.question.kind == "matvec" else {"stages": 4}
        assert usual | different in candidates(problem.question)
        options = []
        for tile in ({}, usual | different):
            launched.clear()
            trial.results(tile)
            options.append([(grid, each.get("num_warps"), each.get("num_stages")) for grid, each in launched])
        assert options[0] != options[1]


@pytest.mark.interpreter
@pytest.mark.parametrize("kind", ["matmul", pytest.param("attention", marks=pytest.mark.slow)])
def test_a_wrong_candidate_fails_and_one_that_does_not_compile_is_skipped(kind, interpreter, monkeypatch):
    def faulty(hardware, kernel, grid, arguments):
        if arguments.get("num_stages") == 7:
            raise RuntimeError("PassManager::run failed")
        launch(hardware, kernel, (0, *grid[1:]) if arguments.get("num_stages") == 6 else grid, arguments)

    launch = Interpreter.launch
    monkeypatch.setattr(Interpreter, "launch", faulty)
    trial = Trial(next(each for each in problems(REHEARSAL).values() if each.question.kind == kind), least_bytes=1)
    usual = trial.results({})
    assert tile_candidates.compare(trial, usual, {"stages": 5}) == 0
    with pytest.raises(BenchmarkError, match="differ"):
        tile_candidates.compare(trial, usual, {"stages": 6})
    with pytest.raises(NotApplicableError, match="PassManager"):
        tile_candidates.compare(trial, usual, {"stages": 7})


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ([100, 95, 90, 100, 91], {"rows": 4}),
        ([100, 99, 98], {}),
        ([100, 95, 80, 100, 99], {}),
        ([120, 99, 98, 99, 98], {}),
    ],
    ids=["clear", "narrow", "lucky once", "the usual unlucky once"],
)
def test_a_tile_must_win_clearly_twice(times, winner):
    clock = iter(times)
    assert tile_timing.choose([{"rows": 2}, {"rows": 4}], lambda _: next(clock))["tile"] == winner


@pytest.mark.parametrize("known", [False, True])
def test_the_table_merges_what_is_there_and_passes_ruff(known, tmp_path, monkeypatch):
    before = {80: {"a": {"rows": 2}}, 90: {"kept": {"rows": 4}, "lost": {"rows": 8}, "beaten": {"rows": 1}}}
    winners = {"beaten": {"method": "int8", "rows": 16}, "long " * 30: {"rows": 2}}
    monkeypatch.setattr(tuned, "TUNED", before if known else {})
    (file := tmp_path / "tuned.py").write_text(tuned_source(90, {"lost": {}} | (winners if known else {})), "utf-8")
    after = {80: before[80], 90: {"kept": {"rows": 4}, **winners}}
    assert runpy.run_path(file)["TUNED"] == (after if known else {})
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--config", ROOT / "pyproject.toml", file], check=True)


@pytest.mark.interpreter
def test_timed_launches_keep_their_indices_when_the_arena_is_reused(interpreter, monkeypatch):
    def launch(_, kernel, grid, arguments):
        if "positions" in arguments:
            seen.append(arguments["positions"])

    def timed(work, *_):
        for positions in seen:
            positions.fill_(-7)
        seen.clear()
        return len(work())

    seen = []
    monkeypatch.setattr(Interpreter, "launch", launch)
    monkeypatch.setattr("seamline.benchmarks.gpu.tiles.trial.seconds_of", timed)
    Trial(next(each for each in problems(REHEARSAL).values() if each.question.kind == "attention"), 1).seconds({}, 1)
    assert seen
    assert all(positions.tolist() == [REHEARSAL.depths[1]] for positions in seen)
