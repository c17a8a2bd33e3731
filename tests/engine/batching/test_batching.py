"""Requests that share a model get the replies that they would get alone."""

import _thread
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from batching_support import Client, assert_matches_reference, drive, is_at_rest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_gguf import LLAMA, WINDOWED, planned_memory, quieten, some_tokens, write_tiny

import seamline
from seamline.backends.cpu import backend as cpu_backend
from seamline.backends.cpu.pool import ThreadPool
from seamline.engine.batching.step_thread import Job
from seamline.engine.batching.stepper import Stepper
from seamline.engine.llm import batcher_of
from seamline.engine.session import Session
from seamline.scheduler.runner import Runner

SEEDED = {"seed": 7, "temperature": 1.5, "max_tokens": 40, "ignore_eos": True}
PROMPT, POISON = some_tokens(70), 300


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    def poison(name, data):
        if name == "token_embd.weight":
            data[POISON] = np.nan

    folder = tmp_path_factory.mktemp("batching")
    return {
        "full": write_tiny(folder / "full.gguf", replace(LLAMA, context=2048)),
        "window": write_tiny(folder / "window.gguf", replace(WINDOWED, context=2048), quieten),
        "poisoned": write_tiny(folder / "poisoned.gguf", edit=poison),
    }


@pytest.fixture(params=["full", "window"])
def path(request, paths):
    return paths[request.param]


@pytest.fixture
def llm(paths):
    with seamline.load(paths["full"], parallel=4, context=1024) as loaded:
        yield loaded


@pytest.fixture
def steps(monkeypatch):
    """How many tokens each sequence added in each step."""
    seen, submit, step_one = [], Session.submit, Session.step_one

    def recorded(session, feeds, *rest):
        seen.append([len(feed.tokens) for feed in feeds])
        return submit(session, feeds, *rest)

    monkeypatch.setattr(Session, "submit", recorded)
    monkeypatch.setattr(Session, "step_one", lambda *arguments: seen.append([1]) or step_one(*arguments))
    return seen


def alone(path, prompts, **sampling):
    """Each from an empty cache."""
    with seamline.load(path, context=1024) as llm:
        return [llm._session.cache.clear() or llm.generate(prompt, **SEEDED | sampling).tokens for prompt in prompts]


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def test_a_seeded_request_is_the_same_among_15_others_and_after_a_prefix_hit(path, steps):
    prompts = [some_tokens(5 + 4 * seed, seed) for seed in range(1, 16)]
    prompts.insert(6, PROMPT)
    wanted = alone(path, prompts)
    with seamline.load(path, parallel=16) as llm:
        assert tokens_of(llm.generate_many(prompts, **SEEDED)) == wanted
        assert steps.count([1] * 16) > 30
        again = llm.generate(PROMPT, **SEEDED)
        assert (again.tokens, again.cached_tokens) == (wanted[6], len(PROMPT) - 1)
        assert is_at_rest(llm) and llm.memory() == planned_memory(llm.plan)


def test_when_pages_run_out_requests_wait_or_are_recomputed_and_none_is_cut_short(path):
    prompts = [some_tokens(30, seed) for seed in range(5)]
    with seamline.load(path, parallel=4, context=160) as llm:
        replies = llm.generate_many(prompts, **SEEDED | {"max_tokens": 131})
        assert batcher_of(llm).counts().recomputed > 0 and is_at_rest(llm)
    assert tokens_of(replies) == alone(path, prompts, max_tokens=131)
    assert {(len(reply.tokens), reply.cached_tokens) for reply in replies} == {(131, 0)}


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt(llm, steps):
    talking = Client(llm, PROMPT, max_tokens=100)
    drive(talking.batcher, lambda: talking.tokens)
    long, short = Client(llm, some_tokens(700, 1), max_tokens=1), Client(llm, some_tokens(9, 2), max_tokens=1)
    steps.clear()
    short.wait()
    assert len(steps) == 1
    long.wait()
    assert len(talking.tokens) == 1 + len(steps) == 7
    assert max(map(sum, steps)) == 1 + 128


def test_choices_that_run_at_once_compute_their_prompt_once(path, steps):
    prompt = some_tokens(200)
    wanted = [alone(path, [prompt], seed=seed)[0] for seed in range(4)]
    steps.clear()
    with seamline.load(path, parallel=4, context=448, batch=64) as llm:  # too few pages for four copies
        replies = [client.wait() for client in [Client(llm, prompt, **SEEDED | {"seed": seed}) for seed in range(4)]]
        assert batcher_of(llm).counts().recomputed == 0
    assert tokens_of(replies) == wanted and len(set(map(tuple, wanted))) == 4
    assert [reply.cached_tokens for reply in replies] == [0, 192, 192, 192]
    assert [1] * 4 in steps


