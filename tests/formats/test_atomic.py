import subprocess
import sys

import pytest

from seamline.formats.atomic import replace_when_done

DIES_WHILE_WRITING = """
import os, sys
from seamline.formats.atomic import replace_when_done
with replace_when_done(sys.argv[1]):
    os._exit(0)
"""


def test_an_interrupt_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_when_done(tmp_path / "out"):
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_a_killed_writer_left_goes_at_the_next_attempt(tmp_path):
    subprocess.run([sys.executable, "-c", DIES_WHILE_WRITING, tmp_path / "out"], check=True)
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    (tmp_path / ".out.mine.partial").touch()
    with replace_when_done(tmp_path / "out") as partial:
        partial.write_text("new")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.mine.partial", "out"]


def test_a_living_writer_keeps_its_file(tmp_path):
    with replace_when_done(tmp_path / "out") as first:
        first.write_text("first")
        with replace_when_done(tmp_path / "out") as second:
            second.write_text("second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
