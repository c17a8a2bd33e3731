"""Five set-ups that went wrong for users of other engines, planned from files of the real models' shapes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from tiny_gguf import EXPERTS, MiB, relative_error, some_tokens, write_tiny

import seamline
from seamline.benchmarks.shapes import SHAPES, write_shape
from seamline.cli.main import execute

HOST = "cpu@64GiB"  # a probed budget would make these depend on the machine


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")

    @cache
    def path(model, mix):
        write_shape(model, mix, folder / f"{model}-{mix}.gguf")
        return folder / f"{model}-{mix}.gguf"

    return path


def planned(path, devices, **options):
    plan = seamline.plan(path, devices=devices if "cpu" in devices else f"{devices},{HOST}", **options).to_dict()
    return plan | {device["name"]: device for device in plan["devices"]}


def splits(plan, phase=None):
    return max(len(each["splits"]) for name, each in plan["phases"].items() if phase in (None, name))


@pytest.mark.parametrize(
    ("model", "mix", "options", "weights", "cache_limit", "compute_limit"),
    [
        ("qwq-32b", "Q4_K_M", {"context": 16384}, 18926.01, 4096, 160),
        ("phi-3-mini", "Q4_0", {"context": 4096}, 2074.66, 1000, 64),
        (
            "gemma-3-12b",
            "Q4_K_M",
            {"context": 4500, "cache_type_k": "q8_0", "cache_type_v": "q8_0"},
            6956.32,
            425,
            130,
        ),
        ("llama-3.1-8b", "Q8_0", {"context": 131072}, 8137.64, 16384, 128),
        ("granite-1b-a400m", "F32", {"context": 4096}, 5091.20, 192, 64),
    ],
)
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_buffers_stay_within_their_limits(shape, device, model, mix, options, weights, cache_limit, compute_limit):
    plan = planned(shape(model, mix), "cuda@80GiB" if device == "cuda:0" else HOST, threads=8, **options)
    assert plan["fits"]
    assert not plan["warnings"]
    assert plan[device]["layers"] == SHAPES[model].layers
    assert weights - 0.1 <= plan[device]["weights"] / MiB <= weights * 1.03
    assert cache_limit * 0.9 <= plan[device]["cache"] / MiB <= cache_limit
    assert plan[device]["compute"] / MiB <= compute_limit


class TestA32BModelOnA24GBCard:
    def test_it_fits_at_16384(self, shape):
        plan = planned(shape("qwq-32b", "Q4_K_M"), "cuda@24GiB", context=16384)
        assert (plan["fits"], plan["cuda:0"]["layers"], plan["context"]) == (True, 64, 16384)
        assert splits(plan) <= 2
        assert plan["cuda:0"]["reserve"] == 512 * MiB

    def test_an_open_context_is_the_largest_that_keeps_every_layer(self, shape):
        path = shape("qwq-32b", "Q4_K_M")
        plan = planned(path, "cuda@24GiB")
        assert (plan["fits"], plan["cuda:0"]["layers"]) == (True, 64)
        assert plan["context"] >= 19000
        assert plan["choices"] == [f"context lowered from 40960 to {plan['context']} to keep every layer on cuda:0"]
        assert "the output head on cpu" in planned(path, "cuda@24GiB", context=plan["context"] + 256)["choices"][0]

    def test_a_given_context_stays_and_layers_move(self, shape):
        plan = planned(shape("qwq-32b", "Q4_K_M"), "cuda@24GiB", context=40960)
        assert (plan["fits"], plan["context"]) == (True, 40960)
        assert 45 < plan["cuda:0"]["layers"] < 64
        assert f"{plan['cpu']['layers']} of 64 layers" in plan["choices"][0]

    @pytest.mark.slow
    def test_with_all_layers_too_it_is_refused_with_changes_that_fit(self, shape, capsys):
        path, devices = shape("qwq-32b", "Q4_K_M"), f"cuda@24GiB,{HOST}"
        with pytest.raises(seamline.DoesNotFitError, match=r"cuda:0 is 4,[678]\d\d\.\d MiB short") as refusal:
            seamline.load(path, devices=devices, context=40960, gpu_layers=-1)
        remedies = str(refusal.value).partition("fits:\n")[2].splitlines()
        assert [remedy.split()[0] for remedy in remedies][:2] == ["--context", "--gpu-layers"]
        command = ["plan", str(path), "--devices", devices, "-c", "40960", "-ngl", "-1"]
        assert execute(command) == 1
        assert [execute([*command, *remedy.split()]) for remedy in remedies] == [0] * len(remedies)


class TestA4GBCardAnd12GBOfRam:
    def test_q4_0_has_nearly_all_layers_on_the_card(self, shape):
        plan = planned(shape("phi-3-mini", "Q4_0"), "cuda@4GiB,cpu@12GiB", context=4096)
        assert plan["fits"]
        assert plan["cuda:0"]["layers"] >= 28

    def test_bf16_fits_with_fewer(self, shape):
        plan = planned(shape("phi-3-mini", "BF16"), "cuda@4GiB,cpu@12GiB", context=4096)
        assert plan["fits"]
        assert 10 <= plan["cuda:0"]["layers"] < 28
        assert (plan["cuda:0"]["weights"] + plan["cpu"]["weights"]) / MiB == pytest.approx(7288.51, abs=1)


class TestAQuantizedCacheThatSentAttentionToTheCpu:
    OPTIONS = (("context", 4500), ("gpu_layers", 49), ("tensor_split", "0,49,0"), ("flash_attn", "on"))

    def plan(self, shape, card):
        options = dict(self.OPTIONS, cache_type_k="q8_0", cache_type_v="q8_0")
        return planned(shape("gemma-3-12b", "Q4_K_M"), ",".join([card] * 3), **options)

    def test_everything_is_on_the_second_card(self, shape):
        plan = self.plan(shape, "cuda@24GiB")
        assert splits(plan) <= 2
        assert [device["layers"] for device in plan["devices"]] == [0, 48, 0, 0]
        assert all(plan[card][kind] == 0 for card in ("cuda:0", "cuda:2") for kind in ("weights", "cache", "compute"))
        assert plan["cuda:1"]["cache"] / MiB <= 425
        assert plan["cpu"]["compute"] / MiB <= 32
        assert not plan["warnings"]

    def test_refused_fusion_stays_on_the_card_and_says_why(self, shape):
        plan = self.plan(shape, "cuda@24GiB/no-attention")
        assert splits(plan) == 1
        assert plan["cpu"]["cache"] == 0
        (warning,) = plan["warnings"]
        assert "cuda:1 does not fuse attention: /no-attention was asked for" in warning


class TestAllLayersThatMeantNone:
    def test_all_layers_means_all_and_the_context_gives_way(self, shape):
        plan = planned(shape("llama-3.1-8b", "Q8_0"), "cuda@15GiB/sm75", gpu_layers=-1, parallel=4)
        assert (plan["fits"], plan["cuda:0"]["layers"]) == (True, 32)
        assert plan["context"] >= 49152
        assert plan["choices"][0].startswith(f"context lowered from 131072 to {plan['context']}")

    def test_with_no_layers_only_prefill_uses_the_card(self, shape):
        plan = planned(shape("llama-3.1-8b", "Q8_0"), "cuda@15GiB/sm75", gpu_layers=0, context=131072)
        assert [split["device"] for split in plan["phases"]["decode"]["splits"]] == ["cpu"]
        streamed = sum(
            split["input_bytes"] for split in plan["phases"]["prefill"]["splits"] if split["device"] == "cuda:0"
        )
        assert streamed / MiB > 6500
        assert splits(plan) <= 2 * 32 + 3
        assert plan["cuda:0"]["weights"] == plan["cuda:0"]["cache"] == 0
        assert 0 < plan["cuda:0"]["compute"] / MiB <= 464


class Test4444OnAFullOffload:
    EIGHT = ",".join(["cuda@24GiB"] * 8)

    @pytest.fixture(scope="class")
    @staticmethod
    def overflowing(tmp_path_factory):
        def enlarge(name, data):
            data *= 80 if "attn_q" in name or "attn_k" in name else 1

        keys = {**EXPERTS.extra_keys, "attention.scale": 1 / 64 / 1000, "logit_scale": 6.0, "residual_scale": 0.22}
        shape = replace(EXPERTS, architecture="granitemoe", extra_keys=keys)
        return write_tiny(tmp_path_factory.mktemp("overflow") / "model.gguf", shape, enlarge)

    @pytest.mark.filterwarnings("ignore::seamline.SeamlineWarning")
    @pytest.mark.parametrize("fused", ["on", "off"])
    def test_scores_beyond_f16_give_the_references_logits_at_every_offload(self, overflowing, fused):
        tokens = some_tokens(40)
        with seamline.load(overflowing, devices="reference") as llm:
            assert np.abs(llm.read(tokens, "blk.0.scores")["blk.0.scores"]).max() > 65504
            wanted = llm.logits(tokens)
        for layers in range(EXPERTS.layers + 2):
            with seamline.load(overflowing, devices="sim", gpu_layers=layers, flash_attn=fused) as llm:
                assert relative_error(llm.logits(tokens), wanted) < 5e-3

    @pytest.mark.parametrize("fused", ["on", "off"])
    def test_without_the_precision_pass_it_is_an_error_and_check_names_the_scores(self, overflowing, fused, capsys):
        options = {"devices": "sim", "skip_passes": ["precision"], "flash_attn": fused}
        with seamline.load(overflowing, **options) as llm, pytest.raises(seamline.NumericsError):
            llm.generate(some_tokens(40), max_tokens=4)
        assert execute(["check", str(overflowing), "--devices", "sim", "--skip-passes", "precision", "-fa", fused]) == 1
        assert "blk.0.scores (scores on sim:0" in capsys.readouterr().out
        assert execute(["check", str(overflowing), "--devices", "sim", "-fa", fused]) == 0

    @pytest.mark.parametrize(
        ("layers", "kv_offload", "limit"), [(25, True, 9), (24, True, 10), (23, True, 10), (25, False, 57)]
    )
    def test_eight_cards_make_few_splits(self, shape, layers, kv_offload, limit):
        options = {"tensor_split": [1] * 8, "gpu_layers": layers, "kv_offload": kv_offload}
        plan = planned(shape("granite-1b-a400m", "F32"), self.EIGHT, **options)
        assert splits(plan, "decode") <= limit
        assert all(plan[f"cuda:{card}"]["layers"] >= 2 for card in range(8))

    def test_without_shares_one_card_is_used(self, shape):
        plan = planned(shape("granite-1b-a400m", "F32"), self.EIGHT)
        assert [device["layers"] for device in plan["devices"]] == [24] + [0] * 8
        assert "1 of 8 cards used for layers" in plan["choices"][0]
