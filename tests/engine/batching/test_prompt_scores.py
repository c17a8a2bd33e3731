"""A prompt's own log-probabilities come from ordinary steps, beside other requests."""

from dataclasses import replace

import numpy as np
import pytest
from batching_support import Client, drive, is_at_rest
from tiny_gguf import HYBRID, LLAMA, some_tokens, with_a_good_guesser, with_mtp, write_tiny

import seamline
from seamline.errors import NumericsError

SEEDED = {"seed": 7, "temperature": 0.2}


def scores_of(client):
    return [each.logprob for piece in client.events[:-1] if not piece.tokens for each in piece.logprobs]


@pytest.mark.parametrize(
    ("shape", "options"), [(LLAMA, {}), (with_mtp(HYBRID), {"draft": "mtp"})], ids=["plain", "mtp"]
)
def test_scores_are_the_log_softmax_of_the_logits_though_the_prompt_is_cached_and_gives_way(tmp_path, shape, options):
    path = write_tiny(tmp_path / "model.gguf", replace(shape, context=256), with_a_good_guesser)
    prompts = [some_tokens(150), some_tokens(150)[::-1][:33], [5], [5, 6]]
    with seamline.load(path, parallel=4, context=256, batch=48, threads=1, **options) as llm:
        alone = llm.generate([9] * 30, max_tokens=200, ignore_eos=True, **SEEDED).tokens
        replies = [llm.generate(prompt, max_tokens=3, ignore_eos=True, **SEEDED).tokens for prompt in prompts]
        bystander = Client(llm, [9] * 30, max_tokens=200, **SEEDED)
        drive(bystander.batcher, lambda: len(bystander.tokens) > 30)
        clients = [
            Client(llm, prompt, 0, scores_prompt=True, max_tokens=3 * (index % 2), **SEEDED)
            for index, prompt in enumerate(prompts)
        ]
        drive(bystander.batcher, lambda: len(scores_of(clients[0])) > 70)
        llm.logits([1, 2, 3])  # every request waits again, and resumes from what is still cached
        assert [client.wait().tokens for client in clients] == [[], replies[1], [], replies[3]]
        assert bystander.wait().tokens == alone and is_at_rest(llm)
        for prompt, client in zip(prompts, clients, strict=True):
            logits = llm.logits(prompt)[:-1].astype(np.float64)
            wanted = (logits - np.logaddexp.reduce(logits, -1, keepdims=True))[range(len(logits)), prompt[1:]]
            assert scores_of(client) == pytest.approx(wanted, abs=1e-4)


def test_scores_that_are_not_finite_fail_their_request_alone(tmp_path):
    def poison(name, data):
        if name == "token_embd.weight":
            data[300] = np.nan

    with seamline.load(write_tiny(tmp_path / "model.gguf", edit=poison), parallel=2, threads=1) as llm:
        bad, good = (Client(llm, [1, token, 2], 0, scores_prompt=True, max_tokens=0) for token in (300, 3))
        assert isinstance(bad.wait(), NumericsError) and good.wait().finish_reason == "length"


def test_a_request_may_decline_the_cache(tiny):
    with seamline.load(tiny, threads=1) as llm:
        replies = [Client(llm, some_tokens(70), reuses_prefix=r, max_tokens=4, **SEEDED).wait() for r in (1, 0, 1)]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 69]
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens
