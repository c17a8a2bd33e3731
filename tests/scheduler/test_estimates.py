"""Right values are worked out here from the files' own tensors, as the gguf package reads them."""

import json
import subprocess
from dataclasses import asdict, replace

import pytest
from gguf import GGUFReader
from tiny_gguf import EXPERTS, HYBRID, LLAMA, MiB

import seamline
from seamline.backends import host_probe
from seamline.benchmarks.shapes import write_shape
from seamline.graph.dtypes import DTYPES
from seamline.report.page import plan_page
from seamline.report.table import plan_table
from seamline.scheduler.speed import known_rates
from seamline.scheduler.speed.rates import ATTENTION, Rates, product_kind

pytestmark = pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")

WIDE = replace(LLAMA, layers=4, width=1024, ffn=4096, heads=8, kv_heads=4, head_size=128, context=8192)
SHAPES = {
    "dense": WIDE,
    "experts": replace(WIDE, ffn=512, extra_keys={"expert_count": 64, "expert_used_count": 2}),
    "all experts": replace(EXPERTS, extra_keys={"expert_count": 2, "expert_used_count": 2}, context=64),
    "windows": replace(WIDE, architecture="gemma3", layers=6, extra_keys={"attention.sliding_window": 1024}),
    "hybrid": replace(HYBRID, context=64),
}
SLOW_MEMORY = "cpu@64GiB/1GBps/1000TFLOPS"
REACHED = 0.8e9
CELL_BYTES = 2 * 4 * 128 * 2


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp("estimates") / "model.gguf" for name in SHAPES}
    for name, path in paths.items():
        write_shape(SHAPES[name], "F16", path)
    return paths


def estimated(path, devices, **options):
    return seamline.plan(path, devices=devices, **options).to_dict()["estimate"]


def weight_bytes(path, part="blk."):
    return sum(int(tensor.n_bytes) for tensor in GGUFReader(path).tensors if part in tensor.name)


def prefill_bytes(path):
    """After the last attention, only the last token goes on."""
    return weight_bytes(path) - weight_bytes(path, "blk.3.ffn") - weight_bytes(path, "blk.3.attn_output")


@pytest.mark.parametrize(
    ("name", "idle", "cells"), [("dense", 0, 4 * 8192), ("experts", 62 / 64, 4 * 8192), ("windows", 0, 5 * 1024 + 8192)]
)
def test_decode_reads_the_weights_in_use_and_the_cells_in_sight(files, name, idle, cells):
    found, read = (
        estimated(files[name], SLOW_MEMORY),
        weight_bytes(files[name]) - idle * weight_bytes(files[name], "exps"),
    )
    assert found["decode_tps"] == pytest.approx(REACHED / read, rel=0.03)
    assert found["decode_full_tps"] == pytest.approx(REACHED / (read + cells * CELL_BYTES), rel=0.03)
    assert found["decode_limit"] == found["decode_full_limit"] == "memory of cpu"


def test_prefill_multiplies_by_each_weight_and_attends_to_all_before(files):
    found = estimated(files["dense"], "cpu@64GiB/9999GBps/0.01TFLOPS")
    macs = prefill_bytes(files["dense"]) / 2 + 4 * 2 * 1024 * (8192 - 256)
    assert found["prefill_full_tps"] == pytest.approx(0.8 * 0.005e12 / macs, rel=0.03)
    assert found["prefill_limit"] == "arithmetic of cpu" and found["prefill_tps"] > 1.5 * found["prefill_full_tps"]


def test_a_prefill_that_streams_waits_for_the_link_and_its_decode_does_not(files):
    found = estimated(files["dense"], "cuda@8GiB/1000GBps/link0.1GBps,cpu@64GiB/50GBps", gpu_layers=0)
    assert (found["prefill_limit"], found["decode_limit"]) == ("the link to cuda:0", "memory of cpu")
    assert 0.6 < found["prefill_tps"] / (512 * 0.08e9 / prefill_bytes(files["dense"])) < 1


def test_paged_experts_wait_for_the_disk(files, monkeypatch):
    monkeypatch.setattr(host_probe, "free_memory", lambda: 400 * MiB)
    found = estimated(files["experts"], "cpu/100GBps")
    assert found["decode_limit"] == "the disk" and "assumed" in found["rates"]["disk"]
    assert found["decode_tps"] > 2e9 / (weight_bytes(files["experts"], "exps") / 32)


