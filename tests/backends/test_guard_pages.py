"""No cpu kernel touches a byte outside its buffers, and no result depends on a byte that was never written."""

import subprocess
import sys
from pathlib import Path

import pytest
from wide_isas import OWN_ISAS

from seamline.backends.cpu.isa import best_isa

TESTS = Path(__file__).parents[1]
WIDEST = next(iter(OWN_ISAS))


def run_guarded(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=TESTS, capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments",
    [
        (best_isa().name, "table"),
        (WIDEST, "table", "one-expert-for-every-choice"),
        pytest.param((best_isa().name, "in-file"), marks=pytest.mark.slow),
        pytest.param((best_isa().name, "rare"), marks=pytest.mark.slow),
        pytest.param((WIDEST, "table"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_kernels_stay_inside_their_buffers(arguments):
    run = run_guarded("guard_pages.py", *arguments)
    assert run.stdout, run.stderr
    assert run.returncode == 0, f"{run.stdout.splitlines()[-1]}\n{run.stderr}"


def test_the_guards_catch_a_kernel_that_reads_one_value_too_many():
    code = """
import guard_pages
from seamline.backends.cpu.lowering.call import Context, Operand
dense = Operand.dense
Operand.dense = lambda operand: dense(operand) + 4 * (Context.scratch.__module__ == "guard_pages")
guard_pages.check(next(case for case in guard_pages.CASES if case.name == "take_rows-f32"), in_file=False)
"""
    run = run_guarded("-c", code)
    assert run.returncode < 0 and run.stdout == "take_rows-f32, with a guard at each buffer's end\n"
