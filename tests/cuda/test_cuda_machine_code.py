"""What Triton makes of the real launches for each kind of card."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}
"""The most that one block may have."""
EVERY_SCENARIO = (("gemma:512", "phi:512", "llama-q8:512"), ("granite:512", "qwq:512", "gpt-oss:512"))
"""Each group is compiled by a process of its own."""
OTHER_SHAPES = (("llama-q4:64,512",), ("phi-bf16:512", "short-bf16:512"))
slow = pytest.mark.slow


def output_of(program, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), environment.get("PYTHONPATH")]))
    done = subprocess.run([sys.executable, HERE / program, *map(str, arguments)], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return json.loads(done.stdout)


def count(kernel, *starts):
    return sum(number for name, number in kernel["instructions"].items() if name.startswith(starts))


def check_kernels(kernels, capability):
    for kernel in kernels:
        try:
            check_kernel(kernel, capability)
        except AssertionError as error:
            error.add_note(json.dumps(kernel))
            raise


def check_kernel(kernel, capability):
    assert kernel["shared"] <= SHARED_KIB[capability] << 10
    assert kernel["registers"] * 32 * kernel["warps"] <= 1 << 16
    # Those that load weights or pick logits are no part of a split, and never overlap.
    assert bool(count(kernel, "ACQBULK")) == (capability >= 90) or kernel["name"] in ("repack", "untangle", "select")
    if capability < 80:
        return
    # Sine and cosine index a local array for huge angles. Nothing else may touch local memory.
    assert kernel["name"] == "rotate_and_write" or not count(kernel, "STL", "LDL")
    in_chunks = kernel["name"] == "recur" and kernel["constants"]["R"]["chunk"] > 1
    if in_chunks or kernel["name"] in ("matmul", "grouped_matmul", "attention", "attention_within", "prepare_chunks"):
        assert count(kernel, "HMMA", "HGMMA", "IMMA", "IGMMA")
    if kernel["name"] == "matvec":
        check_matvec(kernel, kernel["constants"])


def check_matvec(kernel, constants):
    tile, layouts = constants["T"], [constants[name] for name in ("L0", "L1", "L2", "UP") if constants[name]]
    wide_loads = sum(n for name, n in kernel["instructions"].items() if name.startswith("LDG") and ".128" in name)
    # Each row of a thread's tile is one 128-bit load, or two of Q8_0, or a narrower one of fewer than four bits.
    # Its activations are eight more, or one of floats.
    for_weights = tile["rows"] * sum(layout["bits"] // 4 if layout["bits"] else 1 for layout in layouts)
    assert wide_loads >= for_weights + (8 if tile["int8"] else 1)
    assert kernel["weights_along_slabs"] or not layouts[0]["bits"]
    if tile["int8"]:
        assert count(kernel, "IDP") >= 8 * tile["rows"] * len(layouts)
    if tile["int8"] and all(layout["bits"] in (1, 2, 4, 8) for layout in layouts) and not constants["FOLLOWERS"]:
        looks_up = any(layout["book"] for layout in layouts)  # in a code book, as MXFP4 does
        assert instructions_per_weight(kernel, tile, layouts) <= (6 if looks_up else 4)


def instructions_per_weight(kernel, tile, layouts):
    """All that a thread executes, with norm, quantizing and sums, over the weights that it takes."""
    passes = -(-layouts[0]["columns"] // 32 // tile["span"]) * tile["turns"]
    looped = sum(length for length in kernel["loops"] if length > 100)
    copies = count(kernel, "IDP") // (8 * tile["rows"] * len(layouts))  # an unrolled loop has more than one
    executed = sum(kernel["instructions"].values()) + looped * (passes / copies - 1)
    return executed / (tile["turns"] * tile["rows"] * len(layouts) * layouts[0]["columns"] / tile["span"])


@pytest.mark.parametrize(
    ("capability", "jobs"),
    [
        (90, [["short-q4"]]),
        pytest.param(90, [["short-q4:8,512"]], marks=slow),
        pytest.param(90, [["overlap:short-q4"]], marks=slow),
        (80, [["short-q8"]]),
        pytest.param(75, [["short-q8"]], marks=slow),
        *(pytest.param(capability, EVERY_SCENARIO, marks=slow) for capability in (75, 80, 89, 90, 120)),
        pytest.param(89, OTHER_SHAPES, marks=slow),
        pytest.param(89, (("Q1_0:512", "NVFP4:512"), ("Q2_0", "F8_E4M3:512")), marks=slow),
    ],
    ids=lambda value: value if isinstance(value, int) else value[0][0],
)
def test_kernels_fit_the_card_and_use_it(capability, jobs):
    with ThreadPoolExecutor() as pool:
        groups = pool.map(lambda group: output_of("ahead_of_time.py", capability, *group), jobs)
        kernels = [kernel for group in groups for kernel in group]
    assert {"matvec", "attention", "rotate_and_write"} <= {kernel["name"] for kernel in kernels}
    check_kernels(kernels, capability)
    if 80 <= capability < 100:  # three programs share a multiprocessor
        assert all(
            each["registers"] <= 168
            for each in kernels
            if each["job"].startswith("short-q") and each["name"] == "matvec"
        )


@slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_scans_compile_and_take_a_long_step_in_chunks(capability):
    kernels = output_of("ahead_of_time.py", capability, "scans:delta-rule", "scans:mamba")
    chunked = {kernel["job"] for kernel in kernels if kernel["name"] == "prepare_chunks"}
    assert len(chunked) == (2 if capability >= 80 else 0)
    assert {"convolve", "recur"} <= {kernel["name"] for kernel in kernels}
    check_kernels(kernels, capability)


@slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_attention_to_heads_of_512_fits_the_card_with_every_cache_type(capability):
    jobs = [f"attention:{name}-{kind}" for name in ("latent", "wide") for kind in ("f16", "q8_0", "q4_0", "f32")]
    kernels = output_of("ahead_of_time.py", capability, *jobs)
    assert {kernel["job"] for kernel in kernels if kernel["name"] == "attention"} == set(jobs)
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_KIB[capability] << 10
    check_kernels([kernel for kernel in kernels if not kernel["job"].endswith("f32")], capability)  # those spill


@slow
@pytest.mark.parametrize("capability", [75, 89, 90])
def test_attention_within_texts_fits_the_card(capability):
    kernels = output_of("ahead_of_time.py", capability, "cases:^attention-within-(short|causal-g|window|image|exact)")
    assert [kernel["name"] for kernel in kernels] == ["attention_within"] * 5
    check_kernels(kernels, capability)


@slow
def test_whole_hybrids_fit_the_card():
    kernels = output_of("ahead_of_time.py", 90, "delta-rule:512", "mamba:512")
    assert {"matmul", "attention", "recur"} <= {kernel["name"] for kernel in kernels}
    # The mat-vec's budget of instructions is for larger matrices.
    check_kernels([kernel for kernel in kernels if kernel["name"] != "matvec"], 90)


@slow
def test_adapters_compile_and_leave_int8_to_the_matrices_beside_them():
    kernels = output_of("ahead_of_time.py", 90, "adapted:512")
    matvecs = [kernel["constants"] for kernel in kernels if kernel["name"] == "matvec"]
    assert {(bool(each["L0"]["bits"]), each["T"]["int8"]) for each in matvecs} == {(True, True), (False, False)}
    check_kernels([kernel for kernel in kernels if kernel["name"] != "matvec"], 90)


QUICK_CASES = "^(unrounded-(q4_k|iq4_xs)|linear-q4_k-71|attention-plain-few|heads-normed)$"
ONE_OF_EACH_KIND = (
    "^(?!attention-(pairing|.*-few)|take_rows-q|linear-[a-z0-9_]+-(1|9|71)$)|^linear-(f32|bf16|q6_k|iq2_xs)-"
)
REAL_TILES = ("self-test-[^r]|self-test-rec", "tile-matvec|tile-attention", "tile-matmul")


@pytest.mark.parametrize("cases", [QUICK_CASES, pytest.param(ONE_OF_EACH_KIND, marks=slow)], ids=["some", "each kind"])
def test_the_ptx_itself_gives_the_references_values(cases):
    report = output_of("from_ptx.py", 89, cases)
    assert {name: fault for name, fault in report["faults"].items() if fault} == {}
    assert {"dp4a", "prmt", "mma"} <= set(report["executed"])


@pytest.mark.parametrize("cases", ["self-test-rows", *(pytest.param(each, marks=slow) for each in REAL_TILES)])
def test_the_ptx_of_real_models_tiles_and_of_the_self_test_gives_the_references_values(cases):
    report = output_of("from_ptx.py", 89, cases)
    assert report["faults"] and {name: fault for name, fault in report["faults"].items() if fault} == {}
