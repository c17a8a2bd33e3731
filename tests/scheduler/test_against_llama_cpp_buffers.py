"""Plans for large models on a 24 GiB card, beside the buffers that llama.cpp reserves for the same files."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
from tiny_gguf import MiB

import seamline
from seamline.benchmarks import llama_cpp
from seamline.benchmarks.processes import run
from seamline.benchmarks.shapes import write_shape


class Theirs(NamedTuple):
    """In MiB, as llama.cpp plans them for the host, with flash attention and one row of logits."""

    shape: str
    context: int
    cache: int
    compute: int


ROWS = [
    Theirs("gemma-4-26b-a4b", 32768, 940, 138),
    Theirs("gemma-4-26b-a4b", 131072, 2860, 234),
    Theirs("glm-4.7-flash", 32768, 1692, 112),
]
pytestmark = pytest.mark.parametrize("theirs", ROWS, ids=lambda row: f"{row.shape}-{row.context}")


@pytest.fixture
def file(theirs, tmp_path):
    write_shape(theirs.shape, "Q4_K_M", tmp_path / "m.gguf")
    return tmp_path / "m.gguf"


def test_two_splits_no_larger_a_cache_and_half_the_compute_buffer(theirs, file):
    plan = seamline.plan(file, devices="cuda@24GiB,cpu@64GiB", context=theirs.context, strict=True)
    card, host = plan.to_dict()["devices"]
    assert plan.fits and card["layers"] == len(plan.layers) and not host["cache"]
    assert max(len(phase.splits) for phase in plan.phases.values()) <= 2
    assert card["cache"] <= theirs.cache * MiB
    assert card["compute"] <= theirs.compute * MiB / 2


@pytest.mark.programs
def test_those_are_llama_cpps_sizes(theirs, file):
    log = run(llama_cpp.own_program(Path(llama_cpp.__file__).with_name("llama_buffers.cpp")), file, theirs.context)
    patterns = r"llama_kv_cache: size = +([\d.]+) MiB", r"compute buffer size = +([\d.]+) MiB"
    assert [int(sum(map(float, re.findall(each, log)))) for each in patterns] == [theirs.cache, theirs.compute]
