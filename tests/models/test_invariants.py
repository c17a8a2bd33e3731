"""Holds every architecture to the design's invariants.

A row in `tiny_models.CONFIGS` brings an architecture here. One that cannot be as lean as Llama says so in ALLOWANCES.
"""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from batching_support import Client
from model_edits import keys_of, logits_of, written
from prompt_cache_support import in_a_new_load
from tiny_gguf import planned_memory
from tiny_models import BUILT_IN, KL_LIMIT, TOKENS, checkpoint, expected_logits, ggufs_of, quick_for, worst_kl

import seamline
from seamline.backends.cuda.lowering import Traits, call_of
from seamline.benchmarks import llama_cpp, llama_cpp_logits
from seamline.graph.splits import needs_kernel


class Allowance(NamedTuple):
    expressions: int = 0
    """The most in a layer that no other op takes in."""
    launches: int = 6
    """The most in a layer, when a card decodes."""


ALLOWANCES = {
    "deepseek2": Allowance(3, 17),  # the latent's norm, and two that choose groups of experts
    "gemma2": Allowance(2),  # a norm before each addition
    "gemma3": Allowance(2),
    "gemma4": Allowance(4, 9),  # also the layers' embeddings
    "gemma4moe": Allowance(4, 10),  # also the experts' scale
    "glm4moe": Allowance(0, 10),
    "gpt-oss": Allowance(0, 8),
    "granitehybrid": Allowance(2, 8),  # the time step, and the gate
    "granitemoe": Allowance(1, 8),  # the scale on the experts
    "inkling2": Allowance(4, 21),  # the clips of q and k, and the mixes over depth for attention and for the experts
    "inkling2_loop": Allowance(22, 87),  # those in three passes; in two also the messages, and what their gates see
    "lfm2moe": Allowance(0, 8),
    "mistral3": Allowance(1),  # the scale on the queries
    "mixtral": Allowance(0, 8),
    "nemotron_h": Allowance(2),  # the time step, and the gate
    "nemotron_h_moe": Allowance(2, 7),
    "phimoe": Allowance(1, 9),  # the experts' weights
    "qwen2moe": Allowance(2, 10),  # those, and the shared expert's gate
    "qwen35": Allowance(3, 9),  # the norms of q and k, and the gate
    "qwen35moe": Allowance(4, 13),  # also the shared expert's gate
    "qwen3moe": Allowance(0, 8),
    "qwen3next": Allowance(5, 12),  # also the decay, whose matrix is interleaved with that of β
    "qwen3vlmoe": Allowance(0, 8),
}
WIDE = {"gpt2": {"n_embd": 128}, "granitehybrid": {"hidden_size": 128, "mamba_d_head": 32}}
"""Cards fuse no head below 32."""
LONG_ROPE = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WRITTEN = {name: (name, {}) for name in BUILT_IN} | {
    "longrope": ("phi3", {"rope_scaling": LONG_ROPE, "max_position_embeddings": 1024}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "qwen35-listed-layers": ("qwen35", {"layer_types": ["full_attention", "linear_attention"] * 2}),
    "granitehybrid-experts": ("granitehybrid", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granitehybrid-only-attention": (
        "granitehybrid",
        {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron-latent-experts": ("nemotron_h_moe", {"moe_latent_size": 32, "n_group": 2}),
}
"""With the variants whose files have other keys."""
PROSE = Path(llama_cpp.__file__).with_name("prose.txt")

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
each_model = pytest.mark.parametrize("name", BUILT_IN)


@each_model
def test_planned_bytes_are_allocated_and_a_split_model_gives_the_same_logits(name):
    with seamline.load(checkpoint(name), devices="sim", gpu_layers=2, strict=True) as llm:
        assert worst_kl(expected_logits(checkpoint(name)), llm.logits(TOKENS)) < KL_LIMIT
        assert llm.memory() == planned_memory(llm.plan)
        assert all(own["weights"] for own in llm.memory().values())


@each_model
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_logits_are_the_same_bits_whatever_the_batch_and_the_threads(name, quantize):
    prefilled = logits_of(checkpoint(name), quantize=quantize, threads=2)
    np.testing.assert_array_equal(logits_of(checkpoint(name), quantize=quantize, batch=1, threads=1), prefilled)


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
            assert ops["map"] <= ALLOWANCES.get(name, Allowance()).expressions + after_convolution
            # A norm stays apart where rows are dropped for only some of the matrices that it feeds.
            if (ops["cache"] or ops["state"]) and not (name in ("cohere2", "gemma4") and ops["take_rows"]):
                assert next(node for node in nodes if node.op.name == "linear").op.prologue


def count_launches(nodes):
    return len(Traits(89).work([(call_of(node), 0) for node in nodes], 1))


@each_model
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_layer_decodes_in_few_launches(name, quantize):
    plan = seamline.plan(checkpoint(name), devices="cuda@1GiB", quantize=quantize, strict=True)
    nodes = list(filter(needs_kernel, plan.phases["decode"].graph.nodes))
    launches = Counter()
    for layer, run in groupby(enumerate(nodes), lambda each: each[1].layer):
        # A layer's first norm may follow the launch that ends the layer before.
        indices = [index for index, _ in run]
        before, after = (count_launches(nodes[max(indices[0] - 4, 0) : end]) for end in (indices[0], indices[-1] + 1))
        launches[layer] += after - before
    assert max(launches[layer] for layer in plan.layers[1:]) <= ALLOWANCES.get(name, Allowance()).launches


@each_model
def test_reuse_beside_a_neighbour_equals_a_cold_run(name):
    def ask(prompt):
        return Client(llm, prompt, top_logprobs=3, max_tokens=6, temperature=0)

    with seamline.load(checkpoint(name), devices="cpu", parallel=2, strict=True) as llm:
        first = list(TOKENS[:70])
        prompts = [first + ask(first).wait().tokens + list(TOKENS[70:]), first]
        warm = [ask(prompt) for prompt in prompts]
        assert all(client.wait().cached_tokens >= 64 for client in warm)
        for prompt, client in zip(prompts, warm, strict=True):
            llm._session.cache.clear()
            cold = ask(prompt)
            assert cold.wait().cached_tokens == 0
            pieces = [[piece._replace(timings=None) for piece in each.events[:-1]] for each in (cold, client)]
            assert len(cold.tokens) == 6 and pieces[0] == pieces[1]
        assert llm.memory() == planned_memory(llm.plan)


@pytest.mark.parametrize("name", quick_for(BUILT_IN, "deepseek2", "gemma4"))
def test_reuse_from_the_disk_equals_a_cold_run(name, tmp_path):
    model, first = checkpoint(name), list(TOKENS[:70])
    cold = in_a_new_load(model, first, 20, prompt_cache=tmp_path, strict=True)
    on_disk = {"prompt_cache": tmp_path, "parallel": 2, "batch": 40, "threads": 2}
    assert cold[0] == 0 and in_a_new_load(model, first, 20, **on_disk) == (69, *cold[1:])
    longer = first + cold[1] + list(TOKENS[70:])
    assert in_a_new_load(model, longer, **on_disk) == (89, *in_a_new_load(model, longer)[1:])


def folder_of(model):
    name, changes = WRITTEN[model]
    return checkpoint(name, **changes)


@pytest.mark.parametrize("name", WRITTEN)
def test_the_file_that_quantize_writes_matches_transformers(name, tmp_path):
    folder, chat = folder_of(name), [{"role": "user", "content": "Why is the sky blue?"}]
    path = written(folder, tmp_path)
    assert worst_kl(expected_logits(folder), logits_of(path, devices="reference", context=96)) < KL_LIMIT
    assert seamline.load_tokenizer(path).encode_chat(chat) == seamline.load_tokenizer(folder).encode_chat(chat)


@pytest.fixture(scope="module")
def converted():
    return dict(zip(WRITTEN, ggufs_of(map(folder_of, WRITTEN)), strict=True))


@pytest.mark.programs
@pytest.mark.parametrize("name", WRITTEN)
def test_llama_cpp_runs_that_file_as_it_runs_its_own_conversion(name, converted, tmp_path):
    ours, theirs = written(folder_of(name), tmp_path), converted[name]
    expected = llama_cpp_logits.logits(theirs, TOKENS)
    assert worst_kl(expected, llama_cpp_logits.logits(ours, TOKENS)) < 1e-5
    assert llama_cpp_logits.tokenize(ours, PROSE) == llama_cpp_logits.tokenize(theirs, PROSE)
    our_keys, their_keys = keys_of(ours), keys_of(theirs)
    assert our_keys["tokenizer.chat_template"] == their_keys["tokenizer.chat_template"]
    assert all(our_keys[key][0] == types for key, (types, _) in their_keys.items() if key in our_keys)
    llama_cpp.quantize(theirs, their_rounded := tmp_path / "theirs.gguf", "Q8_0")
    rounded = (
        llama_cpp_logits.logits(each, TOKENS) for each in (their_rounded, written(folder_of(name), tmp_path, "q8_0"))
    )
    assert worst_kl(*rounded) < 10 * KL_LIMIT  # llama.cpp rounds activations to 8 bits
