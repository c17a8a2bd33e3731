"""A command that is interrupted, killed or short of threads leaves no traceback and no file."""

import os
import signal
import subprocess
import sys
import threading

import pexpect
import pytest

from seamline.engine import loading
from seamline.errors import ModelFileError

PROGRAM = """
import signal, sys
{prelude}
from seamline.cli.main import main
main()
"""
ON_IMPORT = """
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder())
"""
INSTEAD_OF_PLANNING = """
from seamline.engine import loading
def plan(*_, **__):
    {mishap}
    raise SystemExit("went on")
loading.plan = plan
"""


def ended(prelude, *arguments, **variables):
    command = [sys.executable, "-c", PROGRAM.format(prelude=prelude), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | variables)
    return done.returncode, done.stderr


# NumPy's extension imports `datetime`, and would report an interrupt as a broken installation.
@pytest.mark.parametrize("module", ["seamline.cli.signals", "seamline.errors", "click", "datetime", "numpy.linalg"])
def test_ctrl_c_during_an_import(tiny, module):
    assert ended(ON_IMPORT.format(module=module), "plan", tiny) == (130, "")


def test_nothing_is_imported_before_ctrl_c_can_be_caught():
    script = "import sys; before = {*sys.modules}; import seamline.cli.main; print(*sorted({*sys.modules} - before))"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [
        b"seamline",
        b"seamline.cli",
        b"seamline.cli.main",
    ]


@pytest.mark.parametrize(
    "mishap",
    [
        "type('Doomed', (), {'__del__': lambda _: signal.raise_signal(signal.SIGINT)})()",
        "import ctypes; ctypes.CDLL(None).abs(type('Slow', (), "
        "{'_as_parameter_': property(lambda _: signal.raise_signal(signal.SIGINT))})())",
    ],
    ids=["finalizer", "ctypes"],
)
def test_ctrl_c_where_python_would_lose_or_rename_it(tiny, mishap):
    assert ended(INSTEAD_OF_PLANNING.format(mishap=mishap), "plan", tiny) == (130, "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_kill_while_a_file_is_written_leaves_none_of_it(tiny, tmp_path, number):
    prelude = f"signal.signal({number}, signal.SIG_DFL); import os; os.fsync = lambda _: signal.raise_signal({number})"
    assert ended(prelude, "plan", tiny, "--html", tmp_path / "plan.html") == (-number, "")
    assert list(tmp_path.iterdir()) == []


def test_a_kill_while_a_kernel_is_stored_leaves_none_of_it(tiny, tmp_path):
    prelude = "import os; os.replace = lambda *_: os.kill(os.getpid(), signal.SIGTERM)"
    assert ended(prelude, "run", tiny, "--raw", "-p", "x", SEAMLINE_CACHE_DIR=str(tmp_path))[0] == -signal.SIGTERM
    assert (tmp_path / "kernels").exists() and list(tmp_path.rglob("*.partial")) == []


def test_a_kill_does_not_wait_for_native_code(tiny):
    stuck = (
        "import hashlib, os, threading, seamline.cli.signals; seamline.cli.signals._UNWINDING_SECONDS = 0; "
        "threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start(); "
        "hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"
    )
    assert ended(INSTEAD_OF_PLANNING.format(mishap=stuck), "plan", tiny) in ((143, ""), (-signal.SIGTERM, ""))


def test_what_nohup_ignores_stays_ignored(tiny):
    prelude = INSTEAD_OF_PLANNING.format(mishap="signal.raise_signal(signal.SIGHUP)")
    assert ended(f"signal.signal(signal.SIGHUP, signal.SIG_IGN){prelude}", "plan", tiny) == (1, "went on\n")


def test_more_threads_than_the_address_space_holds(tiny):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))"
    status, err = ended(prelude, "run", tiny, "--raw", "-p", "x", "-t", "1000", OPENBLAS_NUM_THREADS="1")
    assert (status, err.count("\n")) == (1, 1) and err.startswith("error: ") and "ulimit" in err


def test_a_progress_bar_without_its_thread_gives_the_terminal_back(tiny, tmp_path):
    (tmp_path / "text").write_text("Some text to score.")
    script = PROGRAM.format(prelude="import threading; threading.stack_size(1 << 60)")
    arguments = ["perplexity", str(tiny), "--devices", "reference", "-f", str(tmp_path / "text")]
    with pexpect.spawn(sys.executable, ["-c", script, *arguments], env=os.environ | {"TERM": "xterm"}) as terminal:
        shown = terminal.read()
    assert terminal.exitstatus == 1 and b"refused to start another thread" in shown and b"Traceback" not in shown
    assert shown.count(b"\x1b[?25l") == shown.count(b"\x1b[?25h")  # the cursor


def without_a_thread(*_, **__):
    usual = threading.stack_size(1 << 60)
    try:
        threading.Thread().start()
    except RuntimeError as error:
        raise ModelFileError("The hub cannot be reached.") from error
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize(
    ("work", "cause"), [(without_a_thread, "another thread"), (lambda *_, **__: bytes(1 << 60), "Memory ran out")]
)
def test_a_shortage_in_a_library_is_named_as_the_cause(cli, tiny, monkeypatch, work, cause):
    monkeypatch.setattr(loading, "plan", work)
    status, _, err = cli("plan", tiny)
    assert (status, err.count("\n")) == (1, 1) and cause in err and "ulimit" in err
