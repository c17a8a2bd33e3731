"""`seamline.profile`. Counts of work are worked out here from the models' shapes."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from tiny_gguf import EXPERTS, LLAMA, WINDOWED, planned_memory, some_tokens, write_tiny

import seamline
from seamline.backends.cpu import limits
from seamline.backends.cpu.backend import CpuBackend
from seamline.backends.cpu.isa import runnable_isas
from seamline.backends.cpu.kernels import limits as limit_kernels
from seamline.backends.cpu.tasks import Count, Task
from seamline.backends.interface import DeviceSettings
from seamline.backends.reference import ReferenceBackend
from seamline.engine.profiling import op_timing
from seamline.graph import DTYPES, I32, Builder, Symbol

T = Symbol("T", 16)


@pytest.fixture(autouse=True)
def known_limits(monkeypatch):
    monkeypatch.setattr(limits, "measure_limits", lambda cpu: limits.Limits(cpu.isa.name, cpu.threads, 1e9, 4e9, 2e9))


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the clock is a millisecond after the last, so every op takes one."""
    monkeypatch.setattr(op_timing, "time", type("Clock", (), {"perf_counter": itertools.count(0, 1e-3).__next__}))


def two_products(devices):
    g = Builder()
    g.layer = 0
    hidden = g.linear(g.input("x", [T, 64]), g.weight("up", [96, 64], DTYPES["q8_0"]))
    g.layer = 1
    graph = g.finish(y=g.linear(hidden, g.weight("down", [32, 96])))
    return seamline.compile(graph, {"up": np.ones((96, 64)), "down": np.ones((32, 96))}, devices=devices)


def ops_of(profile, phase):
    return {op["op"]: op for op in profile.to_dict()["phases"][phase]["ops"]}


def test_a_programs_rates_are_its_work_over_its_time_beside_the_limits(ticking):
    with two_products("cpu") as program:
        run = seamline.profile(program, x=np.ones((5, 64))).to_dict()["phases"]["run"]
    up, down = run["layers"]
    assert (up["macs"], down["macs"]) == (5 * 96 * 64, 5 * 32 * 96)
    assert down["bytes"] == 4 * (32 * 96 + 5 * 96 + 5 * 32)
    assert (down["gb_per_s"], down["of_read_limit"]) == pytest.approx([down["bytes"] / 1e-3 / 1e9] * 2)
    assert up["of_mac_limit"] == pytest.approx(up["macs"] / 1e-3 / 4e9)  # quantized, so against the int8 rate
    assert down["of_mac_limit"] == pytest.approx(down["macs"] / 1e-3 / 2e9)
    (linear,) = run["ops"]
    assert (linear["calls"], linear["seconds"]) == pytest.approx((2, 2e-3))
    assert {part["weights"] for part in linear["by_weights"]} == {"q8_0[96,64]", "f32[32,96]"}


def test_a_scan_counts_only_the_slots_that_it_loads_and_stores():
    g = Builder()
    addressing, x = (g.input("loads", [T], I32), g.input("stores", [T], I32)), g.input("x", [T, 2])
    mixed = g.convolve(g.state("taps", [9, 3, 2]), addressing, x, g.weight("w", [2, 4]))
    k, v = g.input("k", [T, 1, 8]), g.input("v", [T, 2, 6])
    y = g.recur(g.state("sums", [9, 2, 8, 6]), addressing, k, k, v, log_decay=x, beta=x, delta=True)
    inputs = {"x": np.zeros((5, 2)), "k": np.ones((5, 1, 8)), "v": np.ones((5, 2, 6))}
    with seamline.compile(g.finish(mixed=mixed, y=y), {"w": np.ones((2, 4))}, devices="cpu") as program:
        profile = seamline.profile(program, loads=[4, -1, -1, -2, -1], stores=[-1, 0, 4, -1, -1], **inputs)
    convolve, recur = (ops_of(profile, "run")[name] for name in ("convolve", "recur"))
    assert (convolve["macs"], convolve["bytes"]) == (5 * 2 * 4, 4 * (3 * 3 * 2 + 2 * 4 + 5 * (2 + 2 + 2)))
    assert (recur["macs"], recur["bytes"]) == (5 * 4 * 96, 4 * (3 * 96 + 5 * (2 + 2 * 8 + 2 * 12 + 2 * 2)))


