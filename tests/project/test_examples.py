"""Runs the manual's Python, its commands, and the changes that it walks a contributor through."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_adapters import random_adapter

from seamline.benchmarks.shapes import write_shape
from seamline.cli.main import execute
from seamline.models.common.registry import withdraw
from seamline.passes.plugin_rewrites import REGISTERED

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "qwq.gguf": ("qwq-32b", "Q4_K_M"),
    "qwq-32b-Q4_K_M.gguf": ("qwq-32b", "Q4_K_M"),
    "llama.gguf": ("llama-3.1-8b", "Q8_0"),
    "quants/llama-Q4_K_M.gguf": ("llama-3.1-8b", "Q4_K_M"),
    "quants/llama-Q8_0.gguf": ("llama-3.1-8b", "Q8_0"),
}
OTHER_PROGRAMS = ("pip ", "python3 scripts/", "mkdir ", "python -m benchmarks.", "torchrun ", "export ", ".ci/")
NOT_RUN = (
    "seamline serve",  # it would take the page's port; the `server` fixture runs it on a free one
    "seamline check smollm2",
    "seamline check large-scores",
)


def blocks(*languages, pages=PAGES):
    for page in pages:
        found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
        yield from ((page.stem, text) for language, text in found if language in languages)


def each(examples):
    return pytest.mark.parametrize("text", [pytest.param(text, id=page) for page, text in examples])


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny):
    """Those that the pages name."""
    folder = tmp_path_factory.mktemp("examples")
    (folder / "quants").mkdir()
    for name, shape in SHAPES.items():
        write_shape(*shape, folder / name)
    shutil.copy(tiny, folder / "model.gguf")
    for seed, name in enumerate(("terse.gguf", "polite.gguf")):
        random_adapter(tiny, folder / name, seed=seed)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "book.txt").write_text("It was a dark and stormy night.")
    return folder


@pytest.fixture
def run(files, template, monkeypatch, capsys):
    """The status and output of a command. A tiny model stands in for any that it would run."""
    monkeypatch.chdir(files)

    def call(line):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
        _, command, *words = shlex.split(line, comments=True)
        words = ["model.gguf" if word in (SMOLLM2, "MODEL", "SMALLER_MODEL") else word for word in words]
        brief = ["--chat-template-file", str(template), "-n", "4"] if command == "run" else []
        return execute([command, *words, *brief]), *capsys.readouterr()

    return call


@each(blocks("python"))
def test_python_runs(text, files, monkeypatch, capsys, request):
    monkeypatch.chdir(files)
    if "base_url" in text:
        assert re.search(r'"http://127.0.0.1:8080(/v1)?"', text)
        text = text.replace("http://127.0.0.1:8080", request.getfixturevalue("server").url)
        monkeypatch.setenv("no_proxy", "*")
    try:
        exec(text, {"__name__": "example"})
    finally:
        withdraw("example")
        REGISTERED.clear()
    assert bool(capsys.readouterr().out) == ("print(" in text)


@each((page, text) for page, text in blocks("sh") if re.search("^seamline ", text, re.MULTILINE))
def test_commands_run(text, run):
    for line in text.replace("\\\n", "").splitlines():
        if not line.startswith(OTHER_PROGRAMS + NOT_RUN):
            command = re.sub(r"^cat \S+ \| ", "", line)  # every command gets some piped text
            assert command.startswith("seamline ")
            status, _, errors = run(command)
            assert status == 0, f"{line}\n{errors}"


def transcripts():
    for page, text in blocks("", "console"):
        parts = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]
        yield from ((page, part) for part in parts if part.startswith("seamline ") and not part.startswith(NOT_RUN))


def comparable(text):
    """The host's sizes depend on its instruction set and threads."""
    lines = [re.sub(r"[\d,.]+", "N", line) if line.startswith("  cpu ") else line for line in text.strip().splitlines()]
    return "\n".join(" ".join(line.split()) for line in lines)


@each(transcripts())
def test_commands_print_what_is_shown(text, run):
    line, _, shown = text.partition("\n")
    printed = comparable(run(line)[1])
    pattern = ".*".join(re.escape(part.strip()) for part in comparable(shown).split("..."))
    assert re.fullmatch(pattern, printed, re.DOTALL), f"{line} now prints:\n{printed}"


def test_no_command_hides_in_a_block_that_is_not_run():
    assert [page for page, text in blocks("") if re.search("^seamline ", text, re.MULTILINE)] == []


def apply(change, folder):
    name, *lines = change.splitlines()
    before, after = ("\n".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    path = folder / name
    if not before:
        path.write_text(after + "\n", "utf-8")
        return
    source = path.read_text("utf-8")
    assert source.count(f"\n{before}") == 1, f"{name} must have this once:\n{before}"
    path.write_text(source.replace(f"\n{before}", f"\n{after}"), "utf-8")


def test_the_contributors_changes_work(tmp_path):
    copy, tour = tmp_path / "seamline", [ROOT / "docs" / "extending.md"]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    for _, text in blocks("diff", pages=tour):
        for change in re.split(r"^\+\+\+ ", text, flags=re.MULTILINE)[1:]:
            apply(change, copy)
    (tmp_path / "sessions.txt").write_text("\n".join(text for _, text in blocks("pycon", pages=tour)), "utf-8")
    paths = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(copy / "tests")])}
    command = [sys.executable, "-m", "doctest", "-v", "sessions.txt"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"\n[1-9]\d* passed", done.stdout), done.stdout + done.stderr
