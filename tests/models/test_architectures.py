"""Each built-in architecture, against transformers."""

from collections import Counter

import numpy as np
import pytest
from model_edits import exact_logits, logits_of
from tiny_models import BUILT_IN, KL_LIMIT, TOKENS, checkpoint, expected_logits, worst_kl

import seamline
from seamline.benchmarks.llama_cpp import SMOLLM2
from seamline.models.common.registry import registered

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
each_model = pytest.mark.parametrize("name", BUILT_IN)
UNFUSED_EXPRESSIONS = {
    **dict.fromkeys(["gemma2", "gemma3"], 2),  # a norm before each addition
    "deepseek2": 3,  # the latent's norm, and two that choose groups of experts
    **dict.fromkeys(["gemma4", "gemma4moe"], 4),  # also the layers' embeddings, or the experts' scale
    "granitemoe": 1,  # the scale on the experts
    "phimoe": 1,  # the experts' weights
    "qwen2moe": 2,  # those, and the shared expert's gate
    "mistral3": 1,  # the scale on the queries
    **dict.fromkeys(["granitehybrid", "nemotron_h", "nemotron_h_moe"], 2),  # the time step, and the gate
    "qwen35": 3,  # the norms of q and k, and the gate
    "qwen35moe": 4,  # also the shared expert's gate
    "qwen3next": 5,  # also the decay, whose matrix is interleaved with that of β
}
"""The most in a layer."""
WIDE = {"gpt2": {"n_embd": 128}, "granitehybrid": {"hidden_size": 128, "mamba_d_head": 32}}
"""Cards fuse no head below 32."""


def test_every_built_in_architecture_has_a_tiny_model():
    tested = {seamline.plan(checkpoint(name), devices="cpu").architecture for name in BUILT_IN}
    assert tested == {each.name for each in registered() if each.built_in}


@each_model
@pytest.mark.parametrize("devices", ["cpu", "reference", "sim"])
def test_logits_match_transformers(name, devices):
    folder = checkpoint(name)
    assert worst_kl(expected_logits(folder), logits_of(folder, devices=devices)) < KL_LIMIT


@each_model
@pytest.mark.parametrize("fresh", [False, True], ids=["published", "freshly-saved"])
def test_logits_in_f32_match_closely_enough_to_show_an_epsilon(name, fresh):
    folder = checkpoint(name, fresh=fresh)
    np.testing.assert_allclose(exact_logits(folder, devices="cpu"), expected_logits(folder), atol=2e-4)


@each_model
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_decoding_token_by_token_equals_prefill_bit_for_bit(name, quantize):
    folder = checkpoint(name)
    np.testing.assert_array_equal(logits_of(folder, quantize=quantize, batch=1), logits_of(folder, quantize=quantize))


@each_model
@pytest.mark.parametrize("devices", ["cpu", "sim", "cuda@1GiB"])
def test_every_layer_is_fused_and_nothing_falls_back(name, devices):
    plan = seamline.plan(checkpoint(name, **WIDE.get(name, {"hidden_size": 128})), devices=devices, strict=True)
    assert not plan.warnings
    for phase in plan.phases.values():
        assert not [node for node in phase.graph.nodes if node.placement and node.placement.fell_back]
        assert len(phase.splits) == 1 or devices != "cpu"
        for layer in plan.layers:
            nodes = [node for node in phase.graph.nodes if node.layer == layer]
            ops = Counter(node.op.name for node in nodes)
            attentions = sum(node.layer == layer and node.op.name == "scores" for node in phase.stages["build"].nodes)
            assert (ops["attention"], ops["scores"], ops["copy"]) == (attentions, 0, 0)
            after_convolution = ops["convolve"] * devices.startswith("cuda")  # a card's has no epilogue
            assert ops["map"] <= UNFUSED_EXPRESSIONS.get(name, 0) + after_convolution
            # Where attention and the feed-forward share a norm, the last one's rows are dropped between them.
            if (ops["cache"] or ops["state"]) and not (name == "cohere2" and ops["take_rows"]):
                assert next(node for node in nodes if node.op.name == "linear").op.prologue


@each_model
def test_greedy_text_follows_transformers(name):
    folder, prompt = checkpoint(name), TOKENS[:30]
    with seamline.load(folder, devices="cpu", cache_type_k="f32", cache_type_v="f32") as llm:
        reply = llm.generate(list(prompt), max_tokens=8, temperature=0, ignore_eos=True)
        expected = expected_logits(folder, (*prompt, *reply.tokens))[len(prompt) - 1 : -1].copy()
        expected[:, list(llm.tokenizer.end_ids)] = -np.inf
    assert len(reply.tokens) == 8
    assert reply.tokens == expected.argmax(-1).tolist()


@pytest.mark.parametrize("repository", [SMOLLM2, "openai-community/gpt2"])
def test_real_model_matches_transformers(repository):
    text = (
        "The tide went out at six, and by noon the boats lay on their sides in the mud. Nobody had told the 12 gulls."
    )
    with seamline.load(repository, devices="cpu", context=64, precision="high", cache_type_k="f32") as llm:
        tokens = tuple(llm.tokenizer.encode(text))
        actual = llm.logits(tokens)
    assert worst_kl(expected_logits(repository, tokens), actual) < KL_LIMIT / 10
