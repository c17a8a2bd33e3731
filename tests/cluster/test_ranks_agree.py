"""Real ranks under torchrun, against one process. A launch is slow, so each loads several models in turn."""

import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from launching import torchrun
from rank_script import observe
from tiny_adapters import random_adapter
from tiny_gguf import EXPERTS, HYBRID, LLAMA, WINDOWED, relative_error, some_tokens, write_tiny
from tiny_models import checkpoint

import seamline
from seamline.benchmarks.shapes import write_shape

KINDS = ("weights", "cache", "compute")
OPTIONS = {"context": 256, "batch": 32, "parallel": 4}


def case(model, devices, tokens=100, reply=12, isas=("",) * 3, threads=(1,) * 3, **options):
    lengths = (70, 3, 40, 9, 17) if reply > 2 else (5,)
    return {
        "model": str(model),
        "options": OPTIONS | {"devices": devices} | options,
        "tokens": some_tokens(tokens),
        "prompts": [some_tokens(length, seed=length) for length in lengths],
        "reply": reply,
        "isas": isas,
        "threads": threads,
    }


def share_of(model, share, kind="cpu"):
    """A device with this share of the memory that the model needs in one process."""
    device = seamline.plan(model, devices=kind, threads=1, **OPTIONS).to_dict()["devices"][0]
    return f"{kind}@{int(share * sum(device[key] for key in KINDS))}B"


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """By name: the case, the logits, and rank 0's other observations."""
    folder = tmp_path_factory.mktemp("ranks")
    dense = write_tiny(folder / "dense.gguf", replace(LLAMA, layers=6))
    windowed = write_tiny(folder / "windowed.gguf", WINDOWED)
    experts = write_tiny(folder / "experts.gguf", EXPERTS)
    # Its rows fill no whole panel, so its size in memory depends on the instruction set.
    quantized = folder / "quantized.gguf"
    write_shape(
        replace(LLAMA, layers=6, width=96, ffn=160, kv_heads=1, head_size=24, vocab=323), "Q8_0", quantized, True
    )
    hybrid = write_tiny(folder / "hybrid.gguf", replace(HYBRID, layers=8))
    small = write_tiny(folder / "small.gguf", replace(LLAMA, layers=2))
    launches = {
        2: {
            "two": case(dense, share_of(dense, 0.7)),
            "two quantized": case(quantized, share_of(quantized, 0.75), draft="lookup"),
            "two hybrid": case(hybrid, share_of(hybrid, 0.7), draft="lookup", snapshots=12),
            "unlike": case(quantized, "cpu", isas=("", "portable"), threads=(1, 3), tensor_split="1,1"),
            "sim": case(dense, share_of(dense, 0.7, "sim")),
            "experts": case(experts, "rank0/sim,rank1/sim/no-attention", tensor_split="1,1", cpu_moe=3),
            "checkpoint": case(checkpoint("granitemoe"), "cpu", tensor_split="1,1", quantize="q8_0"),
            "gpt2": case(checkpoint("gpt2"), "cpu", tensor_split="1,1", context=128),
            "adapted": case(dense, "cpu", tensor_split="1,1", lora=[[str(random_adapter(dense, folder / "a")), 0.5]]),
            "idle": case(dense, "cpu"),
        },
        3: {
            "three": case(dense, share_of(dense, 0.48)),
            "three windowed": case(windowed, share_of(windowed, 0.48)),
            "shared caches": case(checkpoint("gemma4"), "cpu", tensor_split="2,1,2"),
            "bare front": case(dense, "cpu", tensor_split="0,1,1"),
        },
    }
    if sys.platform == "linux":
        launches[2]["cuda"] = case(small, "cuda:0", tokens=20, reply=2, tensor_split="1,1", batch=16, parallel=1)
    for ranks, cases in launches.items():
        (listed := folder / f"{ranks}.json").write_text(json.dumps(cases))
        with torchrun(
            folder, ranks, Path(__file__).with_name("rank_script.py"), listed, TRITON_INTERPRET="1"
        ) as launch:
            assert launch.status() == 0, launch.stderr
            assert launch.stdout.startswith("rank 1 has exited after an earlier `load` or `plan`.")
            assert launch.stdout.count("\n") == 1
    return {
        name: (each, np.load(folder / f"{name}.npy"), json.loads((folder / f"{name}.json").read_text()))
        for cases in launches.values()
        for name, each in cases.items()
    }


