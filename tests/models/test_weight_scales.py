"""A tensor `NAME.scale` multiplies the matrix `NAME.weight`, in any architecture, and costs no kernel."""

from dataclasses import replace

import numpy as np
import pytest
from guide import MYARCH
from model_edits import edited_gguf, exact_logits, factored_out, logits_of
from op_cases import ops_of
from tiny_gguf import EXPERTS, HYBRID_EXPERTS, LLAMA, WINDOWED, relative_error, some_tokens, write_tiny

import seamline

TOKENS = some_tokens(12)
SHAPES = {"biases": replace(LLAMA, architecture="qwen2"), "tied": WINDOWED, "experts": EXPERTS, "mix": HYBRID_EXPERTS}


def merged_and_factored_out(tensors):
    for layer in range(EXPERTS.layers):
        for whole, parts in (("attn_qkv", "attn_q attn_k attn_v"), ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps")):
            matrices = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts.split()]
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(matrices, -2)
    factored_out(tensors)
    assert any(name.endswith("ffn_gate_up_exps.scale") for name in tensors)


def plain_and_scaled(folder, shape, edit=factored_out):
    plain = write_tiny(folder / "plain.gguf", shape)
    return plain, edited_gguf(plain, folder / "scaled.gguf", tensors=edit)


@pytest.mark.parametrize("shape", SHAPES)
def test_scales_give_the_model_that_they_were_taken_out_of(shape, tmp_path):
    plain, scaled = plain_and_scaled(tmp_path, SHAPES[shape])
    assert relative_error(exact_logits(scaled, TOKENS), exact_logits(plain, TOKENS)) < 1e-4
    assert not seamline.plan(scaled, devices="cpu").warnings


def test_merged_matrices_share_their_scale_on_the_cpu(tmp_path):
    plain, scaled = plain_and_scaled(tmp_path, EXPERTS, merged_and_factored_out)
    expected = exact_logits(plain, TOKENS)
    for batch in (1, 12):
        assert relative_error(logits_of(scaled, TOKENS, batch=batch, strict=True), expected) < 2e-3


@pytest.mark.parametrize("device", ["cpu", "cuda@24GiB"])
@pytest.mark.parametrize("shape", [LLAMA, EXPERTS])
def test_a_layer_with_scales_runs_the_same_kernels(shape, device, tmp_path):
    plans = [seamline.plan(model, devices=device, strict=True) for model in plain_and_scaled(tmp_path, shape)]
    for phase in ("prefill", "decode"):
        for layer in range(shape.layers):
            plain, scaled = (ops_of(plan.phases[phase].graph, layer) for plan in plans)
            assert plain == scaled


def test_a_plugin_gets_scales_unless_it_reads_them_itself(tmp_path, plugin):
    plain, scaled = plain_and_scaled(tmp_path, replace(LLAMA, architecture="myarch"))
    path = plugin(MYARCH)
    expected = exact_logits(plain, TOKENS, plugin=path)
    assert relative_error(exact_logits(scaled, TOKENS, plugin=path), expected) < 1e-4
    doubled = edited_gguf(
        plain, tmp_path / "double.gguf", tensors=lambda t: t.update({"output.scale": np.float32([2])})
    )
    own = plugin(OWN_SCALE)
    assert relative_error(exact_logits(doubled, TOKENS, plugin=own), expected / 2) < 1e-4


OWN_SCALE = (
    MYARCH
    + """

@seamline.architecture("myarch")
def divided(g, p, w, step):
    return build(g, p, w, step) / w["output.scale"]
"""
)