def test_the_text_compares_the_sum_of_the_ops_with_an_unprofiled_step(ticking):
    with two_products("reference") as program:
        text = str(seamline.profile(program, x=np.ones((5, 64))))
    assert "ops sum to 2.000 ms: 200% of an unprofiled step, which takes 1.000 ms" in text
    assert "Limits are measured only for cpu" in text


def test_nodes_are_compiled_once_however_many_steps_run(tiny, monkeypatch):
    compiled, compile_nodes = [], ReferenceBackend.compile
    with seamline.load(tiny, devices="reference", context=64) as llm:
        monkeypatch.setattr(ReferenceBackend, "compile", lambda *a: compiled.extend(a[1]) or compile_nodes(*a))
        seamline.profile(llm, prompt=4, generate=3, repeats=2)
    assert compiled and len(compiled) == len(set(compiled))


def test_only_the_rows_and_experts_that_are_used_count_as_read():
    g = Builder()
    rows = g.take_rows(g.weight("table", [1000, 8]), g.input("ids", [T], I32))
    graph = g.finish(y=g.expert_linear(rows, g.weight("experts", [10, 16, 8]), g.input("chosen", [T, 2], I32)))
    weights = {"table": np.ones((1000, 8)), "experts": np.ones((10, 16, 8))}
    with seamline.compile(graph, weights, devices="reference") as program:
        ops = ops_of(seamline.profile(program, ids=[1, 2], chosen=[[0, 7], [7, 9]]), "run")
    assert ops["take_rows"]["bytes"] == 4 * (2 * 8 + 2 + 2 * 8)
    assert ops["expert_linear"]["bytes"] == 4 * (3 * 16 * 8 + 2 * 8 + 2 * 2 + 2 * 2 * 16)
    assert ops["expert_linear"]["macs"] == 2 * 2 * 16 * 8


def macs_of_a_token(shape, seen):
    """`seen` holds the positions that it attends to in each layer."""
    projections = shape.width * shape.head_size * 2 * (shape.heads + shape.kv_heads)
    experts, used = (shape.extra_keys.get(key, 0) for key in ("expert_count", "expert_used_count"))
    feed_forward = 3 * shape.width * shape.ffn * (used or 1) + (experts + used) * shape.width
    attention = 2 * shape.heads * shape.head_size * sum(seen)
    return shape.layers * (projections + feed_forward) + attention + shape.vocab * shape.width


@pytest.mark.filterwarnings("ignore:sim.0 does not fuse attention")
@pytest.mark.parametrize("devices", ["cpu", "reference", "sim,cpu", "sim/no-attention,cpu"])
@pytest.mark.parametrize(
    ("shape", "seen"),
    [(LLAMA, [51] * 3), (EXPERTS, [51] * 4), (WINDOWED, [40] * 5 + [51])],
    ids=["llama", "moe", "swa"],
)
def test_every_back_end_fused_or_not_counts_the_models_multiply_adds(tmp_path, devices, shape, seen):
    file = write_tiny(tmp_path / "m.gguf", shape)
    with seamline.load(file, devices=devices, context=128, parallel=2) as llm:
        decode = seamline.profile(llm, prompt=0, generate=1, depth=50, repeats=1).to_dict()["phases"]["decode"]
    assert (decode["tokens"], decode["steps"]) == (2, 1)
    assert decode["total"]["macs"] == 2 * macs_of_a_token(shape, seen)
    assert [own["layer"] for own in decode["layers"]] == [*range(shape.layers), None]
    for parts in (decode["layers"], decode["ops"]):
        assert sum(part["seconds"] for part in parts) == pytest.approx(decode["total"]["seconds"])


