"""The ways to install, each into a fresh environment outside the checkout, and what a missing extra then says."""

import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
import venv

import pytest
from source_tree import ROOT, build_wheel, copy_source

from seamline.errors import EXTRAS

MAIN_JOB = ("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "What is the capital of France?", "--temp", "0")
SLOW_TO_IMPORT = {"numpy", "llvmlite", "torch", "gguf", "tokenizers", "jinja2", "huggingface_hub", "networkx", "rich"}


class Environment:
    """Its programs see nothing of the checkout, no kernel that was compiled earlier, and no other program."""

    def __init__(self, folder, requirement, *, with_pip=False):
        venv.create(folder / "with space", with_pip=with_pip, symlinks=os.name != "nt")
        self.folder, self.programs = folder, folder / "with space" / ("Scripts" if os.name == "nt" else "bin")
        self.variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
        pip = [sys.executable, "-m", "pip", "--python", self.programs.parent]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", requirement], env=self.variables, check=True)
        self.variables |= {"PATH": str(self.programs), "SEAMLINE_CACHE_DIR": str(folder / "cache")}

    def run(self, program, *arguments, **variables):
        command, variables = [self.programs / program, *arguments], self.variables | variables
        return subprocess.run(command, cwd=self.folder, env=variables, input="", capture_output=True, text=True)

    def check_main_job(self):
        assert self.run("python", "-c", "import torch").stderr.endswith("No module named 'torch'\n")
        assert str(self.folder) in self.run("python", "-c", "import seamline; print(seamline.__file__)").stdout
        job = self.run("seamline", *MAIN_JOB, "-n", "8")
        assert job.stdout.startswith("The capital of France is Paris"), job.stderr


def offered_command(message, extra):
    found = re.search(f"Install the {extra} extra with `(.*?)`", message)
    assert found, message
    return shlex.split(found[1])


@pytest.mark.programs
def test_a_wheel_runs_the_main_job_and_names_each_missing_extra(tmp_path, tiny):
    fresh = Environment(tmp_path, build_wheel(tmp_path))
    fresh.check_main_job()
    with socket.create_server(("127.0.0.1", 0)) as master:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(master.getsockname()[1])}
        as_a_rank = fresh.run("seamline", "plan", tiny, WORLD_SIZE="2", RANK="0", **address)
    for extra, failed in {
        "server": fresh.run("seamline", "serve", tiny, "--port", "0"),
        "cuda": fresh.run("seamline", "plan", tiny, "--devices", "cuda:0", TRITON_INTERPRET="1"),
        "cluster": as_a_rank,
    }.items():
        assert failed.returncode == 1 and failed.stderr.count("\n") == 1, failed.stderr
        python, *command = offered_command(failed.stderr, extra)
        assert python.startswith(str(fresh.programs)) and command == ["-m", "pip", "install", *EXTRAS[extra]]
    assert offered_command(fresh.run("seamline", "devices").stdout, "cluster")


@pytest.mark.programs
@pytest.mark.slow
def test_a_git_url_runs_the_main_job(tmp_path):
    copy_source(source := tmp_path / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    Environment(tmp_path, f"git+{source.as_uri()}").check_main_job()


@pytest.mark.slow
def test_the_command_that_an_error_offers_mends_it(tmp_path):
    fresh = Environment(tmp_path, build_wheel(tmp_path), with_pip=True)
    serve = ("seamline", "serve", "./absent.gguf", "--port", "0")
    installed = fresh.run(*offered_command(fresh.run(*serve).stderr, "server"))
    assert installed.returncode == 0, installed.stderr
    assert "absent.gguf" in fresh.run(*serve).stderr  # by then the server is listening


def test_the_extras_that_errors_name_are_the_projects():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    del declared["test"]
    assert {extra: tuple(line.partition(";")[0] for line in lines) for extra, lines in declared.items()} == EXTRAS


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["serve", "--help"]], ids=" ".join)
def test_help_imports_nothing_slow(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "seamline", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +([\w.]+)$", done.stderr, re.MULTILINE))
    assert "Usage: seamline" in done.stdout and "click" in imported
    assert not imported & {*SLOW_TO_IMPORT, "fastapi", "seamline.engine", "seamline.graph"}
