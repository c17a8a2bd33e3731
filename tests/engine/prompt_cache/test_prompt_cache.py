"""Prefixes come back from the disk, and never change a reply."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from batching_support import Client, drive, is_at_rest
from prompt_cache_support import ask, entries, in_a_new_load, length_of, outcome
from tiny_gguf import HYBRID, LLAMA, WINDOWED, planned_memory, some_tokens, with_a_good_guesser, with_mtp, write_tiny
from tiny_models import quick_for

import seamline
from seamline.engine.batching import schedule
from seamline.engine.llm import batcher_of
from seamline.engine.prompt_cache.store import Store
from seamline.engine.session import Session
from seamline.scheduler.cache import parts
from seamline.scheduler.cache.snapshots import Markers

pytestmark = pytest.mark.filterwarnings("error::seamline.SeamlineWarning")
SHAPES = {"plain": LLAMA, "windowed": WINDOWED, "hybrid": HYBRID}
PROMPT = some_tokens(200)
each_kind = pytest.mark.parametrize("model", SHAPES, indirect=True)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "model.gguf", SHAPES[request.param])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prefixes"


def load(model, folder, **options):
    return seamline.load(model, **{"devices": "cpu", "threads": 1, "prompt_cache": folder, **options})


@each_kind
def test_a_prompt_a_next_turn_and_an_opening_come_back_after_a_restart(model, folder):
    first = in_a_new_load(model, PROMPT, 40, prompt_cache=folder)
    assert first[0] == 0
    prompts = {199: PROMPT, 239: PROMPT + first[1] + some_tokens(9, 1), 128: PROMPT[:140] + some_tokens(30, 2)}
    with seamline.load(model, devices="cpu") as cold:
        for cached, prompt in prompts.items():
            cold._session.cache.clear()
            # Neither the context, the batch nor the number of sequences changes a bit, so the key leaves them out.
            with load(model, folder, context=300, batch=48, parallel=2) as llm:
                assert ask(llm, prompt) == (cached, *ask(cold, prompt)[1:])
                assert llm.memory() == planned_memory(llm.plan) and is_at_rest(llm)


@pytest.mark.parametrize("model", quick_for(SHAPES, "hybrid"), indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"cache_type_k": "q8_0", "cache_type_v": "q4_0"},
        {"devices": "sim", "gpu_layers": 2},
        pytest.param({"devices": "reference", "threads": None}, marks=pytest.mark.slow),
        pytest.param({"flash_attn": "off"}, marks=pytest.mark.slow),
        pytest.param({"draft": "lookup"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_disk_gives_the_bits_that_memory_gives(model, folder, options):
    with load(model, folder, **options) as llm:
        ask(llm, PROMPT[:70])
        from_memory = ask(llm, PROMPT[:70])
    assert in_a_new_load(model, PROMPT[:70], prompt_cache=folder, **options) == from_memory
    assert from_memory[0] == 69


@pytest.mark.parametrize("model", ["windowed"], indirect=True)
def test_windows_are_kept_even_where_memory_has_no_snapshots(model, folder):
    in_a_new_load(model, PROMPT, prompt_cache=folder, snapshots=0, batch=32)
    other = PROMPT[:130] + some_tokens(9, 1)
    found = in_a_new_load(model, other, prompt_cache=folder, snapshots=0, batch=32)
    assert found == (128, *in_a_new_load(model, other)[1:])


@pytest.mark.parametrize("model", ["hybrid"], indirect=True)
def test_a_state_is_kept_where_prompts_have_parted(model, folder):
    prompts = [PROMPT[:100] + some_tokens(20, seed) for seed in (1, 2, 3)]
    assert [in_a_new_load(model, prompt, prompt_cache=folder)[0] for prompt in prompts] == [0, 0, 96]


@pytest.mark.parametrize("draft", quick_for(["model", "mtp"], "model"))
def test_a_draft_comes_back_too(draft, tmp_path, folder):
    path = write_tiny(tmp_path / "model.gguf", with_mtp(HYBRID), with_a_good_guesser)
    options = {"draft": "mtp" if draft == "mtp" else path, "batch": 32}

    def run():
        with load(path, folder, **options) as llm:
            return ask(llm, PROMPT, 12), batcher_of(llm).counts().accepted_tokens

    (cold, cold_accepted), (warm, accepted) = run(), run()
    assert warm == (199, *cold[1:]) and warm[1:] == in_a_new_load(path, PROMPT, 12)[1:]
    # A cold draft model reads one batch of the prompt for each token of the reply, and guesses nothing meanwhile.
    assert accepted > cold_accepted if draft == "model" else accepted == cold_accepted > 0


@each_kind
def test_a_growing_conversation_writes_only_what_is_new(model, folder, monkeypatch):
    written, publish = [], Store._publish
    monkeypatch.setattr(Store, "_publish", lambda *given: (written.append(given[1]), publish(*given)))
    text = PROMPT
    for turn in range(3):
        before, written[:] = len(text) - 30 if turn else 0, []
        cached, reply, _ = in_a_new_load(model, text, 20, prompt_cache=folder)
        lengths = [int(name.split("-")[1]) for name in written if "-file" not in name]
        assert cached == max(before - 1, 0) < min(lengths) and len(set(written)) == len(written)
        text = text + reply + some_tokens(30, turn)


@each_kind
def test_a_prompt_reaches_the_disk_without_a_close(model, folder):
    with load(model, folder) as llm:
        llm.generate(PROMPT, max_tokens=1)
        give_up = time.monotonic() + 60
        while len(entries(folder, "kv")) < 7:
            assert time.monotonic() < give_up
            time.sleep(0.01)
        assert in_a_new_load(model, PROMPT, prompt_cache=folder)[0] >= 128


def test_a_program_that_never_closes_its_model_leaves_its_prefixes(tiny, folder):
    code = "import seamline, sys; m = seamline.load(sys.argv[1], devices='cpu', prompt_cache=sys.argv[2])\n"
    subprocess.run([sys.executable, "-c", f"{code}m.generate({PROMPT}, max_tokens=1)", tiny, folder], check=True)
    assert in_a_new_load(tiny, PROMPT, prompt_cache=folder)[0] == 199


def test_steps_do_not_wait_for_a_stuck_disk_and_close_does(tiny, folder, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_QUEUED", 0)
    unstuck, write = threading.Event(), Store.write
    with load(tiny, folder, batch=32) as llm:  # its ring holds two pages
        monkeypatch.setattr(Store, "write", lambda *given: (unstuck.wait(60), write(*given)))
        cold = ask(llm, PROMPT)
        assert not entries(folder, "kv")
        unstuck.set()
    assert in_a_new_load(tiny, PROMPT, prompt_cache=folder) == (199, *cold[1:])


@each_kind
def test_what_is_evicted_before_its_turn_is_not_written_from_another_texts_pages(model, folder, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_QUEUED", 0)
    unstuck, write, prompts = threading.Event(), Store.write, [some_tokens(200, seed) for seed in range(3)]
    with load(model, folder, batch=32, context=256) as llm:
        monkeypatch.setattr(Store, "write", lambda *given: (unstuck.wait(60), write(*given)))
        cold = [ask(llm, prompt) for prompt in prompts]
        unstuck.set()
    with load(model, folder) as llm:
        warm = [ask(llm, prompt) for prompt in prompts]
    assert [each[1:] for each in warm] == [each[1:] for each in cold]
    assert warm[1][0] < 199 == warm[2][0]


@each_kind
def test_others_take_steps_while_a_prefix_is_read_and_its_reader_may_leave(model, folder, monkeypatch):
    cold = in_a_new_load(model, PROMPT, prompt_cache=folder)
    monkeypatch.setattr(schedule, "perf_counter", lambda: -1.0)  # each slice is over once it has begun
    with load(model, folder, parallel=3) as llm:
        batcher, neighbour = batcher_of(llm), Client(llm, some_tokens(5, 1), max_tokens=100)
        drive(batcher, lambda: neighbour.tokens)
        for steps in range(2, 14, 3):
            leaver, until = Client(llm, PROMPT, max_tokens=1), len(neighbour.tokens) + steps
            drive(batcher, lambda until=until: len(neighbour.tokens) >= until)
            batcher.cancel(leaver.handle)
            assert steps > 8 or not leaver.events
        readers = [Client(llm, PROMPT, top_logprobs=3, max_tokens=4, temperature=0) for _ in range(2)]
        assert [outcome(each) for each in readers] == [(199, *cold[1:])] * 2
        assert neighbour.wait() and is_at_rest(llm)


def test_a_page_that_ends_in_a_wrong_guess_is_not_written_under_the_replys_tokens(tiny, folder):
    def fail_before_the_draft_is_cut(session):
        follower = session.prompt_cache.follow(0, PROMPT[:64], 0, Markers())
        session.extend(0, [*PROMPT[:63], PROMPT[63] + 1])
        follower.keep_end()

    with load(tiny, folder) as llm:
        batcher_of(llm).alone(fail_before_the_draft_is_cut)
    assert [length_of(each) for each in entries(folder, "kv")] == [32]


DAMAGES = {
    "a flipped bit": lambda path, data: path.write_bytes(data[:99] + bytes([data[99] ^ 64]) + data[100:]),
    "cut short": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "a neighbour's": lambda path, data: shutil.copy(
        next(each for each in entries(path.parent) if each != path and each.stat().st_size == len(data)), path
    ),
    "gone": lambda path, data: path.unlink(),
}


@pytest.mark.parametrize("model", quick_for(SHAPES, "hybrid"), indirect=True)
@pytest.mark.parametrize("damage", quick_for(DAMAGES, "a flipped bit"))
def test_any_damaged_entry_is_a_miss_and_is_written_anew(model, damage, folder):
    cold, misses = in_a_new_load(model, PROMPT, prompt_cache=folder), 0
    with load(model, folder) as llm:
        for path in [each for each in entries(folder) if length_of(each)]:
            DAMAGES[damage](path, path.read_bytes())
            found = []
            for _ in range(2):
                batcher_of(llm).alone(lambda session: (session.writer.flush(), session.cache.clear()))
                cached, *reply = ask(llm, PROMPT)
                assert reply == list(cold[1:])
                found.append(cached)
            assert found[1] >= 192
            misses += found[0] < 199
    assert misses >= 7


def test_a_full_disk_is_one_warning(tiny, folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cold = in_a_new_load(tiny, PROMPT)
    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(seamline.SeamlineWarning, match="cannot write to .*No space left") as caught:
        assert in_a_new_load(tiny, PROMPT, prompt_cache=folder) == cold
    assert len(caught) == 1 and not list(folder.iterdir())
    assert in_a_new_load(tiny, PROMPT, prompt_cache=folder) == cold  # though warnings are errors here


def test_a_prefix_that_leads_to_logits_that_are_not_finite_is_not_kept(tiny, folder, monkeypatch):
    in_a_new_load(tiny, PROMPT[:70], 1, prompt_cache=folder)
    monkeypatch.setattr(Session, "collect", lambda _, pending, best: pending.output("logits") * np.nan)
    with pytest.raises(seamline.NumericsError):
        in_a_new_load(tiny, PROMPT, prompt_cache=folder, batch=32)
    assert not entries(folder, "kv")


def test_the_limit_drops_the_least_recently_used_from_their_ends(tiny, folder):
    page = 28 << 10
    first, second, third = (some_tokens(129, seed) for seed in range(3))  # four pages each
    for prompt in (first, second, first, third):
        in_a_new_load(tiny, prompt, 1, prompt_cache=folder, prompt_cache_size=10 * page + 4096)
        assert sum(each.stat().st_size for each in folder.iterdir()) <= 10 * page + 4096
    with load(tiny, folder) as llm:
        assert [ask(llm, prompt)[0] for prompt in (first, second, third)] == [128, 64, 128]


def test_a_request_that_declines_the_cache_neither_reads_nor_writes(tiny, folder):
    in_a_new_load(tiny, PROMPT[:100], prompt_cache=folder)
    before = entries(folder, "kv")
    with load(tiny, folder) as llm:
        assert ask(llm, PROMPT, reuses_prefix=False)[0] == 0
    assert entries(folder, "kv") == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_writes_too(tiny, folder):
    with load(tiny, folder) as llm:
        llm.generate(PROMPT[:40], max_tokens=1)
        if not (child := os.fork()):
            try:
                llm.generate(PROMPT, max_tokens=1)
                llm.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert llm.generate(PROMPT, max_tokens=1).cached_tokens == 199


def test_the_plan_says_what_it_will_do_and_touches_nothing(tmp_path, folder):
    path = write_tiny(tmp_path / "model.gguf", replace(HYBRID, layers=8))
    without, plan = seamline.plan(path), seamline.plan(path, prompt_cache=folder, prompt_cache_size="1GB")
    more = planned_memory(plan)["cpu"]["compute"] - planned_memory(without)["cpu"]["compute"]
    # Two layers of attention with 2 heads of 32, and six of 4 states of 32 by 32 and a convolution of 3 by 256.
    token, state = 2 * 2 * 2 * 32 * 2, 6 * 4 * (4 * 32 * 32 + 3 * 256)
    assert more == (16 << 20) + state and not folder.exists()
    assert plan.choices[-1] == (
        f"prefixes are kept in {folder}, up to 953.7 MiB: {token} bytes a token and {state:,} bytes a snapshot, "
        "through 16.1 MiB of the host's compute memory"
    )


def test_what_cannot_work_is_refused(tiny, folder):
    for options, message in [
        ({"prompt_cache": tiny}, "is a file. Name a folder"),
        ({"prompt_cache": tiny / "inside"}, "cannot make the folder"),
        ({"prompt_cache_size": "1GiB"}, "Name one with prompt_cache"),
        *(({"prompt_cache": folder, "prompt_cache_size": size}, "with its unit") for size in ("10", 0, True, "lots")),
    ]:
        with pytest.raises(seamline.OptionError, match=message):
            seamline.load(tiny, **options)
    with pytest.raises(seamline.UnsupportedError, match="across ranks"):
        seamline.plan(tiny, devices="rank0/cpu@1GiB,rank1/cpu@1GiB", prompt_cache=folder)
