"""The whole product on AArch64 Linux, under qemu-user. The reference runs natively."""

from dataclasses import replace
from types import SimpleNamespace

import arm_work
import numpy as np
import pytest
from arm_python import WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT, run_on_arm
from op_cases import CASES, INT8, assert_close
from tiny_gguf import LLAMA, write_tiny

import seamline
from seamline.backends.cpu import backend, jit, tasks
from seamline.backends.cpu.isa import ARM, ISAS
from seamline.cli.main import execute

pytestmark = pytest.mark.programs

PROCESSORS = {"neondot": WITH_DOT_PRODUCT, "portable": WITHOUT_DOT_PRODUCT}
PARTS = 2


def compile_here(isa, work):
    """Fill the kernel cache for the Arm process, in which LLVM would take twenty times as long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "best_isa", lambda: replace(ISAS[isa], architecture=ARM))
        patch.setattr(backend, "ThreadPool", lambda *_: SimpleNamespace(run=lambda _: None, close=lambda: None))
        patch.setattr(tasks, "address_of", lambda *arguments: len(jit.object_code(*arguments)))
        work()


def on_arm(isa, folder, *arguments):
    run_on_arm(PROCESSORS[isa], folder, arm_work.__file__, folder, *arguments)
    results = dict(np.load(folder / "results.npz"))
    assert results.pop("isa") == isa  # found by asking the system
    return results


@pytest.mark.parametrize(
    ("isa", "cases"),
    [
        *(
            pytest.param("neondot", CASES[part::PARTS], id=f"neondot-{part}", marks=[pytest.mark.slow] if part else [])
            for part in range(PARTS)
        ),
        pytest.param("portable", CASES[::16], id="portable-some"),
        pytest.param("portable", CASES, id="portable-all", marks=pytest.mark.slow),
    ],
)
def test_ops_match_the_reference(isa, cases, tmp_path):
    names = [case.name for case in cases]
    compile_here(isa, lambda: arm_work.ops(tmp_path, *names))
    results = on_arm(isa, tmp_path, "ops", *names)
    for case in cases:
        graph, maker = case.make()
        with seamline.compile(graph, maker.weights, devices="reference", skip_passes=["fuse"]) as reference:
            for name, wanted in reference(**maker.inputs).items():
                print(case.name)
                assert_close(results[f"{case.name} {name}"], wanted, case.tolerance)


def test_a_models_logits_match_the_reference_and_keep_their_bits_in_any_batch(tmp_path):
    path = tmp_path / "model.gguf"
    assert (
        execute(["quantize", str(write_tiny(tmp_path / "f32.gguf", replace(LLAMA, layers=2))), str(path), "q4_0"]) == 0
    )
    compile_here("neondot", lambda: arm_work.model(tmp_path))
    first, *others = on_arm("neondot", tmp_path, "model").values()
    with seamline.load(path, devices="reference") as reference:
        assert_close(first, reference.logits(arm_work.TOKENS), INT8)
    assert len(others) == 2
    assert all(np.array_equal(first, other) for other in others)


def test_the_pool_and_a_kernel_compiled_on_arm_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("SEAMLINE_CACHE_DIR", str(tmp_path))
    assert len(on_arm("neondot", tmp_path, "pool")["threads"]) >= 1
    assert len(list((tmp_path / "kernels").iterdir())) == 3
