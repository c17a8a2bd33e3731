from dataclasses import replace

import numpy as np
import pytest
from op_cases import CASES, Maker, attention, check_case, linear
from wide_isas import OWN_ISAS, use_isa

import seamline
from seamline.backends.cpu.isa import runnable_isas
from seamline.backends.devices import open_devices
from seamline.backends.host_memory import ArrayWeight
from seamline.backends.interface import Buffer
from seamline.passes.pipeline import run_passes
from seamline.passes.target import Target
from seamline.scheduler.footprint import footprints
from seamline.scheduler.residence import Residence
from seamline.scheduler.runner import Runner

RUNNABLE = [isa.name for isa in runnable_isas()]
# Of the sets that this processor lacks, the default run takes the widest; the full one takes all.
ABSENT = [pytest.param(n, marks=() if n == "avx512vnni" else pytest.mark.slow) for n in OWN_ISAS if n not in RUNNABLE]

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
@pytest.mark.parametrize("isa", RUNNABLE + ABSENT)
def test_cpu_matches_the_reference(case, isa, monkeypatch):
    use_isa(monkeypatch, isa)
    check_case(case, "cpu", threads=3)


@pytest.mark.parametrize("case", [case for case in CASES if case.runs], ids=lambda case: case.name)
def test_a_fused_op_is_defined_as_its_parts_are(case):
    check_case(case, "sim", least_tolerance=3e-3)


def test_sim_rounds_to_f16_only_where_the_marks_allow():
    maker = Maker()
    g, x = maker.g, maker.floats(3, 64)
    identity = maker.weight(64, 64, values=np.eye(64))
    graph = g.finish(narrow=g.linear(g.sigmoid(x), identity), wide=g.linear(x * 1e6, identity))
    with seamline.compile(graph, maker.weights, devices="sim", strict=True, skip_passes=["fuse"]) as program:
        results = program(**maker.inputs)
    (values,) = (array.astype(np.float64) for array in maker.inputs.values())
    assert np.array_equal(results["narrow"], results["narrow"].astype(np.float16))
    np.testing.assert_allclose(results["narrow"], 1 / (1 + np.exp(-values)), rtol=1e-3)
    np.testing.assert_allclose(results["wide"], values * 1e6, rtol=1e-6)


@each_case
def test_cpu_writes_nothing_but_its_results(case):
    graph, maker = case.make()
    with seamline.compile(graph, maker.weights, devices="cpu", threads=3, **case.options) as program:
        runner = program._loaded.runners["run"]
        arena = program._loaded._residence.arenas["cpu"].memory
        arena[:] = 0xA5
        inputs, sizes = program._checked(maker.inputs)
        for node, done in runner.trace(inputs, sizes):
            if not done:
                before = arena.copy()
                continue
            # Take over what it was meant to write. Anything that then differs was written out of bounds.
            for tensor in runner._bindings.results[node]:
                if tensor.buffer.memory is arena:
                    replace(tensor, buffer=Buffer("compute", before)).array(sizes)[...] = tensor.array(sizes)
            if scratch := runner._bindings.scratch.get(node):
                span = slice(scratch.offset, scratch.offset + program.plan.trial.devices["cpu"].scratch_size(node))
                before[span] = arena[span]
            assert np.array_equal(arena, before), node.name


def test_threads_repack_a_mapped_weight_into_scratch_of_their_own():
    maker = Maker()
    graph = maker.g.finish(y=linear(maker, "q4_k", tokens=9, rows=8000))
    stored = ArrayWeight(graph.nodes[1].type, maker.weights["w0"], lambda: maker.weights["w0"].reshape(8000, -1))
    with seamline.compile(graph, maker.weights, devices="cpu") as program:
        wanted = program(**maker.inputs)["y"]
    devices = {device.name: device for device in open_devices("cpu", threads=3)}
    phase = run_passes(graph, Target(devices, in_file=frozenset(["w0"])))
    residence = Residence(devices, footprints([phase], devices))
    residence.load({"w0": stored}, lambda _: None)
    runner = Runner(phase, residence.bind(phase, residence.arenas))
    for _ in range(20):
        runner.run(maker.inputs, {"T": 9})
        assert np.array_equal(runner.output("y", {"T": 9}), wanted)


def test_heads_too_large_for_the_stack_are_left_unfused():
    maker = Maker()
    graph = maker.g.finish(y=attention(maker, new=(9,), lengths=(9,), heads=(1, 1), size=1024))
    with pytest.raises(seamline.UnsupportedError, match="too large for a tile"):
        seamline.compile(graph, devices="cpu", strict=True)
