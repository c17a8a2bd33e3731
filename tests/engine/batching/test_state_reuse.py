"""Models with state or windows reuse prefixes, take drafts back and give way, and still reply as from a cold start."""

from dataclasses import replace

import pytest
from batching_support import Client, drive, is_at_rest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_gguf import HYBRID, WINDOWED, planned_memory, quieten, some_tokens, with_a_good_guesser, with_mtp, write_tiny

import seamline
from seamline.engine.llm import batcher_of
from seamline.graph.state_ops import FROM_ZERO

SEEDED = {"seed": 7, "temperature": 0.2, "ignore_eos": True}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    def blur(name, data):
        with_a_good_guesser(name, data)
        data *= 0.9 if "ffn_down" in name else 1

    folder, hybrid = tmp_path_factory.mktemp("state"), replace(HYBRID, context=8192)
    return {
        "state": write_tiny(folder / "state.gguf", with_mtp(hybrid), with_a_good_guesser),
        "blurred": write_tiny(folder / "blurred.gguf", with_mtp(hybrid), blur),
        "window": write_tiny(folder / "window.gguf", replace(WINDOWED, context=8192), quieten),
    }


def cold(llm, prompt, count):
    llm._session.cache.clear()
    return llm.generate(prompt, max_tokens=count, **SEEDED)


ACTIONS = st.tuples(
    st.sampled_from(["append", "append", "edit", "repeat", "new", "cancel"]),
    st.integers(0, 7),  # which earlier request
    st.integers(1, 70),  # how many tokens
    st.integers(0, 24),  # how many steps follow
)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("state", {}),
        ("state", {"snapshots": 0, "draft": "mtp", "draft_tokens": 2}),
        ("state", {"snapshots": 3, "draft": "blurred", "draft_tokens": 4}),
        ("window", {"snapshots": 2, "draft": "state"}),
    ],
    ids=str,
)
def test_any_history_of_requests_gives_the_replies_of_a_cold_start(paths, model, options):
    options = {name: paths.get(value, value) for name, value in options.items()}
    with (
        seamline.load(paths[model], parallel=3, context=384, batch=48, threads=1, strict=True, **options) as llm,
        seamline.load(paths[model], context=384, threads=1) as plain,
    ):
        batcher = batcher_of(llm)

        @settings(max_examples=5)
        @given(st.lists(ACTIONS, min_size=6, max_size=14))
        def run(actions):
            requests = []
            for action, which, count, steps in actions:
                prompt, client = requests[which % len(requests)] if requests else ([], None)
                whole, fresh = prompt + (client.tokens if client else []), some_tokens(count, which) * (1 + count % 2)
                if action == "cancel" and client:
                    batcher.cancel(client.handle)
                    continue
                texts = {"append": whole + fresh, "edit": whole[:-count] + fresh[:9], "repeat": prompt or fresh}
                prompt = texts.get(action, fresh)[:300]
                requests.append((prompt, client := Client(llm, prompt, max_tokens=16, **SEEDED)))
                until = batcher.counts().steps + steps
                drive(batcher, lambda: client.outcome or batcher.counts().steps >= until)  # noqa: B023
            for prompt, client in requests:
                tokens = client.tokens if client.handle.caller.has_left else client.wait().tokens
                assert tokens == cold(plain, prompt, 16).tokens[: len(tokens)]
            assert is_at_rest(llm)
            assert model == "window" or set(llm._session.cache.states.held()) == {FROM_ZERO}

        run()
        counts = batcher.counts()
        assert counts.cached_tokens and llm.memory() == planned_memory(llm.plan)
        assert "draft" not in options or (model == "state") <= counts.accepted_tokens < counts.drafted_tokens


@pytest.mark.parametrize("model", ["state", "window"])
def test_appending_recomputes_nothing(paths, model):
    with seamline.load(paths[model]) as llm:
        prompt = some_tokens(70)
        for turn in range(6):
            reply = llm.generate(prompt, max_tokens=20, **SEEDED)
            assert reply.cached_tokens == (len(prompt) - 46 if turn else 0)  # a reply's last token was never read
            last, prompt = prompt, prompt + reply.tokens + some_tokens(45, turn)
        assert llm.generate(last, max_tokens=20, **SEEDED) == replace(reply, cached_tokens=len(last) - 1)
        assert cold(llm, last, 20).tokens == reply.tokens


@pytest.mark.parametrize(
    ("model", "options", "least"),
    [
        ("state", {}, 256),
        ("window", {}, 400),
        ("window", {"context": 1024}, 256),
        ("window", {"context": 2048, "batch": 64}, 256),
    ],
)
def test_a_prompt_that_shares_400_of_the_last_900_tokens_reuses_them(paths, model, options, least):
    with seamline.load(paths[model], **options) as llm:
        first = some_tokens(900)
        second = first[:400] + some_tokens(100, 1)
        llm.generate(first, max_tokens=8, **SEEDED)
        reply = llm.generate(second, max_tokens=8, **SEEDED)
        assert reply.cached_tokens >= least and reply.tokens == cold(llm, second, 8).tokens


def test_a_reply_that_comes_back_cut_is_not_read_again(paths):
    with seamline.load(paths["state"]) as llm:
        prompt = some_tokens(40)
        reply = llm.generate(prompt, max_tokens=600, **SEEDED)
        later = prompt + reply.tokens[:-5] + some_tokens(9, 1)
        second = llm.generate(later, max_tokens=8, **SEEDED)
        assert second.cached_tokens == 40 + 512 and second.tokens == cold(llm, later, 8).tokens


def test_prompt_lookup_rolls_the_state_back(paths):
    with seamline.load(paths["state"], draft="lookup") as llm, seamline.load(paths["state"]) as plain:
        prompt, greedy = some_tokens(12) * 4, {"max_tokens": 300, "temperature": 0, "ignore_eos": True}
        assert llm.generate(prompt, **greedy) == plain.generate(prompt, **greedy)
        counts = batcher_of(llm).counts()
        assert 0 < counts.accepted_tokens < counts.drafted_tokens
