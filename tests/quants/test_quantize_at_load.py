"""The option `quantize`, and the set-ups that need it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tiny_gguf import LLAMA, MiB, planned_memory, relative_error, some_tokens, write_tiny
from tiny_models import write_tokenizer

import seamline
from seamline.benchmarks.quantize import ALLOWANCE, planned_and_peak, write_checkpoint
from seamline.benchmarks.shapes import SHAPES
from seamline.cli.main import execute
from seamline.options import QUANTIZATIONS

BOTH_WIDTHS = replace(LLAMA, layers=2, width=256, ffn=96, head_size=64)
BITS = {"q8_0": 8, "q4_0": 4, "q4_k": 4, "q5_k": 5, "q6_k": 6, "q4_k_m": 4, "q5_k_m": 5, "q2_0": 2, "q1_0": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny") / "f32.gguf", BOTH_WIDTHS)


@pytest.mark.parametrize("label", QUANTIZATIONS)
def test_error_and_size_follow_the_bits(tiny, label):
    with (
        seamline.load(tiny, devices="reference", context=32) as exact,
        seamline.load(tiny, devices="cpu", context=32, quantize=label, precision="high") as llm,
    ):
        error = relative_error(llm.logits(some_tokens(20)), exact.logits(some_tokens(20)))
        assert 0.5 < error * 2 ** BITS[label] < 4
        assert llm.memory() == planned_memory(llm.plan)
        assert (
            BITS[label] < 32 * llm.memory()["cpu"]["weights"] / exact.memory()["reference"]["weights"] < BITS[label] + 2
        )


def test_a_nan_in_the_source_is_an_error(tmp_path):
    def spoil(name, data):
        if name == "blk.1.ffn_up.weight":
            data[3, 5] = np.nan

    path = write_tiny(tmp_path / "nan.gguf", BOTH_WIDTHS, spoil)
    with seamline.load(path, devices="cpu", context=32, quantize="q4_k") as llm, pytest.raises(seamline.NumericsError):
        llm.logits([1, 2])


@pytest.mark.slow
def test_a_32b_checkpoint_plans_for_a_24gb_card_from_its_headers(tmp_path, capsys):
    folder = write_checkpoint(SHAPES["qwen3-32b"], tmp_path)

    def planned(*flags, status=0):
        devices = ["--devices", "cuda@24GiB,cpu@64GiB"]
        assert execute(["plan", str(folder), "--isq", "q4k", "--json", *devices, *flags]) == status
        plan = json.loads(capsys.readouterr().out)
        return plan, next(device for device in plan["devices"] if device["name"] == "cuda:0")

    plan, card = planned("-c", "16384")
    assert (plan["fits"], card["layers"]) == (True, 64)
    assert all(len(phase["splits"]) <= 2 for phase in plan["phases"].values())
    assert 17000 < card["weights"] / MiB < 18500
    plan, card = planned()
    assert card["layers"] == 64
    assert 19000 <= plan["context"] < 40960
    assert any("context" in choice for choice in plan["choices"])
    plan, card = planned("-c", "40960")
    assert plan["context"] == 40960
    assert card["layers"] < 64
    assert not planned("-c", "40960", "-ngl", "-1", status=1)[0]["fits"]


def test_a_phi_3_checkpoint_fits_a_4gb_card_and_12gb_of_memory(tmp_path):
    folder = write_checkpoint(SHAPES["phi-3-mini"], tmp_path)
    plain, quantized = (
        seamline.plan(folder, devices="cuda@4GiB,cpu@12GiB", context=4096, quantize=label).to_dict()
        for label in (None, "q4_0")
    )
    assert plain["fits"]
    assert quantized["fits"]
    assert 0 < plain["devices"][0]["layers"] < 28 <= quantized["devices"][0]["layers"]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "label"), [("phi-3-mini", "q4_0"), ("llama-3.2-1b", "q4_k_m")])
def test_loading_peaks_near_the_plan(shape, label, tmp_path):
    planned, peak = planned_and_peak(write_checkpoint(SHAPES[shape], tmp_path), label)
    assert 0.8 * planned < peak <= planned + ALLOWANCE


def test_a_gguf_runs_with_a_separate_tokenizer(tmp_path):
    path = write_tiny(tmp_path / "model.gguf", replace(LLAMA, vocab=384))
    write_tokenizer(tmp_path)
    separate, text = seamline.load_tokenizer(tmp_path / "tokenizer.json"), "the weather of the north"
    with seamline.load(path, context=64, tokenizer=tmp_path / "tokenizer.json") as llm:
        reply = llm.generate(text, max_tokens=1, temperature=0)
        assert reply.prompt_tokens == len(separate.encode(text)) < len(seamline.load_tokenizer(path).encode(text))
        assert list(reply.tokens) == [llm.logits(separate.encode(text))[-1].argmax()]
        assert reply.text == separate.decode(reply.tokens)