def alone(each, devices="cpu", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", seamline.SeamlineWarning)
        with seamline.load(each["model"], **OPTIONS | options, devices=devices, threads=1) as llm:
            return observe(llm, each)


def layers(facts):
    return {device["name"]: device["layers"] for device in facts["plan"]["devices"] if device["layers"]}


@pytest.mark.parametrize(
    ("name", "ranks"), [("two", 2), ("two quantized", 2), ("two hybrid", 2), ("three", 3), ("three windowed", 3)]
)
def test_ranks_that_are_each_too_small_give_the_very_logits_of_one_process(launched, name, ranks):
    each, logits, facts = launched[name]
    assert not seamline.plan(each["model"], **each["options"], threads=1).fits
    assert list(layers(facts)) == [f"rank{rank}/cpu" for rank in range(ranks)]
    expected, replies = alone(each)
    assert logits.tobytes() == expected.tobytes()
    assert facts["replies"] == replies
    assert facts["in_flight"] == {"prefill": ranks, "decode": ranks}
    assert facts["repeated"] == {"cached": len(each["prompts"][-1]) - 1, "tokens": replies[-1]}


@pytest.mark.parametrize(("name", "options"), [("checkpoint", {"quantize": "q8_0"}), ("gpt2", {"context": 128})])
def test_checkpoints_with_experts_or_learned_positions_give_the_very_logits_too(launched, name, options):
    each, logits, facts = launched[name]
    expected, replies = alone(each, **options)
    assert (layers(facts), facts["replies"]) == ({"rank0/cpu": 1, "rank1/cpu": 1}, replies)
    assert logits.tobytes() == expected.tobytes()


def test_each_rank_applies_the_adapter_to_its_layers(launched):
    each, logits, facts = launched["adapted"]
    expected, replies = alone(each, lora=each["options"]["lora"])
    assert (logits.tobytes(), facts["replies"]) == (expected.tobytes(), replies)
    assert (len(layers(facts)), replies != alone(each)[1]) == (2, True)


def test_a_step_passes_each_rank_once_though_their_layers_share_caches(launched):
    each, logits, facts = launched["shared caches"]
    expected, replies = alone(each)
    assert (logits.tobytes(), facts["replies"]) == (expected.tobytes(), replies)
    assert [len(phase["splits"]) for phase in facts["plan"]["phases"].values()] == [4, 4]


def test_each_rank_allocates_exactly_its_part_of_the_plan(launched):
    for _, _, facts in launched.values():
        devices = facts["plan"]["devices"]
        assert facts["memory"] == {device["name"]: {kind: device[kind] for kind in KINDS} for device in devices}
        assert all(sum(facts["memory"][d["name"]].values()) <= (d["budget"] or np.inf) for d in devices)


def test_a_rank_with_another_instruction_set_and_more_threads_is_planned_as_it_is(launched):
    each, logits, facts = launched["unlike"]
    as_if_alike = seamline.plan(each["model"], **each["options"] | {"devices": "rank0/cpu,rank1/cpu"}, threads=1)
    first, second = ({kind: d[kind] for kind in KINDS} for d in as_if_alike.to_dict()["devices"])
    assert facts["memory"]["rank0/cpu"] == first
    assert facts["memory"]["rank1/cpu"] != second
    assert relative_error(logits, alone(each)[0]) < 0.05


@pytest.mark.parametrize(
    ("name", "held"), [("idle", {"rank0/cpu": 6}), ("bare front", {"rank1/cpu": 3, "rank2/cpu": 3})]
)
def test_a_rank_may_hold_no_layer(launched, name, held):
    each, logits, facts = launched[name]
    expected, replies = alone(each)
    assert (layers(facts), facts["replies"]) == (held, replies)
    assert logits.tobytes() == expected.tobytes()


def test_accelerators_of_two_ranks_compute_as_one_does(launched):
    each, logits, facts = launched["sim"]
    assert list(layers(facts)) == ["rank0/sim:0", "rank1/sim:0"]
    assert np.array_equal(logits, alone(each, "sim")[0])


def test_pins_fallbacks_and_streamed_weights_stay_on_their_layers_rank(launched):
    each, logits, facts = launched["experts"]
    assert all(sizes["weights"] for sizes in facts["memory"].values())
    assert facts["in_flight"]["prefill"] == 2
    # Rounding to f16 changes the experts of a few tokens.
    assert np.median(list(map(relative_error, logits, alone(each, "reference")[0]))) < 0.005


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs only on Linux")
def test_a_card_sends_straight_to_the_next_ranks_card(launched):
    each, logits, facts = launched["cuda"]
    assert facts["card_links"] == [["rank0/cuda:0", "rank1/cuda:0"]]
    assert relative_error(logits, alone(each, "reference")[0]) < 0.01


def test_reading_nodes_across_ranks_is_refused(launched):
    assert launched["two"][2]["read"].startswith("UnsupportedError('Single nodes cannot be read")
    assert "read" not in launched["idle"][2]
