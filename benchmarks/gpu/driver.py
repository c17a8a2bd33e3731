"""Runs the stages in processes of their own, within a time limit, and keeps the report up to date."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psutil
from filelock import FileLock, Timeout

from ..processes import BenchmarkError
from . import report
from .bundle import ROOT
from .journal import SETTING_UP, WRONG, Record
from .setting import FACTS, UNTESTED, Setting
from .stages import STAGES, Stage

_WORKER = (sys.executable, "-m", "seamline.benchmarks.gpu")
_PEER = STAGES["llama.cpp"]
_STAGE_SECONDS = 540
_MOST_WORKERS = 16
_WORKER_BYTES = 2 << 30
_LAST_LINES = 60
_OPENING_SECONDS = 240
_SELF_TEST = (FACTS[0], "self-test")


class Child:
    def __init__(self, job: str, setting: Setting, **variables: str) -> None:
        self._job, self._log = job, setting.out / "log.txt"
        self._output = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        environment = os.environ | variables | {"PYTHONUNBUFFERED": "1"}
        self.process = subprocess.Popen(
            [*_WORKER, job, setting.to_json()],
            cwd=ROOT,
            env=environment | ({"TRITON_INTERPRET": "1"} if setting.rehearse else {}),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    def close(self) -> str:
        """Ends it and all that it started. Gives what it printed."""
        if self.process.poll() is None:
            _kill(psutil.Process(self.process.pid))
        self.process.wait()
        with self._output, self._log.open("a", encoding="utf-8") as log:
            self._output.seek(0)
            if output := self._output.read():
                log.write(f"--- {self._job}\n{output}\n")
        return output


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.suspend()  # or it could start another meanwhile
        for child in process.children():
            _kill(child)
        process.kill()


def check(
    setting: Setting, stages: Sequence[Stage], seconds: float, test_seconds: float, *, retry: bool, again: bool
) -> bool:
    """Whether something has passed, and nothing has gone wrong."""
    deadline, journal = time.monotonic() + seconds, setting.journal
    setting.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(setting.out / ".running", timeout=0))
        except Timeout:
            raise BenchmarkError(f"Another check is writing to {setting.out}. Wait for it to end.") from None
        _meet_the_card(setting)
        names = {stage.name for stage in stages}
        later = {stage.name for stage in STAGES.values() if stage.follows in names} if again else set()
        journal.forget(lambda r: r.status == "started" or r.stage in later or (again and r.stage in names))
        journal.forget(lambda r: r.stage in names and (r.item == SETTING_UP or (retry and r.status in WRONG)))
        try:
            _run_stages(setting, stages, deadline, test_seconds)
        finally:
            print(f"\n{report.write(setting)}\nThe report and its files are in {setting.out}.")
    statuses = {
        record.status
        for record in journal.records()
        if record.stage in names or (record.stage, record.item) == _SELF_TEST
    }
    return "passed" in statuses and statuses.isdisjoint(WRONG)


def _meet_the_card(setting: Setting) -> None:
    setting.journal.forget(lambda record: (record.stage, record.item) == _SELF_TEST)
    facts, output = _facts("facts", setting)
    if facts is None:  # the stages can show where a card goes wrong, so they must run without its self-test
        facts = _facts(UNTESTED, setting)[0]
        if facts is None:
            raise BenchmarkError(output)
        facts[UNTESTED] = True
        setting.journal.add(Record(*_SELF_TEST, "failed", output))
    known = setting.facts or facts
    if known["card"] != facts["card"]:
        raise BenchmarkError(f"{setting.out} has results of {known['card']}, not {facts['card']}. Give another --out.")
    # The free memory chose the models, which must stay the same.
    setting.journal.add(Record(*FACTS, "passed", facts | {"free_bytes": known["free_bytes"]}))


def _facts(job: str, setting: Setting) -> tuple[dict[str, Any] | None, str]:
    child, status = Child(job, setting), None
    try:
        with suppress(subprocess.TimeoutExpired):
            status = child.process.wait(_OPENING_SECONDS)
    finally:
        output = child.close()
    if status == 0:
        return json.loads(next(line for line in output.splitlines() if line.startswith('{"card"'))), output
    ending = "took too long" if status is None else f"ended with status {status}"
    return None, output.strip() or f"Opening the card {ending}."


def _run_stages(setting: Setting, stages: Sequence[Stage], deadline: float, test_seconds: float) -> None:
    journal, building = setting.journal, False
    stages = [stage for stage in stages if not journal.is_finished(stage.name)]
    with ExitStack() as background:
        for index, stage in enumerate(stages):
            start = time.monotonic()
            seconds = min(deadline - start, _STAGE_SECONDS, test_seconds if stage.tests else _STAGE_SECONDS)
            if seconds <= 0 or (stage.follows and not journal.is_finished(stage.follows)):
                continue
            # llama.cpp takes minutes to build, so it gets the cores that untimed stages leave idle.
            was_building, building = building, not (stage.timed or setting.llama_bench) and _PEER in stages[index:]
            if not building:
                background.close()
            elif not was_building:
                background.callback(Child("build", setting).close)
            run_stage(setting, stage, _worker_count(setting) if stage.shared else 1, start + seconds)
            taken = time.monotonic() - start
            test_seconds -= taken * stage.tests
            print(f"{stage.name}: {report.progress(journal, stage.name)} ({taken:.0f} s)", flush=True)
            report.write(setting)


def _worker_count(setting: Setting) -> int:
    room = min(setting.facts["free_bytes"], psutil.virtual_memory().available) // _WORKER_BYTES
    return max(int(min(setting.facts["cores"], _MOST_WORKERS, room)), 1)


def run_stage(setting: Setting, stage: Stage, workers: int, deadline: float) -> None:
    """A worker that dies is replaced. What the deadline cuts short is left for the next call."""
    journal, variables = setting.journal, {"OMP_NUM_THREADS": "1"} if stage.shared else {}
    children: dict[Child, set[str]] = {}

    def taken() -> set[str]:
        return {record.item for record in journal.records(stage.name)}

    def start() -> None:
        before = taken()
        children[Child(stage.name, setting, **variables)] = before

    try:
        for _ in range(workers):
            start()
        while children and time.monotonic() < deadline:
            time.sleep(0.05)
            for child in [child for child in children if child.process.poll() is not None]:
                before, process = children.pop(child), child.process
                last = "\n".join([*child.close().splitlines()[-_LAST_LINES:], f"Status: {process.returncode}"])
                for record in journal.records(stage.name):
                    if record.status == "started" and record.value == process.pid:
                        journal.add(Record(stage.name, record.item, "crashed", last))
                now, remaining = taken(), journal.remaining(stage.name)
                if SETTING_UP in now or (remaining is not None and now.issuperset(remaining)):
                    continue
                if now == before:  # a new process would only end in the same way
                    journal.add(Record(stage.name, SETTING_UP, "crashed", last))
                else:
                    start()
    finally:
        for child in children:
            child.close()
        journal.forget(lambda record: record.status == "started")
