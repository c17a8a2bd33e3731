"""What adapters do to a plan, and to the base model's bits."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_edits import exact_logits, logits_of
from tiny_adapters import random_adapter
from tiny_gguf import EXPERTS, HYBRID, LLAMA, planned_memory, relative_error, some_tokens, write_tiny

import seamline
from seamline.cli.main import execute
from seamline.formats import open_model
from seamline.graph.matmuls import Linear
from seamline.graph.ops import Map, Weight

TOKENS = some_tokens(20)
SHAPES = {"dense": LLAMA, "experts": replace(EXPERTS, layers=2), "hybrid": HYBRID}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    return random_adapter(tiny, tmp_path_factory.mktemp("lora") / "lora.gguf")


def matrices(node):
    return [x.name.replace(".weight", "") for x in node.op.weight_matrices(node.inputs)]


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_layer_keeps_its_fusions(tiny, lora, phase, quantize):
    graph = seamline.plan(tiny, devices="cpu", lora=lora, quantize=quantize).phases[phase].graph
    for layer in range(3):
        nodes = [node for node in graph.nodes if node.layer == layer]
        found = [[name[6:] for name in matrices(node)] for node in nodes if isinstance(node.op, Linear)]
        groups = [["attn_q", "attn_k", "attn_v"], ["attn_output"], ["ffn_gate", "ffn_up"], ["ffn_down"]]
        wanted = [[each for name in group for each in (f"{name}.lora_a", name)] for group in groups]
        assert [names for names in found if len(names) > 1] == wanted
        assert not [node for node in nodes if isinstance(node.op, Map)]


def test_rows_are_still_dropped_after_the_last_attention(tiny, lora):
    graph = seamline.plan(tiny, devices="cpu", lora=lora).phases["prefill"].graph
    rows = {name: node.shape[0].name for node in graph.nodes for name in matrices(node) if name.startswith("blk.2.")}
    assert {name for name, symbol in rows.items() if symbol == "T"} == {
        f"blk.2.attn_{part}{factor}" for part in "qkv" for factor in ("", ".lora_a", ".lora_b")
    }


@pytest.mark.parametrize("options", [{"gpu_layers": 2}, {"override_tensor": r"^blk\.1\.ffn_up\.weight$=cpu"}], ids=str)
def test_an_adapter_goes_with_its_matrix(tiny, lora, options):
    with seamline.load(tiny, devices="sim", lora=lora, **options) as llm:
        assert llm.memory() == planned_memory(llm.plan)
        assert relative_error(llm.logits(TOKENS), exact_logits(tiny, TOKENS, lora=lora)) < 1e-2
        homes = {x.name: x.device for x in llm.plan.phases["decode"].graph.nodes if isinstance(x.op, Weight)}
    factors = [name for name in homes if ".lora_" in name and name.startswith("blk.")]
    assert len({homes[name] for name in factors}) == 2
    assert all(homes[name] == homes[name.rpartition(".")[0]] for name in factors)


@pytest.mark.parametrize("shape", ["dense", *(pytest.param(n, marks=pytest.mark.slow) for n in ("experts", "hybrid"))])
def test_bits_depend_neither_on_the_batch_nor_on_an_adapter_at_scale_0(shape, tmp_path):
    model = write_tiny(tmp_path / "model.gguf", SHAPES[shape])
    one, other = (random_adapter(model, tmp_path / f"{seed}.gguf", seed=seed) for seed in range(2))
    plain, adapted = (logits_of(model, TOKENS, quantize="q8_0", lora=each) for each in ([], one))
    assert relative_error(adapted, plain) > 0.1
    np.testing.assert_array_equal(logits_of(model, TOKENS, quantize="q8_0", lora=(one, 0)), plain)
    np.testing.assert_array_equal(logits_of(model, TOKENS, quantize="q8_0", lora=[(other, 0), one], batch=1), adapted)


@settings(max_examples=5)
@given(st.data())
def test_the_pass_equals_merging_for_any_choice_of_matrices(tiny, tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("choice")
    names = [name for name, tensor in open_model(tiny).tensors.items() if len(tensor.type.shape) > 1]
    adapters, flags = [], []
    for seed in range(data.draw(st.integers(1, 3))):
        chosen, rank = data.draw(st.sets(st.sampled_from(names), min_size=1)), data.draw(st.integers(1, 9))
        path, scale = random_adapter(tiny, folder / f"{seed}.gguf", chosen, rank, seed), data.draw(st.floats(-1, 1))
        adapters.append((path, scale))
        flags += ["--lora-scaled", str(path), f"{scale:.9f}"]
    assert not execute(["quantize", str(tiny), str(folder / "merged.gguf"), "f32", *flags])
    wanted = exact_logits(folder / "merged.gguf", TOKENS)
    assert relative_error(exact_logits(tiny, TOKENS, lora=adapters), wanted) < 2e-3
