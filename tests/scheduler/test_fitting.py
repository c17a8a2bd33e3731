from dataclasses import replace
from math import ceil

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_edits import edited_gguf
from tiny_gguf import EXPERTS, LLAMA, MiB, planned_memory, relative_error, some_tokens, write_tiny

import seamline
from seamline.backends import host_probe
from seamline.benchmarks.shapes import write_shape

pytestmark = pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")

LONG = replace(LLAMA, layers=6, context=32768)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fitting")


@pytest.fixture(scope="module")
def experts(folder):
    return write_tiny(folder / "experts.gguf", replace(EXPERTS, context=96))


@pytest.fixture(scope="module")
def long(folder):
    return write_tiny(folder / "long.gguf", LONG)


def total(plan, name):
    return sum(planned_memory(plan)[name].values())


@pytest.mark.parametrize("gpu_layers", [None, -1])
@pytest.mark.slow
def test_pinned_experts_and_two_unequal_devices_from_no_memory_up(experts, gpu_layers):
    tokens, outcomes = some_tokens(96), []
    with seamline.load(experts, devices="reference") as llm:
        wanted = llm.logits(tokens)
    for kib in range(0, 1500, 100):
        options = {
            "devices": f"sim@{kib}KiB,sim@{kib // 2}KiB",
            "override_tensor": "exps=CPU",
            "gpu_layers": gpu_layers,
        }
        plan = seamline.plan(experts, **options)
        assert {row["device"] for row in plan.why(r"exps\.weight$") if row["op"] == "weight"} == {"cpu"}
        outcomes.append(sum(plan.trial.arrangement.units) if plan.fits else None)
        if not plan.fits:
            with pytest.raises(seamline.DoesNotFitError, match=r"sim:\d is .* short of"):
                seamline.load(experts, **options)
            continue
        with seamline.load(experts, **options) as llm:  # sim itself refuses to pass its budget
            assert np.median(np.abs(llm.logits(tokens) - wanted)) < 5e-3
            assert llm.memory() == planned_memory(plan)
    assert (outcomes[0], outcomes[-1]) == (0 if gpu_layers is None else None, 5)


@settings(max_examples=40)
@given(
    budgets=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    fixed=st.fixed_dictionaries(
        {},
        optional={
            "context": st.sampled_from([100, 9000]),
            "gpu_layers": st.integers(0, 7),
            "batch": st.sampled_from([8, 512]),
        },
    ),
)
def test_fitting_keeps_what_the_user_chose_and_says_what_it_changed(long, budgets, fixed):
    plan = seamline.plan(long, devices=",".join(f"sim@{n}MiB" for n in budgets), **fixed)
    units, said = sum(plan.trial.arrangement.units), " ".join(plan.choices)
    assert plan.fits or fixed.get("gpu_layers")
    assert plan.fits == all(total(plan, f"sim:{n}") <= budget * MiB for n, budget in enumerate(budgets))
    for name, chosen, usual, phrase in [
        ("context", plan.context, 32768, "context lowered"),
        ("batch", plan.batch, 512, "batch lowered"),
        ("gpu_layers", units, 7, "no more room"),
    ]:
        assert chosen == fixed.get(name, chosen)
        assert (phrase in said) == (name not in fixed and chosen != usual)
    assert "context" in fixed or plan.context >= 4096


def test_the_fewest_cards_are_used_and_unequal_ones_filled(long):
    def layers(devices):
        return [d["layers"] for d in seamline.plan(long, devices=devices, context=8192).to_dict()["devices"]]

    assert layers("sim@8MiB,sim@64MiB,sim@8MiB") == [0, 6, 0, 0]
    assert layers("sim@10MiB,sim@3MiB,sim@6MiB") == [4, 0, 2, 0]


def test_experts_leave_a_card_before_layers_do(experts):
    whole = total(seamline.plan(experts, devices="sim", override_tensor=["token_embd=cpu"]), "sim:0")
    plan = seamline.plan(experts, devices=f"sim@{whole - 1}B")
    assert plan.to_dict()["devices"][0]["layers"] == 4
    assert plan.choices[0].startswith("the experts of ")


def test_context_zero_insists_on_the_trained_length(long):
    assert seamline.plan(long, devices="sim@16MiB").context < 32768
    assert seamline.plan(long, devices="sim@16MiB", context=0).context == 32768