def test_attention_reads_each_cell_once_for_all_the_tokens_and_heads_that_see_it(tmp_path):
    file = write_tiny(tmp_path / "m.gguf", replace(LLAMA, layers=1))
    with seamline.load(file, devices="cpu", context=256) as llm:
        shallow, deep = (ops_of(seamline.profile(llm, prompt=8, generate=0, depth=d), "prefill") for d in (0, 100))
    assert deep["attention"]["bytes"] - shallow["attention"]["bytes"] == 100 * 2 * LLAMA.kv_heads * LLAMA.head_size * 2
    assert shallow["attention"]["macs"] == sum(range(1, 9)) * 2 * LLAMA.heads * LLAMA.head_size


def test_a_model_is_as_it_was_after_a_profile(tiny):
    with seamline.load(tiny, devices="sim,cpu", gpu_layers=2, context=128, batch=16) as llm:
        before, runners = llm.generate(some_tokens(40), max_tokens=8, seed=1).tokens, dict(llm._session.loaded.runners)
        profile = seamline.profile(llm, prompt=40, generate=2, repeats=1)
        assert profile.to_dict()["phases"]["prefill"]["steps"] == 3
        assert ops_of(profile, "decode")["transfer"]["bytes"] > 0
        assert llm.generate(some_tokens(40), max_tokens=8, seed=1).tokens == before
        assert (llm.memory(), llm._session.loaded.runners) == (planned_memory(llm.plan), runners)


def test_the_trace_has_each_node_in_order_on_its_devices_track(tiny, tmp_path):
    with seamline.load(tiny, devices="sim,cpu", gpu_layers=2, context=64) as llm:
        profile = seamline.profile(llm, prompt=8, generate=3, repeats=2)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    slices = [e for e in events if e["ph"] == "X" and names[e["pid"], None] == "decode"]
    total = profile.to_dict()["phases"]["decode"]["total"]
    assert {names[e["pid"], e["tid"]] for e in slices} == {"sim:0", "cpu"}
    assert len(slices) == 3 * total["calls"]
    assert sum(e["dur"] for e in slices) == pytest.approx(3e6 * total["seconds"], rel=1e-3)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(sorted(slices, key=lambda e: e["ts"])))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        ({"prompt": 0, "generate": 0}, "nothing to profile"),
        ({"prompt": 60, "depth": 10}, "context of 70, and it is 64"),
        ({"repeats": 0}, "1 or more"),
        ({"depth": "3"}, "whole number"),
        ({"tokens": 3}, "no keyword tokens"),
    ],
)
def test_bad_work_is_refused(tiny, work, message):
    with (
        seamline.load(tiny, context=64, devices="reference") as llm,
        pytest.raises(seamline.SeamlineError, match=message),
    ):
        seamline.profile(llm, **work)


def test_a_model_over_several_ranks_is_refused(tiny, monkeypatch):
    with seamline.load(tiny, context=64, devices="reference") as llm, monkeypatch.context() as patch:
        patch.setattr(seamline.Plan, "ranks", 2)
        with pytest.raises(seamline.UnsupportedError, match="in one process"):
            seamline.profile(llm, prompt=4, generate=0)


def test_only_an_open_program_or_model_is_profiled():
    with pytest.raises(seamline.OptionError, match="not str"):
        seamline.profile("model.gguf")
    program = two_products("reference")
    program.close()
    with pytest.raises(seamline.SeamlineError, match="closed"):
        seamline.profile(program, x=np.ones((1, 64)))


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_the_limits_are_rates_of_work_that_the_kernels_really_do(isa, monkeypatch):
    """On operands of 1, a kernel's sums count its multiply-adds. One unit a second must give that count."""
    backend, done = CpuBackend(DeviceSettings("cpu"), 2, isa), []

    def one_unit(_, kernel, units, **arrays):
        def sums(count):
            arrays["out"][:] = 0
            backend.run_once(Task(kernel, {name: a.ctypes.data for name, a in arrays.items()}, [Count(count)], 0))
            return float(arrays["out"].sum())

        done.append(sums(2) - sums(1))
        return 1.0

    monkeypatch.setattr(limits, "_units_per_second", one_unit)
    words = np.ones(2 * limit_kernels.READ_UNIT // 4, np.int32)
    try:
        assert (limits._int8_rate(backend), limits._f32_rate(backend)) == tuple(done)
        assert {limits.read_bandwidth(backend, words.view(np.uint8))} == {4 * count for count in done[2:]}
    finally:
        backend.close()
