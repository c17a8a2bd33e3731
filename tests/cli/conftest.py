import io
import json
import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from seamline.cli.main import execute


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Without the user's settings, and put back afterwards: some flags export variables."""
    for name in [name for name in os.environ if name.startswith(("LLAMA_", "SEAMLINE_API_KEY"))]:
        monkeypatch.delenv(name)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, with `piped` on its stdin."""

    def call(*arguments, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        capsys.readouterr()
        return Outcome(execute([str(argument) for argument in arguments]), *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def program():
    return [sys.executable, "-m", "seamline"]