def test_a_hard_host_limit_lowers_the_context_and_then_refuses(long):
    lowered = seamline.plan(long, devices="cpu@16MiB")
    assert lowered.fits
    assert 4096 < lowered.context < 32768
    refused = seamline.plan(long, devices="cpu@16MiB", context=16384)
    assert not refused.fits
    assert refused.remedies == [f"--context {lowered.context}", "--cache-type-k q8_0 --cache-type-v q8_0"]


@pytest.mark.parametrize("devices", ["cpu", "sim", "reference"])
def test_beyond_the_probed_memory_weights_run_from_the_file(experts, devices, monkeypatch):
    tokens, options = some_tokens(70), {"devices": devices, "gpu_layers": 0}
    with seamline.load(experts, **options) as llm:
        wanted, (host, sizes) = llm.logits(tokens), list(llm.memory().items())[-1]
        reply = llm.generate(tokens, max_tokens=5, temperature=0)
    monkeypatch.setattr(host_probe, "free_memory", lambda: sum(sizes.values()) - int(0.85 * sizes["weights"]))
    with (
        pytest.warns(seamline.SeamlineWarning, match="run from the mapped file"),
        seamline.load(experts, **options) as llm,
    ):
        assert llm.memory() == planned_memory(llm.plan)
        assert llm.memory()[host]["weights"] < 0.16 * sizes["weights"]
        assert np.array_equal(llm.logits(tokens), wanted)
        assert llm.generate(tokens, max_tokens=5, temperature=0).tokens == reply.tokens


@pytest.mark.parametrize("devices", ["cpu", "sim", "reference"])
@pytest.mark.parametrize("fused", ["ffn_gate_up_exps", "ffn_gate_up_interleaved"])
def test_so_do_experts_whose_gate_and_up_are_one_tensor(experts, fused, devices, monkeypatch, tmp_path):
    def fuse(tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            pair = np.stack([tensors.pop(name), tensors.pop(name.replace("gate", "up"))], 1 + ("inter" in fused))
            tensors[name.replace("ffn_gate_exps", fused)] = pair.reshape(len(pair), -1, pair.shape[-1])

    tokens, options = some_tokens(70), {"devices": devices, "gpu_layers": 0}
    with seamline.load(experts, **options) as llm:
        wanted, (host, sizes) = llm.logits(tokens), list(llm.memory().items())[-1]
    monkeypatch.setattr(host_probe, "free_memory", lambda: sum(sizes.values()) - int(0.85 * sizes["weights"]))
    with seamline.load(edited_gguf(experts, tmp_path / "fused.gguf", tensors=fuse), **options) as llm:
        assert llm.memory()[host]["weights"] < 0.16 * sizes["weights"]
        assert np.array_equal(llm.logits(tokens), wanted)


def test_the_plan_says_what_is_paged_and_leaves_room_for_the_pages(folder, monkeypatch):
    write_shape("deepseek-v2-lite", "Q8_0", path := folder / "large.gguf")
    monkeypatch.setattr(host_probe, "free_memory", lambda: 8192 * MiB)
    plan = seamline.plan(path, devices="cpu", context=4096)
    (host,), (warning,) = plan.to_dict()["devices"], plan.warnings
    assert plan.fits and 8192 - 512 - 200 < (host["weights"] + host["cache"] + host["compute"]) / MiB <= 8192 - 512
    table, stack = 102400 * 2048 * 34 / 32, 64 * 1408 * 2048 * 34 / 32
    stacks = (host["mapped"] - table) / stack
    read = (stacks * stack * 6 / 64 + table / 102400) / MiB
    assert f"up to {read:,.1f} MiB from disk (experts in {ceil(stacks / 3)} layers, token_embd.weight)" in warning


def test_a_probe_that_fails_means_unknown(long, monkeypatch, tmp_path):
    def fail():
        raise PermissionError

    monkeypatch.setattr(psutil, "virtual_memory", fail)
    monkeypatch.setattr(host_probe, "OWN_CGROUPS", tmp_path / "absent")
    plan = seamline.plan(long)
    assert (plan.fits, plan.context, plan.to_dict()["devices"][0]["budget"]) == (True, 32768, None)


def test_options_that_can_have_no_effect_say_so(long):
    warnings = seamline.plan(long, devices="cpu", gpu_layers=99, cpu_moe=2, kv_offload=False).warnings
    assert [warning.split()[0] for warning in warnings] == ["gpu_layers", "cpu_moe", "kv_offload"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "sim", "tensor_split": "1,1"}, r"tensor_split has 2 shares, but devices has 1 \(sim:0\)"),
        ({"override_tensor": "exps=CPU"}, "pattern 'exps' matches no tensor. They have names like token_embd.weight"),
        ({"override_tensor": "attn=CUDA0"}, "names the device 'CUDA0', but the devices are: cpu"),
        ({"devices": "sim", "main_gpu": 1}, "main_gpu is 1"),
    ],
)
def test_placement_options_that_cannot_be_met(long, options, message):
    with pytest.raises(seamline.OptionError, match=message):
        seamline.plan(long, **options)


