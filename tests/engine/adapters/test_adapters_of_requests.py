"""Each request has its own scales: it shares steps with others, but no prefix."""

import json
import math

import pytest
from batching_support import Client
from prompt_cache_support import ask, outcome
from tiny_adapters import adapter, random_adapter
from tiny_gguf import HYBRID, LLAMA, some_tokens, write_tiny
from tiny_models import checkpoint

import seamline
from seamline.engine.llm import batcher_of

PROMPT = list(some_tokens(70))


def load(model, **options):
    return seamline.load(model, **{"devices": "cpu", "threads": 1, "context": 512, **options})


@pytest.fixture(scope="module", params=[LLAMA, pytest.param(HYBRID, marks=pytest.mark.slow)], ids=["dense", "hybrid"])
def files(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    model = write_tiny(folder / "model.gguf", request.param)
    return model, *(random_adapter(model, folder / f"{seed}.gguf", seed=seed) for seed in range(2))


def test_requests_with_different_adapters_share_steps(files):
    model, first, second = files
    choices = [[], [first], [(second, 0.5)], [(first, -1), (second, 1)]]
    alone = []
    for choice in choices:
        with load(model, lora=choice) as llm:
            alone.append(ask(llm, PROMPT, 8))
    assert len({repr(each) for each in alone}) == len(choices)
    with load(model, lora=[first, second], parallel=4) as llm:
        clients = [Client(llm, PROMPT, 3, lora=choice, max_tokens=8, temperature=0) for choice in choices]
        assert [outcome(client) for client in clients] == alone
        assert batcher_of(llm).counts().steps < 16


def test_a_prefix_serves_only_the_same_scales(files):
    model, first, second = files
    choices = [None, [], [first], [{"id": 0, "scale": 0.5}]]
    with load(model, lora=[first, second]) as llm:
        fresh = [ask(llm, PROMPT, lora=choice) for choice in choices]
        assert [cached for cached, *_ in fresh] == [0] * 4
        for respelled, (_, *reply) in zip([[second, first], [(first, -0.0)], first, (first, 0.5)], fresh, strict=True):
            cached, *again = ask(llm, PROMPT, lora=respelled)
            assert cached >= 32
            assert again == reply


def test_the_disk_keeps_adapters_apart(files, tmp_path):
    model, first, second = files

    def in_a_new_load(loaded, chosen=None):
        with load(model, lora=loaded, prompt_cache=tmp_path) as llm:
            return ask(llm, PROMPT * 4, lora=chosen)

    cases = [([],), ([first],), ([second],), ([(first, 0.5)],), ([first], [(first, 2)]), ([(first, 3)],)]
    fresh = [in_a_new_load(*case) for case in cases]
    assert [cached for cached, *_ in fresh] == [0] * len(cases)
    for case, (_, *reply) in zip(cases, fresh, strict=True):
        cached, *again = in_a_new_load(*case)
        assert cached >= 256
        assert again == reply


@pytest.mark.slow
def test_the_disk_knows_an_adapter_by_its_config_too(tmp_path):
    base, folder = checkpoint("llama"), tmp_path / "lora"
    folder.mkdir()
    (folder / "adapter_model.safetensors").symlink_to(adapter(base) / "adapter_model.safetensors")
    cached = []
    for alpha in (4, 8, 4):
        (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": alpha}))
        with load(base, lora=folder, prompt_cache=tmp_path / "cache", context=256) as llm:
            cached.append(ask(llm, PROMPT * 3)[0] > 0)
    assert cached == [False, False, True]


@pytest.mark.parametrize("draft", [pytest.param("lookup", marks=pytest.mark.slow), "itself"])
def test_drafts_are_checked_with_the_requests_adapter(files, draft):
    model, first, _ = files
    with load(model, lora=(first, 0.5)) as llm:
        wanted = llm.generate(PROMPT[:9] * 3, max_tokens=12, temperature=0, ignore_eos=True).tokens
    with load(model, lora=first, draft=model if draft == "itself" else draft) as llm:
        reply = llm.generate(PROMPT[:9] * 3, max_tokens=12, temperature=0, ignore_eos=True, lora=(first, 0.5))
    assert reply.tokens == wanted


@pytest.mark.slow
def test_an_mtp_block_drafts_through_the_adapted_embedding_and_head():
    base = checkpoint("qwen35")
    lora, replies = adapter(base, target_modules=["embed_tokens", "lm_head", "up_proj"]), []
    for draft in (None, "mtp"):
        with load(base, lora=lora, draft=draft, context=128) as llm:
            replies.append(llm.generate(PROMPT, max_tokens=12, temperature=0, ignore_eos=True, lora=(lora, 0.5)).tokens)
    assert replies[0] == replies[1]


def test_a_wrong_choice_is_refused_and_the_next_request_runs(files):
    model, first, second = files
    refusals = {
        "not among the 1 loaded": [[second], [{"id": 1, "scale": 1}], [{"id": -1, "scale": 1}], "a\0b", ""],
        "the scale": [[(first, each)] for each in (math.nan, math.inf, 10**400, "1", None, True)],
        "twice": [[first, {"id": 0, "scale": 1}]],
        "Give a list": [3, [{"id": 0}], [{"id": True, "scale": 1}], [[]], [None], b"x"],
    }
    with load(model, lora=first) as llm:
        for message, values in refusals.items():
            for value in values:
                with pytest.raises(seamline.OptionError, match=message):
                    llm.generate(PROMPT, max_tokens=1, lora=value)
        assert llm.generate(PROMPT, max_tokens=1, ignore_eos=True).tokens