def test_a_state_costs_the_same_at_any_depth(files):
    found = estimated(files["hybrid"], "cpu/0.001GBps")
    state = 3 * 2 * 4 * 32 * 32 * 4  # each of three layers reads and writes it
    assert found["decode_tps"] < 0.8e6 / (weight_bytes(files["hybrid"]) + state)
    assert found["decode_full_tps"] == pytest.approx(found["decode_tps"], rel=0.06)


@pytest.mark.parametrize(
    ("devices", "reason"),
    [("cuda@8GiB", "cuda@24GiB/1008GBps"), ("reference", "on reference"), ("cpu@1MiB/9GBps", "does not fit")],
)
def test_without_rates_there_is_a_reason(tiny, devices, reason):
    plan = seamline.plan(tiny, devices=devices)
    assert plan.to_dict()["estimate"] is None and reason in plan.to_dict()["no_estimate"]
    assert not plan.fits or (reason in plan_table(plan, "m") and reason in plan_page(plan, "m"))


def test_the_table_and_the_page_call_it_an_estimate(files):
    plan = seamline.plan(files["dense"], devices=SLOW_MEMORY)
    for text in (plan_table(plan, "m"), plan_page(plan, "m")):
        assert "Estimated speed" in text and "full (8192)" in text and "1 GB/s (stated)" in text
        assert f"{plan.to_dict()['estimate']['decode_tps']:.1f}" in text


@pytest.mark.parametrize(
    ("devices", "error"),
    [
        ("cuda@8GiB/0GBps", "above 0"),
        ("cuda@8GiB/1GBps/2GBps", "once"),
        ("cuda@8GiB/9TFLOPS", "not its memory's"),
        ("cpu/9GBps/link9GBps", "has no link"),
        ("cuda@8GiB/1008GB/s", "/1008GBps"),
    ],
)
def test_bad_rates_are_refused(tiny, devices, error):
    with pytest.raises(seamline.OptionError, match=error):
        seamline.plan(tiny, devices=devices)


def test_a_card_in_gigabytes_gets_a_note(tiny):
    (note,) = seamline.plan(tiny, devices="cuda@12GB,cpu@8GB", strict=True).warnings
    assert "11.2 GiB" in note and "cuda@12GiB" in note
    assert not seamline.plan(tiny, devices="cuda@12GiB").warnings


def test_fitting_moves_experts_or_layers_whichever_is_faster(files):
    plan = seamline.plan(files["experts"], devices="cuda@1200MiB,cpu@8GiB", context=4096)
    assert plan.trial.arrangement.cpu_moe and plan.to_dict()["devices"][0]["layers"] == 4
    assert any(choice.startswith("experts move to cpu rather than layers") for choice in plan.choices)

    # Every expert is read anyway, and each layer that loses them would cross the link twice.
    whole = seamline.plan(files["all experts"], devices="sim").trial.used("sim:0")
    devices = f"sim@{whole * 3 // 4}B/500GBps,cpu@1GiB"
    plan = seamline.plan(files["all experts"], devices=devices)
    assert plan.fits and not plan.trial.arrangement.cpu_moe
    assert any(choice.startswith("layers move to cpu rather than experts") for choice in plan.choices)
    pinned = seamline.plan(files["all experts"], devices=devices, gpu_layers=-1)
    assert pinned.trial.arrangement.cpu_moe and not any("rather than" in choice for choice in pinned.choices)


def test_a_hint_names_flags_that_fit_and_are_faster(files):
    options = {"devices": "cuda@1200MiB/500GBps,cpu@8GiB/20GBps", "context": 8192}
    slow = seamline.plan(files["experts"], cpu_moe=0, **options)
    flag, count = slow.hints[0].split()[:2]
    fast = seamline.plan(files["experts"], cpu_moe=int(count), **options)
    assert flag == "--cpu-moe" and fast.fits and not fast.hints and slow.hints[0] in plan_table(slow, "m")
    assert fast.to_dict()["estimate"]["decode_tps"] > 1.25 * slow.to_dict()["estimate"]["decode_tps"]