def test_the_main_card_is_filled_first_or_alone(long):
    def layers(**options):
        return [
            d["layers"]
            for d in seamline.plan(long, devices="sim@64MiB,sim@6MiB", context=8192, **options).to_dict()["devices"]
        ]

    assert layers() == layers(split_mode="none") == [6, 0, 0]
    assert layers(main_gpu=1, split_mode="none")[0] == 0
    assert layers(main_gpu=1)[2] == 0


def test_a_described_card_cannot_be_loaded(tmp_path):
    write_shape(LLAMA, "F32", tmp_path / "model.gguf")
    with pytest.raises(seamline.DeviceError, match="described card"):
        seamline.load(tmp_path / "model.gguf", devices="cuda@24GiB")


@pytest.mark.parametrize(
    "devices", ["sim,sim", "sim/no-rope,sim/no-attention", "sim/no-scores,sim/no-linear,reference"]
)
def test_any_placement_gives_the_references_logits(long, devices):
    tokens = some_tokens(75)
    with seamline.load(long, devices="reference", context=96) as llm:
        wanted = llm.logits(tokens)
    for options in ({"gpu_layers": 4}, {"kv_offload": False}, {"batch": 33, "override_tensor": "norm=CPU,attn_k=SIM1"}):
        with seamline.load(long, devices=devices, context=96, tensor_split="1,1", **options) as llm:
            assert relative_error(llm.logits(tokens), wanted) < 5e-3
            assert llm.memory() == planned_memory(llm.plan)


@pytest.mark.parametrize("options", [{"kv_offload": False}, {"gpu_layers": 0}])
def test_the_context_stays_whole_where_no_card_holds_a_cache(long, options):
    plan = seamline.plan(long, devices="sim@900KiB", **options)
    assert (plan.fits, plan.context) == (True, 32768)


def test_all_layers_stay_and_experts_give_way(experts):
    whole = total(seamline.plan(experts, devices="sim", override_tensor=["token_embd=cpu"]), "sim:0")
    plan = seamline.plan(experts, devices=f"sim@{whole - 1}B", gpu_layers=99)
    assert plan.fits
    assert plan.choices[0].startswith("the experts of ")


def test_the_batch_gives_way_last(long):
    limit = total(seamline.plan(long, devices="cpu", context=512, batch=256), "cpu")
    plan = seamline.plan(long, devices=f"cpu@{limit}B", context=512)
    assert (plan.fits, plan.choices) == (True, ["batch lowered from 512 to 256 to fit the memory"])


def test_a_later_phase_may_need_more_than_prefill(long):
    """Here decode has a block of scratch that grows with the context, and prefill has none."""
    options = {"parallel": 8, "batch": 9, "threads": 1}
    sizes = seamline.plan(long, devices="cpu", context=8192, **options).phases
    assert sizes["decode"].arenas["cpu"].size > sizes["prefill"].arenas["cpu"].size
    limit = total(seamline.plan(long, devices="cpu", context=8192, **options), "cpu")
    plan = seamline.plan(long, devices=f"cpu@{limit - 1}B", **options)
    assert (plan.fits, plan.context) == (True, 8192 - 256)


def test_what_falls_back_to_numpy_counts_against_the_hosts_budget(long):
    plan = seamline.plan(long, devices="cpu/no-rope", context=64, batch=64)
    both = total(plan, "cpu") + total(plan, "reference")
    fits = [seamline.plan(long, devices=f"cpu@{n}B/no-rope", context=64, batch=64).fits for n in (both, both - 1)]
    assert fits == [True, False]


def test_pinned_weights_leave_less_room_for_a_cards_layers(long):
    options = {"context": 64, "batch": 8, "override_tensor": "ffn_(up|gate|down)=SIM1", "gpu_layers": -1}
    plan = seamline.plan(long, devices="sim@600KiB,sim@900KiB", **options)
    assert plan.fits
    assert plan.to_dict()["devices"][0]["layers"] == 4


def test_a_remedy_may_undo_another_option(long):
    plan = seamline.plan(long, devices="sim@64MiB,cpu@2MiB", context=16384, kv_offload=False)
    assert "--kv-offload" in plan.remedies
