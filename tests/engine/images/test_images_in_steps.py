"""Images among prefixes, neighbours and drafts."""

import gc

import numpy as np
import pytest
from batching_support import Client, drive
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import TOKENS, quick_for
from tiny_towers import asking, noise, reply_logits, seeing_checkpoint

import seamline
from seamline.engine.attachments import ID_MASK, Attachments
from seamline.engine.images.pixels import Pixels
from seamline.engine.images.projector import Rows

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
KINDS = quick_for(["gemma3", "qwen3vl", "qwen35", "gemma4", "smolvlm"], "gemma3")
FIRST, SECOND = noise(61, 40), noise(61, 40, 1)
QUESTION, GREEDY = asking("Look at ", FIRST, " and at ", SECOND, " now."), {"temperature": 0, "max_tokens": 8}


def load(name, **options):
    return seamline.load(seeing_checkpoint(name), mmproj=True, devices="cpu", **options)


def count_encodings(llm):
    runner, runs = llm._session.loaded.runners["vision"], []
    run = runner.run
    runner.run = lambda *arguments: runs.append(run(*arguments))
    return runs


def logits(llm, messages=QUESTION):
    return reply_logits(llm, messages, TOKENS[:4])[0]


@pytest.mark.parametrize("name", KINDS)
def test_a_follow_up_encodes_nothing_and_another_picture_shares_nothing(name):
    follow_up = [*QUESTION, {"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Sure?"}]
    other = asking("Look at ", SECOND, " and at ", SECOND, " now.")
    with load(name) as fresh:
        expected_other = logits(fresh, other)
    with load(name) as fresh:
        expected = logits(fresh, follow_up)
    with load(name) as llm:
        runs, first = count_encodings(llm), logits(llm)
        for_both = len(runs)
        assert np.array_equal(logits(llm, follow_up), expected) and len(runs) == for_both > 0
        assert np.array_equal(logits(llm, other), expected_other) and len(runs) == 2 * for_both
    assert not np.array_equal(first, expected_other)


@pytest.mark.parametrize("name", KINDS)
def test_bits_do_not_depend_on_the_batch_or_on_neighbours(name):
    chats = [asking("Hello"), QUESTION, asking(noise(20, 50, 3), "What?"), asking("a b " * 40, FIRST)]
    asked = GREEDY | {"ignore_eos": True, "logprobs": True}
    with load(name) as llm:
        expected = [llm.chat(chat, **asked).logprobs for chat in chats]
    for options in ({"batch": 70}, {"batch": 70, "parallel": 4}, {"batch": 70, "parallel": 4, "context": 320}):
        with load(name, **options) as llm:
            assert [reply.logprobs for reply in llm.generate_many(chats, **asked)] == expected


@pytest.mark.parametrize("draft", quick_for(["lookup", "model"], "lookup"))
def test_a_draft_leaves_the_reply_as_it_is(draft):
    messages, asked = asking(FIRST, " a b c ", SECOND, " a b c "), GREEDY | {"max_tokens": 24, "ignore_eos": True}
    with load("gemma3") as llm:
        expected = llm.chat(messages, **asked).tokens
    with load("gemma3", draft=seeing_checkpoint("gemma3") if draft == "model" else draft) as llm:
        assert llm.chat(messages, **asked).tokens == expected
        assert draft == "lookup" or llm._batcher.counts().drafted_tokens


def test_the_disk_keeps_a_pictures_prefix_for_that_picture_alone(tmp_path):
    with load("gemma3", prompt_cache=tmp_path) as llm:
        expected = logits(llm)
    with load("gemma3", prompt_cache=tmp_path) as llm:
        runs = count_encodings(llm)
        assert np.array_equal(logits(llm), expected) and not runs
    with load("gemma3", prompt_cache=tmp_path) as llm:
        runs = count_encodings(llm)
        logits(llm, asking("Look at ", SECOND, " and at ", FIRST, " now."))
        assert len(runs) == 2


def test_an_image_that_must_be_read_whole_needs_a_batch_that_holds_it():
    with pytest.warns(seamline.SeamlineWarning, match="a batch under 68"):
        llm = load("gemma3", batch=32)
    with llm:
        with pytest.raises(seamline.OptionError, match=r"36 tokens of an image in one step.*--batch 68"):
            llm.chat(QUESTION, **GREEDY)
        assert llm.chat(asking("Hello"), **GREEDY).tokens


def test_the_default_batch_holds_such_an_image(monkeypatch):
    monkeypatch.setattr("seamline.scheduler.fitting.DEFAULT_BATCH", 32)
    assert seamline.plan(seeing_checkpoint("gemma3"), mmproj=True, devices="cpu").batch == 68


def test_a_picture_that_cannot_be_read_ends_only_its_request(monkeypatch):
    def fail(*_):
        raise MemoryError

    with load("gemma3", parallel=2) as llm:
        alone = llm.generate(TOKENS[:5], **GREEDY, ignore_eos=True).tokens
        neighbour = Client(llm, TOKENS[:5], **GREEDY)
        drive(llm._batcher, lambda: neighbour.tokens)
        monkeypatch.setattr(Pixels, "patches", fail)
        with pytest.raises(MemoryError):
            llm.chat(QUESTION, **GREEDY)
        neighbour.wait()
    assert neighbour.outcome.tokens == alone


def test_a_request_that_waits_holds_no_pixels():
    with load("gemma3") as llm:
        before = sum(type(each) is Pixels for each in gc.get_objects())
        call = llm._answer(QUESTION, {})
        assert len(call.request.images) == 2
        assert sum(type(each) is Pixels for each in gc.get_objects()) <= before


def test_the_tower_is_in_the_plan_only_when_asked_for_and_shares_the_arena():
    plain = seamline.plan(seeing_checkpoint("gemma3"), devices="cpu")
    with load("gemma3") as llm:
        llm.chat(QUESTION, **GREEDY)
        (device,), phases = llm.plan.to_dict()["devices"], llm.plan.phases
        assert llm.memory()["cpu"] == {kind: device[kind] for kind in ("weights", "cache", "compute")}
    assert list(plain.phases) == ["prefill", "decode"] and list(phases) == ["prefill", "decode", "vision"]
    assert device["compute"] == max(phase.arenas["cpu"].size for phase in phases.values())


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 4)), max_size=3), st.data())
def test_any_part_of_a_sequence_has_the_positions_that_a_walk_through_it_gives(pictures, data):
    images, walked = [], []

    def add_text(count):
        first = max(map(max, walked), default=-1) + 1
        walked.extend([first + n] * 3 for n in range(count))

    for text, height, width in pictures:
        add_text(text)
        images.append((len(walked), Rows((height, width), b"", None)))
        first = walked[-1][0] + 1
        walked += [[first, first + line, first + column] for line in range(height) for column in range(width)]
    add_text(3)
    start = data.draw(st.integers(0, len(walked) - 1))
    stop = data.draw(st.integers(start + 1, len(walked)))
    assert Attachments(images).positions_on_axes(start, stop).tolist() == walked[start:stop]
    assert [key & ID_MASK for key in Attachments(images, (0.5,)).keys([7] * len(walked))] == [7] * len(walked)