def test_conversations_that_take_turns_each_continue_to_the_token(paths):
    opening = some_tokens(40)
    histories = [opening + some_tokens(30, seed) for seed in (1, 2)]
    with seamline.load(paths["full"]) as llm:
        for turn in range(3):
            for history in histories:
                reply = llm.generate(history, **SEEDED)
                assert turn == 0 or reply.cached_tokens == len(history) - 6
                history += [*reply.tokens, *some_tokens(5, turn)]


@pytest.mark.parametrize("shared", [20, 100, 290, 300])
def test_a_sliding_window_and_a_prompt_that_shares_part_of_the_last(paths, shared, steps):
    first = some_tokens(300)
    second = first[:shared] + some_tokens(25, 1)
    (wanted,) = alone(paths["window"], [second])
    with seamline.load(paths["window"], batch=32, snapshots=0) as llm:
        llm.generate(first, max_tokens=1)
        reply = llm.generate(second, **SEEDED)
        assert (reply.tokens, reply.cached_tokens) == (wanted, shared if shared > 200 else 0)
        steps.clear()
        llm.generate([*second, *reply.tokens, 1, 2], max_tokens=1)
        assert steps == [[3]], "appending recomputes nothing"


@pytest.mark.parametrize("options", [{}, {"gpu_layers": 2}, {"flash_attn": "off"}], ids=str)
def test_batches_on_sim_match_the_reference(path, options):
    prompts = [PROMPT, [*PROMPT, 3], some_tokens(5, 1), some_tokens(45, 2)]
    with seamline.load(path, devices="sim", parallel=3, batch=48, context=256, **options) as llm:
        clients = [Client(llm, prompt, top_logprobs=0, max_tokens=5, seed=1) for prompt in prompts]
        assert [client.wait().cached_tokens for client in clients] == [0, 70, 0, 0]
    assert_matches_reference(path, prompts, clients)


@pytest.mark.parametrize("options", [{}, {"flash_attn": "off"}, {"devices": "sim"}], ids=str)
def test_logits_that_are_not_finite_fail_one_request_and_leave_nothing_behind(paths, options):
    prompts, sampling = [some_tokens(9, seed) for seed in range(6)], SEEDED | {"logit_bias": {POISON: -np.inf}}
    with seamline.load(paths["poisoned"], parallel=3, context=128, **options) as llm:
        wanted = tokens_of(llm.generate_many(prompts, **sampling))
        llm._session.cache.clear()
        bad, *good = [Client(llm, prompt, **sampling) for prompt in [[POISON] * 60, *prompts]]
        assert isinstance(bad.wait(), seamline.NumericsError) and not bad.tokens
        assert [client.wait().tokens for client in good] == wanted  # some on the pages that the bad one had
        with pytest.raises(seamline.NumericsError, match="seamline check"):
            llm.generate_many([prompts[0], [POISON]], **sampling)
        assert is_at_rest(llm)


def test_a_failing_sampler_or_listener_harms_no_other(llm, paths):
    class Deaf(Client):
        def hear(self, event):
            super().hear(event)
            raise RuntimeError("gone")

    banned = Client(llm, [1], logit_bias=dict.fromkeys(range(LLAMA.vocab), -np.inf))
    deaf, good = Deaf(llm, [2]), Client(llm, PROMPT, **SEEDED)
    assert [good.wait().tokens] == alone(paths["full"], [PROMPT])
    assert isinstance(banned.outcome, seamline.OptionError) and isinstance(deaf.outcome, RuntimeError)
    assert len(deaf.tokens) == 1 and is_at_rest(llm)


def test_a_failed_device_fails_its_step_and_the_queue_goes_on(llm, paths, monkeypatch):
    clients = [Client(llm, some_tokens(9, seed), **SEEDED) for seed in range(5)]
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", lambda *_: (_ for _ in ()).throw(seamline.DeviceError("lost")))
        clients[0].wait()
    assert [type(client.outcome) for client in clients[:4]] == [seamline.DeviceError] * 4
    assert [clients[4].wait().tokens] == alone(paths["full"], [some_tokens(9, 4)])


