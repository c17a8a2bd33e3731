"""Where the prompt comes from, and how it is read."""

import json
import os
import re
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import seamline
from seamline.benchmarks import llama_cpp
from seamline.cli import prompts
from seamline.engine import text_files
from seamline.engine.llm import LLM


@pytest.fixture
def asked(cli, tiny, monkeypatch):
    """The prompt and keywords that reach the model, and the notes on the way."""

    def ask(*arguments, piped=b""):
        calls = []

        def record(_, prompt, keywords, keeps_thinking):
            calls.append((prompt, keywords))
            raise seamline.SeamlineError("far enough")

        monkeypatch.setattr(LLM, "_begin", record)
        err = cli("run", tiny, "--devices", "reference", *arguments, piped=piped).err
        return *calls[0], err.removesuffix("error: far enough\n")

    return ask


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["Sum up:"], b"", "Sum up:"),
        (["Sum up:"], b" \n", "Sum up:"),
        (["Sum up:"], b"\xef\xbb\xbf a\r\nb\r\n", "Sum up:\n\n a\nb"),
        ([""], b"a\n", "a"),
        (["-5 degrees = cold?"], b"", "-5 degrees = cold?"),
        (["--", "--raw"], b"", "--raw"),
        ([r"a\nb"], b"", r"a\nb"),
        (["-p", r"a\nb", "--escape"], b"", "a\nb"),
        (["-p", r"a\nb", "-e", "--no-escape"], b"", r"a\nb"),
        (["-e"], rb"a\tb", "a\tb"),
        (["-e", r"a\tb"], rb"C:\new", "a\tb\n\nC:\\new"),
    ],
)
def test_the_prompt_that_the_model_gets(asked, arguments, piped, prompt):
    assert asked("--raw", *arguments, piped=piped) == (prompt, {}, "")


def test_escapes_apply_to_the_system_message_and_to_stops(asked):
    messages, keywords, _ = asked("-e", "-sys", r"a\n", "-r", r"\n", "b")
    assert ([each["content"] for each in messages], keywords) == (["a\n", "b"], {"stop": ["\n"]})


def test_p_leaves_stdin_alone_and_says_so(asked):
    prompt, _, notes = asked("--raw", "-p", "Sum up:", piped=b"notes")
    assert (prompt, sys.stdin.buffer.read()) == ("Sum up:", b"notes")
    assert re.fullmatch(r'note: -p leaves stdin unread\..*`seamline run MODEL "prompt"`\.\n', notes)


@pytest.mark.parametrize(
    ("written", "ended", "noted"), [(b"notes", True, True), (b"", False, True), (b"", True, False)]
)
def test_a_pipe_gets_the_note_unless_it_ended_empty(monkeypatch, capsys, written, ended, noted):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        writer.write(written)
        if ended:
            writer.close()
        assert prompts.given_prompt(None, "x", None, escape=False) == "x"
    assert ("leaves stdin unread" in capsys.readouterr().err) == noted


def test_a_slow_writer_is_waited_for_with_a_note(program, tiny):
    command = [*program, "run", tiny, "--devices", "reference", "--raw", "-n", "1", "-l", "64+100", "ab"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stderr.readline().startswith("note: waiting for the piped text")
        assert "[prompt: 6 tokens" in process.communicate("cd\n")[1]


def test_a_marker_is_text_with_a_note_until_it_is_parsed(cli, tiny):
    tokenizer = seamline.load_tokenizer(tiny)
    marker = next(iter(tokenizer._markers.control.ids))
    run = ("run", tiny, "--devices", "reference", "--raw", "-n", 1, "-l", "64+100", f"a{marker}")
    note, counts = cli(*run).err.splitlines()
    assert marker in note and "--parse-special" in note and counts.startswith(f"[prompt: {1 + len(marker)} tokens")
    assert cli(*run, "--parse-special").err.startswith("[prompt: 2 tokens")


def escape_by_escape(text):
    named = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}

    def meaning(found):
        return bytes.fromhex(found[2].decode()) if found[2] else named.get(found[1], found[1])

    return re.sub(rb"""\\(?:([nrt'"\\])|x([0-9a-fA-F]{2}))""", meaning, text.encode())


@given(st.lists(st.sampled_from([*"\\\\\\nrtxu0a5c'\"é\n😀", r"\xc3\xa9"])).map("".join))
@example("a" * 65535 + r"\\n\n")
@example(r"\\\q" * 20000)
def test_escapes_are_read_from_left_to_right(text):
    try:
        wanted = escape_by_escape(text).decode()
    except UnicodeDecodeError:
        with pytest.raises(seamline.OptionError, match="not UTF-8"):
            prompts.unescape(text)
    else:
        assert prompts.unescape(text) == wanted


@pytest.mark.programs
def test_escapes_are_llama_cpps():
    text, model = r"""a\nb\t\r\'\"\\n \\\n \q \u00e9 \0 \xc3\xa9\x41 \xg1 é """ + "\\", llama_cpp.smollm2_gguf("Q8_0")
    command = [llama_cpp.program("llama-tokenize"), "-m", model, "--ids", "-p", text]
    ids = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert prompts.unescape(text) == seamline.load_tokenizer(model).decode(ids)


@pytest.mark.parametrize(("piece", "escape"), [("line\r\n", False), ("word ", False), (r"\q ", True)])
def test_a_long_prompt_is_read_with_few_copies(tmp_path, monkeypatch, piece, escape):
    monkeypatch.setattr(text_files, "MAX_BYTES", size := 1 << 20)  # that much is reserved, though never touched
    (path := tmp_path / "long.txt").write_bytes(piece.encode() * (size // len(piece)))
    tracemalloc.start()
    try:
        prompts.given_prompt(None, None, str(path), escape)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * size
