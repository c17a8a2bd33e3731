from dataclasses import replace

import numpy as np
import pytest
from model_edits import edited_gguf, factored_out, rotated_gguf
from tiny_gguf import EXPERTS, planned_memory, relative_error, some_tokens, write_tiny
from tiny_models import BUILT_IN, KL_LIMIT, PUBLISHED_HEADS, TOKENS, checkpoint, expected_logits, quick_for, worst_kl

import seamline
from seamline.cli.main import execute
from seamline.graph.state_ops import Convolve, Scan

HYBRIDS = ("qwen35", "qwen35moe", "qwen3next", "granitehybrid", "nemotron_h", "nemotron_h_moe", "lfm2", "lfm2moe")
HYBRIDS += ("inkling2", "inkling2_loop")


def prefill_and_decode(llm, prompt=46, decoded=2):
    """The logits after a prompt in two batches, and after each token of a reply."""
    parts = [TOKENS[:prompt], *([token] for token in TOKENS[prompt : prompt + decoded])]
    return np.array([llm._session.extend(0, part).copy() for part in parts]), slice(prompt - 1, prompt + decoded)


@pytest.mark.parametrize("layers", quick_for((-1, 0, 1), -1))
@pytest.mark.parametrize(
    "name", quick_for(BUILT_IN, "llama", "gpt2", "gpt-oss", "gemma4", "deepseek2", "granitehybrid")
)
def test_each_architecture_matches_transformers(name, layers, card):
    folder = checkpoint(name)
    with seamline.load(folder, devices=card, gpu_layers=layers + (layers == 1), batch=40, strict=True) as llm:
        assert llm.memory() == planned_memory(llm.plan)
        logits, rows = prefill_and_decode(llm)
    assert worst_kl(expected_logits(folder)[rows], logits) < KL_LIMIT


@pytest.mark.parametrize(
    "options", [{"quantize": "q8_0"}, {"quantize": "q8_0", "precision": "high"}, {"skip_passes": ["fuse"]}], ids=str
)
def test_options_give_the_references_logits(options, card):
    with seamline.load(checkpoint("qwen3"), devices="reference", **options) as llm:
        wanted, _ = prefill_and_decode(llm, 20, 1)
    with seamline.load(checkpoint("qwen3"), devices=card, strict=True, **options) as llm:
        logits, _ = prefill_and_decode(llm, 20, 1)
    assert relative_error(logits, wanted) < (4e-2 if options == {"quantize": "q8_0"} else 5e-3)


@pytest.mark.slow
def test_heads_of_512_are_fused(card):
    folder = checkpoint("gemma4", **PUBLISHED_HEADS)
    with seamline.load(folder, devices=card, batch=40, strict=True) as llm:
        logits, rows = prefill_and_decode(llm)
    assert worst_kl(expected_logits(folder)[rows], logits) < KL_LIMIT


def test_scales_and_rotations_of_matrices_and_experts_are_applied(card, tmp_path):
    plain = write_tiny(tmp_path / "plain.gguf", replace(EXPERTS, layers=2))
    stored = edited_gguf(rotated_gguf(plain, tmp_path / "a.gguf", 64), tmp_path / "b.gguf", tensors=factored_out)
    logits = []
    for model, devices in ((plain, "reference"), (stored, card)):
        with seamline.load(model, devices=devices, strict=True) as llm:
            logits.append(np.array([llm._session.extend(0, part).copy() for part in (some_tokens(20), [7])]))
    assert relative_error(logits[1], logits[0]) < 5e-3


def test_every_rows_logits_come_from_the_head_in_slices(card):
    with seamline.load(checkpoint("llama"), devices=card) as llm:
        assert worst_kl(expected_logits(checkpoint("llama"))[:35], llm.logits(TOKENS[:35])) < KL_LIMIT


def test_values_inside_fused_nodes_can_be_read(card):
    values = []
    for devices in (card, "reference"):
        with seamline.load(checkpoint("qwen3"), devices=devices) as llm:
            values.append(llm.read(TOKENS[:6], "blk.0.rope_1", "blk.1.attn_v"))
            assert llm.memory() == planned_memory(llm.plan)
    assert all(relative_error(values[0][name], wanted) < 5e-3 for name, wanted in values[1].items())


def test_check_passes_every_node(card, capsys):
    assert execute(["check", str(checkpoint("qwen3")), "--devices", card]) == 0, capsys.readouterr()


@pytest.mark.parametrize("fused", ["on", "off"])
@pytest.mark.parametrize("dtype", [None, "q8_0"])
@pytest.mark.slow
def test_scores_beyond_f16_give_the_references_logits(card, fused, dtype, tmp_path):
    def enlarge(name, data):
        data *= 80 if "attn_q" in name or "attn_k" in name else 1

    keys = {**EXPERTS.extra_keys, "attention.scale": 1 / 64 / 1000, "logit_scale": 6.0, "residual_scale": 0.22}
    shape = replace(EXPERTS, architecture="granitemoe", layers=2, extra_keys=keys)
    model, tokens = write_tiny(tmp_path / "model.gguf", shape, enlarge), some_tokens(14)
    with seamline.load(model, devices="reference", quantize=dtype) as llm:
        assert np.abs(llm.read(tokens, "blk.0.scores")["blk.0.scores"]).max() > 65504
        wanted = llm.logits(tokens)
    for layers in (2, 3) if dtype is None else (3,):
        with seamline.load(model, devices=card, gpu_layers=layers, flash_attn=fused, quantize=dtype) as llm:
            assert relative_error(llm.logits(tokens), wanted) < 5e-3


@pytest.mark.parametrize("device", ["cuda@1GiB", "cuda@1GiB/sm75"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_plans_strictly_with_its_scans_on_the_card(name, device):
    plan = seamline.plan(checkpoint(name), devices=device, quantize="q8_0", parallel=2, strict=True)
    for phase in plan.phases.values():
        scans = [node for node in phase.graph.nodes if isinstance(node.op, Scan)]
        assert {node.device for node in scans} == {"cuda:0"}
        # LFM2's gate is the prologue of the next matmul. Rows are dropped right after Inkling's last convolution.
        convolutions = [node for node in scans if isinstance(node.op, Convolve)]
        assert "lfm2" in name or sum(not node.op.epilogue for node in convolutions) <= ("inkling" in name)
