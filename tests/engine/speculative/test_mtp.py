"""Drafts from a model's own block, against transformers' layers with that block's weights."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from model_edits import edited_gguf, written
from safetensors.torch import load_file
from tiny_gguf import HYBRID, HYBRID_EXPERTS, planned_memory, some_tokens, with_a_good_guesser, with_mtp, write_tiny
from tiny_models import GLM_FLASH, KL_LIMIT, TOKENS, checkpoint, gguf_of, mtp_parts, mtp_prefix, worst_kl

import seamline
from seamline.benchmarks import llama_cpp_logits
from seamline.engine.batching.generation import Generation
from seamline.engine.llm import batcher_of
from seamline.scheduler.trials import MTP

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
GREEDY = {"temperature": 0, "ignore_eos": True}
WITH_A_BLOCK = {
    "glm4moe": {},
    "deepseek2": GLM_FLASH | {"num_nextn_predict_layers": 1},
    "qwen35": {},
    "qwen35moe": {},
    "qwen3next": {},
    "nemotron_h_moe": {"num_nextn_predict_layers": 1},
}


@torch.no_grad()
def expected_guesses(folder, tokens, count):
    """The logits of each guess after these tokens. The block reads each token with the hidden state before it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    body, stored = model.get_decoder(), load_file(folder / "model.safetensors")
    layers, names = mtp_parts(model.config)
    matrix, *gains = (stored[f"{mtp_prefix(model.config)}{name}.weight"] for name in names)
    norm = getattr(body, "norm_f", None) or body.norm
    hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
    hidden, guesses = torch.cat([torch.zeros_like(hidden[:1]), hidden]), []
    for layer in layers:
        for parameter in [*body.layers[layer].parameters(), *body.layers[layer].buffers()]:
            parameter.data = parameter.flip(-1)

    def normed(x, gain):
        return torch.func.functional_call(norm, {"weight": gain}, x)

    for _ in range(count):
        embedded = model.get_input_embeddings()(torch.tensor(tokens))
        x = torch.cat([normed(embedded, gains[1]), normed(hidden, gains[2])], -1)[None] @ matrix.T
        rope = getattr(body, "rotary_emb", None)
        positions = torch.arange(len(tokens)).expand(*([3] if hasattr(rope, "mrope_section") else []), 1, -1)
        for layer in layers:
            x = body.layers[layer](x, **{"position_embeddings": rope(x, positions)} if rope else {})
        hidden = torch.cat([hidden, normed(x[0, -1:], gains[0])])
        guesses.append(model.lm_head(hidden[-1]).numpy())
        tokens = [*tokens, int(guesses[-1].argmax())]
    return np.array(guesses)


@pytest.mark.parametrize(
    ("name", "container"),
    [
        *((name, "safetensors") for name in WITH_A_BLOCK),
        *(pytest.param(name, kind, marks=pytest.mark.programs) for name in WITH_A_BLOCK for kind in ("theirs", "ours")),
    ],
)
def test_guesses_are_those_of_the_blocks_layers_in_transformers(name, container, tmp_path, monkeypatch):
    folder, prompt, seen = checkpoint(name, **WITH_A_BLOCK[name]), list(TOKENS[:40]), []
    model = {"safetensors": str, "theirs": gguf_of, "ours": lambda source: written(source, tmp_path)}[container](folder)
    with seamline.load(model, draft="mtp", devices="cpu", batch=16, strict=True) as llm:
        runner = llm._session.loaded.runners[MTP]

        def recording(output, sizes, read=runner.output):
            seen.extend(read(output, sizes).copy() if output == "logits" else ())
            return read(output, sizes)

        monkeypatch.setattr(runner, "output", recording)
        reply = llm.generate(prompt, max_tokens=4, **GREEDY)
    assert worst_kl(expected_guesses(folder, prompt + reply.tokens[:1], 2), np.array(seen[:2])) < KL_LIMIT
    if container == "ours":
        assert llama_cpp_logits.logits(model, prompt)[-1].argmax() == reply.tokens[0]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mtp") / "whole.gguf", with_mtp(HYBRID), with_a_good_guesser)


def only(source, path, wanted, **keys):
    def keep(tensors):
        for name in [name for name in tensors if not wanted(name)]:
            del tensors[name]

    return edited_gguf(source, path, keys=keys, tensors=keep)


def apart(whole, folder):
    """As llama.cpp's converter writes them with --no-mtp, and with --mtp."""
    model = only(whole, folder / "a.gguf", lambda name: "blk.4." not in name, block_count=4, nextn_predict_layers=None)
    return model, only(whole, folder / "mtp-a.gguf", lambda name: "blk.4." in name or "blk." not in name)


def drafted(model, **options):
    with seamline.load(model, **options) as llm:
        replies = [llm.generate(some_tokens(50), max_tokens=60, **how) for how in (GREEDY, {"seed": 1})]
        assert llm.memory() == planned_memory(llm.plan)
        counts = batcher_of(llm).counts()
        return replies, counts.accepted_tokens, counts.drafted_tokens


def test_the_reply_is_the_same_with_the_block_in_the_file_or_beside_it(whole, tmp_path):
    replies, accepted, guessed = found = drafted(whole, draft="mtp")
    assert replies == drafted(whole)[0] and 15 < accepted < guessed
    model, block = apart(whole, tmp_path)
    assert drafted(model, draft="mtp") == drafted(model, draft=str(block)) == found
    assert any("mtp-a.gguf" in choice for choice in seamline.plan(model, draft="mtp").choices)


@pytest.mark.parametrize("options", [{"devices": "sim"}, {"devices": "sim", "gpu_layers": 2}], ids=str)
def test_it_drafts_on_an_accelerator(whole, options):
    assert drafted(whole, draft="mtp", strict=True, **options)[1] > 15


def test_requests_that_are_too_short_for_a_draft_are_forgotten(whole):
    def alive():
        gc.collect()
        return sum(type(each) is Generation for each in gc.get_objects())

    with seamline.load(whole, draft="mtp") as llm:
        before = alive()
        for seed in range(8):
            llm.generate(some_tokens(5, seed), max_tokens=1)
        assert alive() <= before + 1  # the step thread may still be ending the last


def test_the_plan_counts_the_block_only_when_it_drafts(tmp_path):
    path = write_tiny(tmp_path / "a.gguf", with_mtp(HYBRID_EXPERTS))
    without, drafting = (seamline.plan(path, devices="cpu", draft=draft).to_dict() for draft in (None, "mtp"))
    assert drafting["phases"].keys() - without["phases"].keys() == {"mtp"}
    assert drafting["devices"][0]["kv_cache"] == 2 * without["devices"][0]["kv_cache"]  # one layer attends, then two
    assert drafting["devices"][0]["weights"] > without["devices"][0]["weights"]


def test_a_block_that_is_missing_or_another_models_is_refused(whole, tmp_path):
    _, block = apart(whole, tmp_path)
    for shape, draft, message in [
        (replace(HYBRID, width=96), "mtp", "has no block for multi-token prediction"),
        (replace(HYBRID, width=96), str(block), "MTP block of another model"),
        (replace(HYBRID, layers=8), "mtp", "follows 4 layers"),
    ]:
        with pytest.raises(seamline.OptionError, match=message):
            seamline.plan(write_tiny(tmp_path / "other.gguf", shape), draft=draft)
    with pytest.raises(seamline.ModelFileError, match="only an MTP block"):
        seamline.plan(block)
