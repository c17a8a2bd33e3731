"""Hybrid models on a card, under capture."""

from dataclasses import replace

import numpy as np
import pytest
from batching_support import Client, assert_matches_reference, is_at_rest
from tiny_gguf import HYBRID, relative_error, some_tokens, with_mtp, write_tiny
from tiny_models import checkpoint

import seamline
from seamline.engine.llm import batcher_of
from seamline.engine.session import Feed

TWO_LAYERS = replace(HYBRID, layers=2, extra_keys={**HYBRID.extra_keys, "full_attention_interval": 2})
KINDS = ("qwen35", "granitehybrid", "lfm2")
"""The delta rule, Mamba-2, and a convolution alone."""
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("state") / "model.gguf", with_mtp(TWO_LAYERS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("small", {}),
        *(pytest.param(name, {}, marks=slow) for name in KINDS),
        pytest.param("nemotron_h", {"precision": "high"}, marks=slow),
    ],
    ids=str,
)
def test_one_graph_serves_any_slots_and_its_spare_rows_touch_none(small, any_cuda, name, options):
    # The shorter step of a bucket comes second, so that its spare rows still name the slots of live sequences.
    lengths = [{0: 19, 1: 9, 2: 3}, {2: 17, 0: 1}, {0: 1, 1: 1, 3: 1, 2: 1}, {3: 1, 0: 2}, {2: 1}, {1: 1}]

    def steps(devices):
        model, logits = small if name == "small" else checkpoint(name), []
        with seamline.load(model, devices=devices, parallel=4, context=256, strict=True, **options) as llm:
            for step, counts in enumerate(lengths):
                feeds = [Feed(each, some_tokens(count, 4 * step + each)) for each, count in counts.items()]
                logits += list(llm._session.step(feeds, np.cumsum([*counts.values()]) - 1).copy())
        return logits

    assert all(error < 5e-3 for error in map(relative_error, steps("cuda:0"), steps("reference")))
    assert not any_cuda or (len(any_cuda.graphs), any_cuda.replays) == (3, 3)


@pytest.mark.parametrize("name", ["small", *(pytest.param(name, marks=slow) for name in KINDS[1:])])
def test_requests_resume_from_snapshots_taken_inside_and_after_a_step(small, any_cuda, name):
    model = small if name == "small" else checkpoint(name)
    prompts = [[*range(40, 61), *range(first, first + 6)] for first in (70, 80, 90)]
    with seamline.load(model, devices="cuda:0", parallel=2, context=256, strict=True) as llm:
        clients = []
        for prompt in prompts[:2]:  # the second shows where prompts part
            clients.append(Client(llm, prompt, 0, max_tokens=2, seed=1))
            clients[-1].wait()
        prompts.append(prompts[0] + clients[0].tokens + [98, 99])
        clients += [Client(llm, prompt, 0, max_tokens=2, seed=1) for prompt in prompts[2:]]
        assert [client.wait().cached_tokens for client in clients] == [0, 0, 21, 28]
        assert is_at_rest(llm)
    assert_matches_reference(model, prompts, clients)


@pytest.mark.parametrize("name", ["small", *(pytest.param(name, marks=slow) for name in KINDS)])
def test_a_rejected_draft_leaves_no_trace_in_the_state(small, any_cuda, name):
    """The small model's MTP block guesses wrongly. The others draft for themselves, and sampling rejects a part."""
    model, draft, count = (small, "mtp", 4) if name == "small" else (checkpoint(name), checkpoint(name), 7)
    with seamline.load(model, devices="cuda:0", draft=draft, draft_tokens=2, context=64, strict=True) as llm:
        client = Client(llm, prompt := some_tokens(5), 0, max_tokens=count, temperature=0.6, seed=1)
        client.wait()
        counts = batcher_of(llm).counts()
    assert counts.accepted_tokens < counts.drafted_tokens
    assert counts.accepted_tokens or draft == "mtp"
    assert not any_cuda or any_cuda.replays
    assert_matches_reference(model, [prompt], [client])