class TestMeasuring:
    @pytest.fixture(autouse=True)
    def runs(self, monkeypatch, tmp_path):
        """Stands in for the process that measures. Each run finds a bandwidth of its own."""
        self.count, self.share, self.slow, self.timed = 0, 1.0, {}, []

        def run(command, **_):
            self.count += 1
            self.timed = [word for word in command if word in DTYPES]
            macs = {kind: self.slow.get(kind, 1e15) for kind in (*self.timed, ATTENTION)}
            rates = asdict(Rates(1e6 * self.count, macs, macs, 0, "measured"))
            return subprocess.CompletedProcess(command, 0, json.dumps({"rates": rates, "share": self.share}))

        monkeypatch.setattr(subprocess, "run", run)
        monkeypatch.setattr(known_rates, "_unsaved", {})
        monkeypatch.setattr(known_rates, "_path", lambda threads: tmp_path / "rates" / f"{threads}.json")

    def test_only_a_reader_of_a_plan_measures_and_only_once(self, tiny):
        with seamline.load(tiny, devices="cpu") as llm:
            plan = seamline.plan(tiny, devices="cpu")
            assert estimated(tiny, "cuda@1GiB") is None and self.count == 0
            assert plan.to_dict()["estimate"] == estimated(tiny, "cpu") == llm.plan.to_dict()["estimate"]
        assert self.count == 1

    @pytest.mark.parametrize("kind", ["iq1_s", "iq2_xxs", "tq2_0", "q1_0", "q2_k", "f8_e4m3"])
    def test_a_type_that_unpacking_limits_is_timed_itself_once_a_plan_has_it(self, kind, tiny, files, tmp_path):
        write_shape(replace(WIDE, context=64), kind, path := tmp_path / "model.gguf")
        self.slow = {kind: 1e3}
        assert estimated(tiny, "cpu") and kind not in self.timed
        weights = weight_bytes(files["dense"]) / 2
        assert estimated(path, "cpu")["decode_tps"] == pytest.approx(1e3 / weights, rel=0.01)
        assert estimated(tiny, "cpu") and estimated(path, "cpu") and self.count == 2

    @pytest.mark.parametrize(
        "damage", [lambda text: text[:40], lambda text: text.replace("1000000.0", "0"), lambda _: "[]", lambda _: "é"]
    )
    def test_a_damaged_file_is_measured_anew(self, tiny, tmp_path, damage):
        before = estimated(tiny, "cpu")["decode_tps"]
        (path,) = tmp_path.glob("rates/*.json")
        path.write_text(damage(path.read_text()), "latin-1")
        assert estimated(tiny, "cpu")["decode_tps"] == pytest.approx(2 * before, rel=0.02)

    def test_a_folder_that_cannot_be_written_costs_one_measurement(self, tiny, tmp_path):
        (tmp_path / "rates").write_text("in the way")
        assert estimated(tiny, "cpu") == estimated(tiny, "cpu") is not None and self.count == 1

    def test_rates_of_a_busy_machine_are_labelled_and_expire(self, tiny, monkeypatch):
        self.share = 0.5
        assert "busy" in estimated(tiny, "cpu")["rates"]["cpu"]
        self.share = 1
        monkeypatch.setattr(known_rates, "_BUSY_SECONDS", 0)
        assert estimated(tiny, "cpu")["rates"]["cpu"] == "measured"

    def test_a_failure_is_a_reason(self, tiny, monkeypatch):
        def fail(command, **_):
            raise subprocess.CalledProcessError(1, command, stderr=b"Traceback\nMemoryError\n")

        monkeypatch.setattr(subprocess, "run", fail)
        assert "failed (MemoryError)" in seamline.plan(tiny, devices="cpu").to_dict()["no_estimate"]


def test_rates_are_kept_apart_by_threads_and_instruction_set(monkeypatch):
    monkeypatch.setattr(known_rates.os, "cpu_count", lambda: 8)
    paths = {known_rates._path(1), known_rates._path(2)}
    monkeypatch.setattr("seamline.backends.cpu.jit.best_isa", lambda: "another")
    assert len(paths | {known_rates._path(1)}) == 3


def test_this_processor_is_measured(tiny):
    found = estimated(tiny, "cpu")
    assert "measured" in found["rates"]["cpu"] and found["prefill_tps"] > 0 and found["decode_tps"] > 0


def test_every_type_has_a_rate_after_measuring_all(monkeypatch, tmp_path):
    monkeypatch.setattr(known_rates, "_path", lambda threads: tmp_path / "rates.json")
    rates = known_rates.measure_and_save(1)
    assert all(rates.single_macs[product_kind(each)] > 0 for each in DTYPES.values())
