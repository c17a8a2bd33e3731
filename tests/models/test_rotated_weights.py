"""Files with `prism.hadamard.*` keys give the logits of the model that was rotated."""

from dataclasses import replace

import numpy as np
import pytest
from guide import MYARCH
from model_edits import exact_logits, logits_of, rotated_gguf, written
from tiny_gguf import EXPERTS, HYBRID, LLAMA, relative_error, some_tokens, write_tiny

import seamline
from seamline.benchmarks import llama_cpp_logits
from seamline.formats import open_model
from seamline.graph.matmuls import Linear

TOKENS = some_tokens(12)
WIDE = replace(LLAMA, layers=2, width=128, ffn=256)
CASES = {
    "two factors": (WIDE, {"block": 128}),
    "tied, without signs": (replace(WIDE, tied=True), {"block": 64, "signed": False}),
    "experts": (replace(EXPERTS, layers=2), {"block": 64}),
    "grouped value heads": (HYBRID, {"block": 16}),
}


def plain_and_rotated(folder, case, **changes):
    shape, settings = CASES[case]
    plain = write_tiny(folder / "plain.gguf", shape)
    return plain, rotated_gguf(plain, folder / "rotated.gguf", **settings, **changes)


@pytest.mark.parametrize("case", CASES)
def test_the_rotation_is_undone(case, tmp_path):
    plain, rotated = plain_and_rotated(tmp_path, case)
    assert relative_error(exact_logits(rotated, TOKENS), exact_logits(plain, TOKENS)) < 1e-4
    assert not seamline.plan(rotated, devices="cpu").warnings


def test_on_the_cpu_projections_stay_fused_and_bits_do_not_depend_on_the_batch(tmp_path):
    plain, rotated = plain_and_rotated(tmp_path, "two factors")
    whole, one_by_one = (logits_of(rotated, TOKENS, batch=batch, strict=True) for batch in (12, 1))
    assert relative_error(whole, exact_logits(plain, TOKENS)) < 2e-3
    np.testing.assert_array_equal(whole, one_by_one)
    graphs = (seamline.plan(model, devices="cpu").phases["decode"].graph for model in (plain, rotated))
    assert len({sum(isinstance(node.op, Linear) for node in graph.nodes) for graph in graphs}) == 1


def test_quantize_keeps_the_rotation(tmp_path):
    plain, rotated = plain_and_rotated(tmp_path, "experts")
    again = written(rotated, tmp_path, "f16")
    assert open_model(again).tensors.keys() == open_model(plain).tensors.keys()
    assert relative_error(exact_logits(again, TOKENS), exact_logits(plain, TOKENS)) < 5e-3


@pytest.mark.programs
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_reads_the_keys_alike(case, tmp_path):
    _, rotated = plain_and_rotated(tmp_path, case)
    assert relative_error(llama_cpp_logits.logits(rotated, TOKENS), exact_logits(rotated, TOKENS)) < 5e-3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"version": 3}, r"hadamard\.version is 3: its weights need a transform"),
        ({"axis": None}, r"hadamard\.axis is 'absent'"),
        ({"twist": 1}, r"hadamard\.twist is 1"),
        ({"block_size": 48}, "block_size must be a power of two"),
        ({"block_size": 256}, "must suit the 128 columns of"),
        ({"sign_widths": [384]}, "must suit the 128 columns of"),
        ({"sign_values": [1, -1]}, "sign_values must have a 1 or -1 for each column"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, "attn_norm.weight, which is no matrix"),
        ({"weight_names": 7}, "weight_names must be a list of names"),
    ],
)
def test_keys_that_cannot_be_applied_are_refused(keys, message, tmp_path):
    with pytest.raises(seamline.SeamlineError, match=message):
        seamline.plan(plain_and_rotated(tmp_path, "two factors", keys=keys)[1])


def test_a_rotated_matrix_that_is_read_value_by_value_is_refused(tmp_path, plugin):
    plain = write_tiny(tmp_path / "plain.gguf", replace(WIDE, architecture="myarch"))
    with pytest.raises(seamline.UnsupportedError, match=r"output\.weight is stored rotated"):
        seamline.plan(rotated_gguf(plain, tmp_path / "rotated.gguf", 64), plugin=plugin(MYARCH + SUMS_ITS_HEAD))


SUMS_ITS_HEAD = """

@seamline.architecture("myarch")
def shifted(g, p, w, step):
    return build(g, p, w, step) + g.reshape(g.sum(w["output"]), w["output"].shape[0])
"""
