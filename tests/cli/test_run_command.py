import os
import re
import subprocess

import pytest

import seamline

GREEDY = ("--temp", 0, "-n", 12, "--ignore-eos")
# In the tiny model's vocabulary: `a`, and the byte 0xFF, which is no UTF-8 and so prints as U+FFFD.
ONLY_A, ONLY_INVALID = ("-l", "64+100"), ("-l", "187+100")
TEXT = 'Résumé:\nfirst, "quoted"\n\nsecond'


@pytest.fixture(scope="module")
def continuation(tiny):
    with seamline.load(tiny) as llm:
        yield lambda text: llm.generate(text, temperature=0, max_tokens=12, ignore_eos=True).text + "\n"


def test_smollm2_answers_on_stdout_without_torch(program):
    question = ["-p", "What is the capital of France?", "--temp", "0", "-n", "24"]
    done = subprocess.run(
        [*program, "run", "HuggingFaceTB/SmolLM2-135M-Instruct", *question],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.startswith("The capital of France is Paris.")
    assert "[prompt: " in done.stderr and "[prompt: " not in done.stdout
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert "llvmlite" in imported and not imported & {"torch", "transformers"}


def test_a_reply_is_written_piece_by_piece(cli, tiny, monkeypatch):
    pieces = []
    monkeypatch.setattr("seamline.cli.terminal.display.result", lambda text, end="\n": pieces.append(text + end))
    assert cli("run", tiny, "--raw", "-p", "x", "-n", 3, *ONLY_A).status == 0
    assert pieces == ["a", "a", "a", "\n"]


def test_raw_continues_the_text(cli, tiny, continuation):
    status, out, err = cli("run", tiny, "--raw", "-p", TEXT, *GREEDY)
    assert (status, out) == (0, continuation(TEXT))
    assert re.fullmatch(rf"\[prompt: {len(TEXT.encode())} tokens in .* s; reply: 12 tokens.*\]\n", err)


def test_the_template_wraps_the_system_message_and_the_prompt(cli, tiny, template, continuation):
    chat = ("run", tiny, "--chat-template-file", template, "-p", "Hi", *GREEDY)
    assert cli(*chat).out == continuation("<u>Hi\n<a>")
    assert cli(*chat, "-sys", "Be brief").out == continuation("<s>Be brief\n<u>Hi\n<a>") != cli(*chat).out


@pytest.mark.parametrize(
    ("encoding", "line_end"),
    [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")],
)
def test_files_and_pipes_read_alike_however_they_were_saved(
    cli, tiny, template, continuation, tmp_path, encoding, line_end
):
    def saved(name, text):
        (tmp_path / name).write_bytes(f"{text}\n".replace("\n", line_end).encode(encoding))
        return tmp_path / name

    prompt, chat = saved("my prompt.txt", TEXT), saved("chat.jinja", template.read_text())
    assert cli("run", tiny, "--raw", "-f", prompt, *GREEDY).out == continuation(TEXT)
    assert cli("run", tiny, "--raw", *GREEDY, piped=prompt.read_bytes()).out == continuation(TEXT)
    assert cli("run", tiny, "-p", "Hi", "--chat-template-file", chat, *GREEDY).out == continuation("<u>Hi\n<a>")
    system = ("--chat-template-file", chat, "-sysf", prompt)
    assert cli("run", tiny, "Hi", *system, *GREEDY).out == continuation(f"<s>{TEXT}\n<u>Hi\n<a>")
    grammar, schema = saved("g.gbnf", '# two rules\nroot ::= "a" b\nb ::= "b"'), saved("s.json", '{\n"const": [7]\n}')
    assert cli("run", tiny, "--raw", "x", "--grammar-file", grammar).out == "ab\n"
    assert cli("run", tiny, "--raw", "x", "-jf", schema).json == [7]


def test_sampling_flags_reach_the_sampler(cli, tiny):
    def reply(*flags):
        return cli("run", tiny, "--raw", "-p", "x", "-n", 16, "--ignore-eos", *flags).out

    assert reply("-s", 1) == reply("--seed", 1) != reply("-s", 2)
    assert reply("--top-k", 1) == reply("--temp", 0) != reply("--temp", 0, "--repeat-penalty", 50)
    assert reply(*ONLY_A) == "a" * 16 + "\n"
    assert reply(*ONLY_A, "-r", "aa") == "\n"


def test_a_reply_that_fills_the_context_says_so(cli, tiny):
    status, out, err = cli("run", tiny, "--raw", "-p", "1234", "-c", 32, "-n", -1, *ONLY_A)
    assert (status, out) == (0, "a" * 29 + "\n")
    assert "the context of 32 is full" in err
    assert "is full" not in cli("run", tiny, "--raw", "-p", "1234", "-c", 32, "-n", 5, *ONLY_A).err


def test_choices_and_warnings_go_to_stderr(cli, tiny):
    devices = ("--devices", "sim/no-rope,sim")
    status, out, err = cli("run", tiny, "--raw", "-p", "x", "-n", 2, *ONLY_A, *devices)
    assert (status, out) == (0, "aa\n")
    assert "warning: sim:0 declined rope" in err and "note: 1 of 2 cards used" in err


@pytest.fixture
def endless(program, tiny):
    return [*program, "run", tiny, "--devices", "reference", "--raw", "-p", "x", "-c", "50000"]


def test_a_closed_pipe_ends_the_run_quietly(endless):
    with subprocess.Popen([*endless, *ONLY_A], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b"aaa"
        process.stdout.close()
        complaints = [line for line in process.stderr if not line.startswith(b"warning: the context")]
    assert (process.returncode, complaints) == (141, [])


def test_a_terminal_that_is_not_utf8_gets_question_marks(endless):
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*endless, "-n", "3", *ONLY_INVALID], capture_output=True, env=ascii_only)
    assert (done.returncode, done.stdout) == (0, b"???\n")


def test_output_that_cannot_be_written_is_one_error(program, tiny):
    with open(tiny, "rb") as read_only:
        done = subprocess.run([*program, "plan", tiny], stdout=read_only, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"error: Cannot write the output: .*\n", done.stderr)
