import shlex
import sys

import pytest
from tiny_gguf import write_tiny

from seamline.cli.main import execute

MODEL_COMMANDS = ["run --raw -p x", "plan", "graph", "check", "bench"]


@pytest.fixture
def refused(cli, tiny, tmp_path, monkeypatch):
    """Runs a command line among some bad files. It must fail with one line, which this returns."""
    monkeypatch.chdir(tmp_path)
    files = {
        "tiny.gguf": tiny.read_bytes(),
        "alien.gguf": tiny.read_bytes().replace(b"llama", b"alien"),
        "page.gguf": b"<!DOCTYPE html><html>Sign in</html>",
        "notes.txt": b"Just some notes, and not a model at all.",
        "empty.txt": b"\r\n",
        "latin.txt": "café".encode("latin-1"),
        "wide.txt": "Hello".encode("utf-16-le"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    def call(line, piped=b""):
        status, out, err = cli(*shlex.split(line), piped=piped)
        assert status != 0 and out == ""
        assert err.startswith("error: ") and err.count("\n") == 1
        return err

    return call


@pytest.mark.parametrize("command", MODEL_COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("absent.gguf", ["absent.gguf"]),
        ("notes.txt", ["notes.txt", "GGUF"]),
        ("page.gguf", ["web page"]),
        ("alien.gguf", ["'alien'", "llama"]),
        ("", ["Missing argument 'MODEL'"]),
        ("tiny.gguf -ctk q3", ["'q3'", "q8_0"]),
        ("tiny.gguf -c many", ["'-c'", "integer"]),
        ("tiny.gguf --devices gpu", ["'gpu'", "cuda"]),
        ("tiny.gguf --devices cuda@24", ["'cuda@24'", "24GiB"]),
        ("tiny.gguf -ot nothing=CPU", ["'nothing' matches no tensor", "token_embd.weight"]),
        ("tiny.gguf --devices sim,sim -ts 1,1,1", ["3 shares", "sim:0, sim:1"]),
        ("tiny.gguf --devices sim/no-rope --strict", ["strict", "declined rope"]),
        ("tiny.gguf --contxt 8", ["Did you mean --context?"]),
        ("tiny.gguf --strict=no", ["takes no value"]),
        ("tiny.gguf -c", ["-c needs a value"]),
    ],
)
def test_every_command_refuses(refused, command, arguments, phrases):
    message = refused(f"{command} {arguments}")
    assert [phrase for phrase in phrases if phrase not in message] == []


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("fly", "No such command 'fly'"),
        (f"run tiny.gguf --raw -c 32 -p {'x' * 40}", "40 tokens, but the context holds 32"),
        ("run tiny.gguf -p x", "no chat template"),
        ("run tiny.gguf --raw", "The prompt is empty"),
        ("run tiny.gguf -p x -f notes.txt", "Use one of them"),
        ("run tiny.gguf x -p y", "The argument after the model and -p both"),
        ("run tiny.gguf x -sys y -sysf notes.txt", "Use one of them"),
        ("run tiny.gguf x --grammar y --grammar-file notes.txt", "Use one of them"),
        ("run tiny.gguf x -jf notes.txt", "notes.txt is not JSON"),
        ("run tiny.gguf x --grammar-file empty.txt", "empty.txt given for --grammar-file is empty"),
        (r"run tiny.gguf -e '\xff'", "Spell whole characters"),
        ("run tiny.gguf x --raw -cnv", "holds no conversation"),
        ("run tiny.gguf x --port 1", "It is for `seamline serve`"),
        ("run -m tiny.gguf -hf a/b x", "both name the model"),
        ("run -m tiny.gguf -hff c.gguf x", "Name the repository with -hf"),
        ("run tiny.gguf --raw -p x -sys y", "--raw uses no chat template"),
        ("run tiny.gguf --raw -p x --chat-template-file notes.txt", "--raw uses no chat template"),
        ("run tiny.gguf -p x --chat-template-file empty.txt", "empty.txt given for chat_template_file is empty"),
        ("run tiny.gguf -f absent.txt", "absent.txt"),
        ("run tiny.gguf -f latin.txt", "not UTF-8 text (see byte 3)"),
        ("run tiny.gguf -f wide.txt", "NUL bytes"),
        ("run absent.gguf -p x --temp -1", "temperature"),
        ("run tiny.gguf -p x -l 5", "--logit-bias"),
        ("run tiny.gguf --raw -p x --devices cuda@24GiB", "cuda:0"),
        ("plan tiny.gguf --why (", "not a regular expression"),
        ("plan tiny.gguf --why nothing", "No node's name matches"),
        ("plan tiny.gguf --html absent/plan.html", "Create the folder"),
        ("graph tiny.gguf --after fusing", "The passes are: build, "),
        ("graph tiny.gguf --layer 3", "from 0 to 2"),
        ("graph tiny.gguf --phase train", "prefill, decode"),
        ("bench tiny.gguf -c 32 -p 40 -n 1", "a context of 40"),
        ("bench tiny.gguf -p 0 -n 0", "nothing to measure"),
    ],
)
def test_one_command_refuses(refused, line, phrase):
    assert phrase in refused(line)


def test_a_run_that_does_not_fit_is_refused_with_remedies(cli, tiny):
    status, out, err = cli("run", tiny, "--raw", "-p", "x", "--devices", "sim@1MiB", "-ngl", -1, "-c", 4096)
    assert (status, out) == (1, "")
    assert err.startswith("error: The model does not fit.\n  sim:0 is ") and "\n  --gpu-layers " in err


def test_damaged_weights_are_an_error_and_no_text(refused):
    write_tiny("nan.gguf", edit=lambda name, array: name == "blk.1.ffn_up.weight" and array.fill(float("nan")))
    assert "`seamline check`" in refused("run nan.gguf --raw -p x")


def test_closed_streams(tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", None)
    assert execute(["run", str(tiny)]) == 1
    assert "The prompt is empty" in capsys.readouterr().err
    monkeypatch.setattr(sys, "stderr", None)
    assert execute(["run", str(tiny)]) == 1
    assert capsys.readouterr().out == ""
