from dataclasses import replace

import numpy as np
import pytest
from batching_support import Client, assert_matches_reference
from prompt_cache_support import ask
from tiny_gguf import HYBRID, LLAMA, planned_memory, some_tokens, write_tiny
from tiny_models import quick_for

import seamline
from seamline.engine.llm import batcher_of

SMALL = replace(LLAMA, layers=1)


def test_a_batch_with_a_shared_prefix_matches_the_reference_after_a_failed_request(card, tmp_path):
    def poison(name, data):
        if name == "token_embd.weight":
            data[300] = np.nan

    path = write_tiny(tmp_path / "model.gguf", SMALL, poison)
    prompts = [some_tokens(3, 1), some_tokens(34), [*some_tokens(33), 1]]
    with seamline.load(path, devices=card, parallel=3, batch=32, context=96, strict=True) as llm:
        assert isinstance(Client(llm, [300] * 20).wait(), seamline.NumericsError)
        clients = [Client(llm, prompt, 0, max_tokens=3, seed=1, logit_bias={300: -np.inf}) for prompt in prompts]
        assert [client.wait().cached_tokens for client in clients] == [0, 0, 33]
        assert batcher_of(llm).counts().steps <= 6
    assert_matches_reference(path, prompts, clients)


def test_drafts_that_are_checked_on_a_card_match_the_reference(card, tmp_path):
    path, prompt = write_tiny(tmp_path / "model.gguf", SMALL), some_tokens(4)
    with seamline.load(path, devices=card, draft=path, context=32, strict=True) as llm:
        client = Client(llm, prompt, 0, max_tokens=4, temperature=0)
        assert client.wait() and batcher_of(llm).counts().accepted_tokens == 2
    assert_matches_reference(path, [prompt], [client])


@pytest.mark.parametrize("kind", quick_for(["quantized", "hybrid"], "quantized"))
def test_a_prefix_goes_from_a_card_to_the_disk_and_back(kind, card, tmp_path):
    path, prompt = write_tiny(tmp_path / "model.gguf", SMALL if kind == "quantized" else HYBRID), some_tokens(35)
    types = {"cache_type_k": "q8_0", "cache_type_v": "q4_0"} if kind == "quantized" else {}
    options = {"devices": card, "context": 96, "prompt_cache": tmp_path / "prefixes", "strict": True, **types}
    with seamline.load(path, **options) as llm:
        ask(llm, prompt, 1)
        from_memory = ask(llm, prompt, 1)
    with seamline.load(path, **options) as llm:
        ask(llm, [7], 1)  # so that the prefix gets other pages and another slot
        assert ask(llm, prompt, 1) == from_memory and from_memory[0] == 34
        assert llm.memory() == planned_memory(llm.plan)
