"""Through a pseudo-terminal that has a cursor and colours."""

import json
import os
import shlex
import signal
import sys

import pexpect
import pytest
from scripted_model import write_scripted

READY = "\x1b[?2004h"  # the editor asks for bracketed paste once it has the keyboard
GREEDY = ("--temp", 0, "-r", "\n")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model, tokenizer = write_scripted(tmp_path_factory.mktemp("scripted"), {"?": ["\x1b]0;title\x07", "\x9b2J\r"]})
    return [model, "--tokenizer", tokenizer, "-t", 1]


@pytest.fixture
def start(program, model, tmp_path):
    children = []

    def spawn(*flags, redirect="", program=program, **variables):
        homes = {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
        command = f"exec {shlex.join(map(str, [*program, 'run', *model, *flags]))} {redirect}"
        options = {"env": os.environ | homes | variables, "cwd": tmp_path, "timeout": 60, "encoding": "utf-8"}
        children.append(pexpect.spawn("sh", ["-c", command], **options))
        children[-1].delaybeforesend = None
        return children[-1]

    yield spawn
    for child in children:
        child.close(force=True)


def press(child, *inputs):
    for keys in inputs:
        child.expect_exact(READY)
        child.send(keys)


def end(child):
    press(child, "\x04")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def asked(path):
    return [each["content"] for each in json.loads(path.read_text())["messages"] if each["role"] == "user"]


def test_editing_pasting_and_a_private_history(start, tmp_path):
    child = start(*GREEDY)
    press(child, "never sent\x03", "a\x1b\rb\r")
    child.expect_exact("\x1b[2mTwo cities.\x1b[0m\r\n\r\nI will look.")
    press(child, "\x1b[200~/* c\r\td */\r\x1b[201~e\r", '"""f\rg"""\r', "/claer\r", "/sa\t")
    child.expect_exact("ve")
    child.send(" one.json\r")
    end(child)
    assert asked(tmp_path / "one.json") == ["a\nb", "/* c\n\td */\ne", "f\ng"]
    history = tmp_path / "seamline" / "history"
    assert history.stat().st_mode & 0o777 == 0o600 and "never sent" not in history.read_text()

    child = start(*GREEDY, redirect="> replies")
    press(child, "")
    child.expect_exact(">")
    child.send("\x12/* c")
    child.expect_exact("*/")
    child.send("\r")
    child.send("\r")
    press(child, "/save two.json\r")
    end(child)
    assert asked(tmp_path / "two.json") == ["/* c\n\td */\ne"]
    assert (tmp_path / "replies").read_text() == "<think>Two cities.</think>I will look.\n"


@pytest.mark.slow
def test_ctrl_c_stops_a_reply_and_kill_restores_the_terminal(start, tmp_path):
    child = start("--no-history", "-c", 100_000, "-l", "64+10000")
    press(child, "one\r")
    child.expect_exact("aaa")
    child.sendintr()
    press(child, "/help\r")
    child.expect_exact("/read FILE")
    press(child, "")
    child.expect_exact(">")
    child.kill(signal.SIGTERM)
    child.expect_exact("\x1b[?2004l")
    child.expect(pexpect.EOF)
    child.close()
    assert child.signalstatus == signal.SIGTERM and not (tmp_path / "seamline").exists()


@pytest.mark.slow
def test_without_colour_thinking_stands_between_tags(start):
    shown = start("one", *GREEDY, NO_COLOR="1").read()
    assert "<think>Two cities.</think>\r\n\r\nI will look." in shown and "\x1b[2m" not in shown


def test_a_reply_cannot_steer_the_terminal_and_a_pipe_gets_it_unchanged(start, cli, model):
    shown = start("--raw", "?", "--temp", 0).read()
    assert r"\x1b]0;title\x07\x9b2J" + "\r\n" in shown and "\x1b]" not in shown
    assert cli("run", *model, "--raw", "?", "--temp", 0).out == "\x1b]0;title\x07\x9b2J\r\n"


HELD_PREFILL = """
import os, time
from seamline.cli.main import main
from seamline.engine.batching.stepper import Stepper

def land(self, land=Stepper._land):
    while self._steps == 3 and not os.path.exists("go"):
        time.sleep(0.01)
    land(self)

Stepper._land = land
main()
"""


@pytest.mark.slow
def test_a_long_prefill_shows_progress_on_stderr(start, tmp_path):
    flags = ("--raw", "x" * 99 + ":", "--batch", 16, *GREEDY)
    child = start(*flags, redirect="> reply", program=[sys.executable, "-c", HELD_PREFILL])
    child.expect("Reading the prompt.*32/100")
    (tmp_path / "go").touch()
    child.expect(pexpect.EOF)
    assert (tmp_path / "reply").read_text() == "<think>Two cities.</think>I will look.\n"
