"""The tests marked `gpu`. The stage `ops` takes those of the op table, and `tests` all others."""

import re
from functools import partial

import pytest

from ...processes import BenchmarkError
from ..worker import Item, NotApplicableError, Worker

_OPS = "tests/cuda/test_cuda_ops.py"
_FIRST = ("replay", "convolve-", "recur-", "cuda_state")
"""Words in the names of those that a short run must reach."""
_NO_ORACLE = re.compile(
    r"^E .*(Unrecognized model identifier: \w+|No module named 'sentence_transformers')", re.MULTILINE
)
_REHEARSED = "test_cuda_ops or test_cuda_expressions"


class _Plugin:
    """pytest collects, and the worker decides what runs."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._problems: list[str] = []
        self._uncollected: dict[str, Item] = {}
        self.ran = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._uncollected[report.nodeid] = partial(_fail, report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._problems.append(report.longreprtext)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        tests = sorted(session.items, key=lambda test: [word not in test.nodeid for word in _FIRST])
        items = {test.nodeid: partial(self._run, test) for test in tests[: self._worker.setting.workload.cases]}
        if items or self._uncollected:
            self._worker.run({**self._uncollected, **items})
            self.ran = True
        return True

    def _run(self, test: pytest.Item) -> None:
        self._problems.clear()
        test.ihook.pytest_runtest_protocol(item=test, nextitem=None)  # another process may take the next
        if lack := _NO_ORACLE.search(problems := "\n".join(self._problems)):
            raise NotApplicableError(f"What it compares with is missing or too old. {lack[1]}")
        if self._problems:
            _fail(problems)


def _fail(message: str) -> None:
    raise BenchmarkError(message)


def run(worker: Worker) -> None:
    files = [_OPS] if worker.stage == "ops" else ["tests/cuda", f"--ignore={_OPS}"]
    marks = ["-m", "interpreter and not slow", "-k", _REHEARSED] if worker.setting.rehearse else ["-m", "gpu"]
    run_selection(worker, [*files, *marks])


def run_selection(worker: Worker, selection: list[str]) -> None:
    # Capturing only Python's streams leaves a crash's last words to the driver.
    flags = ["-q", "--tb=short", "--capture=sys", "--no-summary", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    status = pytest.main([*flags, *selection], plugins=[plugin := _Plugin(worker)])
    if not plugin.ran:
        raise BenchmarkError(f"pytest ran none of `{' '.join(selection)}` (status {status}). log.txt says why.")
