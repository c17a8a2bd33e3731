"""Use after `close` or `fork` works or is an error. It never crashes or hangs, and closing leaves nothing behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_gguf import write_tiny

SCENES = [
    "closed_from_inside_a_call,closed_while_in_use",
    "closed_without_the_collector,fifty_loads",
    "too_many_threads",
]
if hasattr(os, "fork"):
    SCENES.append("compiling_at_the_fork,idle_at_the_fork,busy_at_the_fork,on_a_card_at_the_fork")


@pytest.mark.parametrize("scenes", SCENES)
def test_lifetime(scenes, tmp_path):
    command = [sys.executable, Path(__file__).with_name("lifetime_script.py"), scenes, write_tiny(tmp_path / "m.gguf")]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