def test_cancelling_frees_a_request_that_is_streaming_waiting_or_queued(paths):
    with seamline.load(paths["full"], parallel=2, context=256) as llm:
        streaming, waiting, queued = (Client(llm, some_tokens(200, seed)) for seed in range(3))
        batcher = streaming.batcher
        drive(batcher, lambda: len(streaming.tokens) == 3)
        assert (batcher.counts().running, batcher.counts().waiting) == (1, 2)
        unseen = Client(llm, [1])
        for client in (unseen, queued, waiting, streaming, streaming):
            batcher.cancel(client.handle)
        assert is_at_rest(llm)
        llm.generate([1], max_tokens=2)
        assert [len(client.events) for client in (streaming, waiting, queued, unseen)] == [3, 0, 0, 0]


def test_an_abandoned_stream_is_cancelled_without_the_collector(llm):
    gc.disable()
    try:
        for _ in llm.stream(PROMPT, ignore_eos=True):
            assert not is_at_rest(llm)
            break
        llm.stream(PROMPT)
        assert is_at_rest(llm)
    finally:
        gc.enable()


def test_a_stream_that_nobody_reads_gives_way_and_resumes(paths):
    with seamline.load(paths["full"]) as llm:
        sampling = SEEDED | {"max_tokens": 300}
        stream = llm.stream(PROMPT, **sampling)
        first = next(stream)
        llm.generate([1], max_tokens=3, ignore_eos=True)
        assert batcher_of(llm).counts().generated_tokens < 30
        assert first + "".join(stream) == llm.generate(PROMPT, **sampling).text


def test_calls_from_several_threads_share_steps(llm, paths, steps):
    prompts, sampling = [some_tokens(20, seed) for seed in range(4)], SEEDED | {"max_tokens": 60}
    with ThreadPoolExecutor(4) as threads:
        resume = batcher_of(llm)._thread.park()
        replies = [threads.submit(llm.generate, prompt, **sampling) for prompt in prompts]
        while batcher_of(llm).counts().waiting < 4:
            time.sleep(0.001)
        resume()
        found = [reply.result(60).tokens for reply in replies]
    assert steps == [[20] * 4] + [[1] * 4] * 59
    assert found == alone(paths["full"], prompts, max_tokens=60)


def test_logits_read_and_check_are_right_beside_running_requests(path):
    prompts = [some_tokens(50, seed) for seed in range(3)]
    wanted = alone(path, prompts)
    with seamline.load(path, parallel=2, context=256) as llm:
        calls = [
            lambda: llm.logits(some_tokens(256)).tolist(),
            lambda: llm.read(PROMPT, "output_norm")["output_norm"].tolist(),
            lambda: [each.fault for each in llm._check("Hello")],
        ]
        before = [call() for call in calls]
        clients = [Client(llm, prompt, **SEEDED) for prompt in prompts]
        for number, call in enumerate(calls):
            drive(clients[0].batcher, lambda goal=5 * number + 5: len(clients[0].tokens) >= goal)
            assert call() == before[number]
        assert [client.wait().tokens for client in clients] == wanted and is_at_rest(llm)


def test_calls_to_logits_that_evict_a_prompt_do_not_keep_it_from_ever_being_read(paths, monkeypatch):
    prompt, step, calls = some_tokens(100), Stepper.step, []
    with seamline.load(paths["full"], context=128, batch=32) as llm, ThreadPoolExecutor(1) as pool:
        client = Client(llm, prompt, **SEEDED | {"max_tokens": 2})

        def step_with_a_call_waiting(stepper):
            if not client.batcher._thread.jobs:
                calls.append(pool.submit(llm.logits, some_tokens(128, 1)))
            while not client.batcher._thread.jobs:
                time.sleep(0.001)
            return step(stepper)

        monkeypatch.setattr(Stepper, "step", step_with_a_call_waiting)
        drive(client.batcher, lambda: client.outcome or len(calls) > 5)
        monkeypatch.undo()
        assert len(calls) > 1 and all(call.result().shape[0] == 128 for call in calls)
    assert client.tokens == alone(paths["full"], [prompt], max_tokens=2)[0]


def test_many_threads_with_every_kind_of_call(llm, paths):
    prompts = [some_tokens(10 + seed, seed) for seed in range(8)]
    wanted = [(reply.text, llm.logits(prompts[0]).sum()) for reply in llm.generate_many(prompts, **SEEDED)] * 4

    def call(number):
        prompt = prompts[number % 8]
        next(llm.stream(prompt, ignore_eos=True))
        text = "".join(llm.stream(prompt, **SEEDED)) if number % 3 else llm.generate(prompt, **SEEDED).text
        return text, llm.logits(prompts[0]).sum()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(call, range(32), timeout=120)) == wanted
    assert is_at_rest(llm)


def test_closing_tells_every_open_request(llm):
    clients = [Client(llm, [seed]) for seed in range(20)]
    drive(clients[0].batcher, lambda: clients[0].tokens)
    llm.close()
    assert all("closed" in str(client.outcome) for client in clients)


