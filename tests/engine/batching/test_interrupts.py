import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_gguf import write_tiny


@pytest.mark.parametrize("count", [1000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_after_each_interrupt_the_reply_is_the_usual_one_and_bystanders_notice_nothing(count, tmp_path):
    script, model = Path(__file__).with_name("interrupt_script.py"), write_tiny(tmp_path / "m.gguf")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, script, model, str(count)], capture_output=True, text=True, env=environment)
    assert run.returncode == 0 and run.stdout.startswith(f"{count} interrupts"), run.stdout + run.stderr
