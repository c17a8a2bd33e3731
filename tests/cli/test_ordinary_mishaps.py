"""What disks, pipes, signals and downloads do to a command."""

import os
import shutil
import subprocess
import sys

import pytest

import seamline
from seamline.engine import text_files
from seamline.text.tokenizer import tokenizer

QUANTIZE = """
import os, resource, signal, sys
from seamline.cli.main import main
from seamline.engine.weights import conversion

def midway(*arguments, pieces=conversion._pieces):
    if arguments[0].startswith("blk.1."):
        {mishap}
    yield from pieces(*arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it ignored
conversion._pieces = midway
main()
"""


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        ("signal.raise_signal(signal.SIGINT)", 130, ""),
        ("signal.raise_signal(signal.SIGTERM)", 130, ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 1, "error: Cannot write "),
    ],
)
def test_quantize_that_is_stopped_midway_leaves_things_as_they_were(tiny, tmp_path, mishap, status, message):
    out = tmp_path / "out.gguf"
    out.write_bytes(b"old")
    command = [sys.executable, "-c", QUANTIZE.format(mishap=mishap), "quantize", tiny, out, "f32"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:20]) == (status, message)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {out: b"old"}


def test_quantize_spares_a_model_that_was_named_by_its_folder(cli, tiny, tmp_path):
    model = shutil.copy(tiny, tmp_path / "model.gguf")
    status, _, err = cli("quantize", tmp_path, model, "f16")
    assert status == 1 and "is the model itself" in err
    assert model.read_bytes() == tiny.read_bytes()


def test_a_closed_pipe_for_notices_stops_nothing(program, tiny, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        assert subprocess.run([*program, "quantize", tiny, tmp_path / "out.gguf", "f32"], stderr=closed).returncode == 0


@pytest.mark.parametrize(
    ("content", "finding"),
    [
        (None, "is cut short"),
        (b"<!DOCTYPE html><html>Sign in</html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "is a Git LFS pointer"),
    ],
)
def test_a_bad_download_gets_one_message_before_any_allocation(cli, tiny, tmp_path, monkeypatch, content, finding):
    monkeypatch.setattr("seamline.engine.loading.Session", None)
    (path := tmp_path / "model.gguf").write_bytes(content or tiny.read_bytes()[:-100])
    status, out, err = cli("run", path, "--raw", "-p", "x")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"error: {path} {finding}")


@pytest.mark.parametrize("flag", ["-f", "--chat-template-file", "--plugin"])
def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, tiny, flag):
    status, _, err = cli("run", tiny, flag, "~$draft.txt", piped=b"x")
    assert status == 1 and "~$draft.txt" in err and "No such file" in err


def test_a_prompt_past_the_limit_is_refused(cli, tiny, tmp_path, monkeypatch):
    with (path := tmp_path / "huge.txt").open("wb") as file:
        file.truncate(text_files.MAX_BYTES + 1)
    assert "more than 64 MiB" in cli("run", tiny, "-f", path).err
    assert "more than 64 MiB" in cli("run", tiny, piped=path.read_bytes()).err
    monkeypatch.setattr(tokenizer, "MAX_TEXT_CHARACTERS", 9)
    with pytest.raises(seamline.OptionError, match="10 characters, and the limit is 9"):
        seamline.load_tokenizer(tiny).encode("a" * 10)