@pytest.mark.parametrize("call", ["generate", "logits"])
def test_a_step_that_nobody_waits_for_ends_between_two_native_calls(paths, monkeypatch, call):
    monkeypatch.setattr(cpu_backend, "_LONGEST_CALL", 0)
    run, tables, interrupted = ThreadPool.run, [], threading.Event()

    def interrupting(pool, table):
        tables.append(table)
        if len(tables) == 2:
            _thread.interrupt_main()
            interrupted.wait(60)
        run(pool, table)

    with seamline.load(paths["full"]) as llm:
        monkeypatch.setattr(ThreadPool, "run", interrupting)
        with pytest.raises(KeyboardInterrupt):
            getattr(llm, call)(PROMPT)
        interrupted.set()
        assert is_at_rest(llm) and len(tables) == 2
        assert [llm.generate(PROMPT, **SEEDED).tokens] == alone(paths["full"], [PROMPT])


def test_an_exit_from_inside_a_step_fails_that_step_only(llm, paths, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(seamline.SeamlineError, match="SystemExit"):
        patch.setattr(Runner, "run", lambda *_: sys.exit(3))
        llm.generate(PROMPT)
    assert [llm.generate(PROMPT, **SEEDED).tokens] == alone(paths["full"], [PROMPT])


def test_a_pipeline_is_kept_full_with_separate_groups_and_following_chunks(paths, monkeypatch, steps):
    prompts, in_flight, depths = [some_tokens(100, seed) for seed in range(6)], [], []
    wanted, submit = alone(paths["window"], prompts), Runner.submit

    class Copied:
        def __init__(self, runner, inputs, sizes):
            self.logits = submit(runner, inputs, sizes).output("logits").copy()
            in_flight.append(self)
            depths.append(len(in_flight))

        def output(self, name, best=None):
            assert in_flight.pop(0) is self
            return self.logits

    monkeypatch.setattr(Runner, "submit", lambda *arguments: Copied(*arguments))
    with seamline.load(paths["window"], parallel=6, batch=32) as llm:
        llm._session.steps_in_flight = 3
        llm.generate(some_tokens(100, 9), max_tokens=1)
        assert depths == [1, 2, 3, 3]
        steps.clear()
        assert tokens_of(llm.generate_many(prompts, **SEEDED)) == wanted
    assert steps.count([1, 1]) > 90 and depths.count(3) > 100 and max(depths) == 3


@pytest.fixture(scope="module")
def crowded_and_spare(paths):
    with (
        seamline.load(paths["window"], parallel=3, context=192, batch=40, threads=1) as crowded,
        seamline.load(paths["window"], context=192, threads=1) as spare,
    ):
        yield crowded, spare


requests = st.tuples(st.integers(0, 130), st.integers(1, 40), st.integers(0, 70), st.integers(0, 9), st.booleans())


@given(st.lists(requests, min_size=2, max_size=7))
@settings(max_examples=25)
def test_any_arrivals_and_departures(crowded_and_spare, arrivals):
    (crowded, spare), staying = crowded_and_spare, []
    for number, (shared, own, most, delay, leaves) in enumerate(arrivals):
        prompt = some_tokens(130)[:shared] + some_tokens(own, number + 1)
        client = Client(crowded, prompt, **SEEDED | {"max_tokens": most})
        drive(client.batcher, iter([False] * delay + [True]).__next__)
        if leaves and number % 2:
            client.batcher.cancel(client.handle)
        else:
            spare._session.cache.clear()
            staying.append((client, spare.generate(prompt, **SEEDED | {"max_tokens": most}).tokens))
    assert all(client.wait().tokens == wanted for client, wanted in staying) and is_at_rest(crowded)


@pytest.mark.parametrize(
    ("prompts", "message"), [("Hello", "must be a list of prompts"), ([[1], []], "empty"), ([[1], 5], "token ids")]
)
def test_generate_many_refuses_a_bad_prompt_before_any_step(llm, steps, prompts, message):
    with pytest.raises(seamline.OptionError, match=message):
        llm.generate_many(prompts)
    assert llm.generate_many([]) == steps == [] and is_at_rest(llm)


def test_a_job_that_has_just_ended_does_not_cut_short_a_diagnostics_own_step(llm, monkeypatch):
    expected = llm.logits(PROMPT)[-1]
    assert is_at_rest(llm)
    ended = Job(bool)
    ended.caller.has_left = True
    monkeypatch.setattr(batcher_of(llm)._thread, "_job", ended)
    llm._session.cache.clear()
    assert np.array_equal(llm._session.extend(0, PROMPT), expected)
