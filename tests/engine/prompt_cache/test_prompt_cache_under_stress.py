"""Writers that are killed, processes that share a folder, and requests that crowd each other out."""

import io
import os
import random
import signal
import time
import zlib

import pytest
from batching_support import Client, drive, is_at_rest
from prompt_cache_support import ask, entries, outcome
from tiny_gguf import HYBRID, LLAMA, WINDOWED, some_tokens, write_tiny

import seamline
from seamline.engine.batching import schedule
from seamline.engine.prompt_cache import store

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::seamline.SeamlineWarning", "ignore:.*fork:DeprecationWarning"),
]
KILLS = 200
ALONE = {"devices": "cpu", "threads": 1}


def in_a_child(work):
    """A fork, which has the kernels already."""
    if child := os.fork():
        return child
    status = 1
    try:
        work()
        status = 0
    finally:
        os._exit(status)


class SlowFile(io.FileIO):
    """On a disk so slow that a random moment often falls inside a write."""

    def write(self, data):
        for start in range(0, len(data), 8192):
            super().write(data[start : start + 8192])
            time.sleep(0.001)


def slow_open(file, mode, **keywords):
    return SlowFile(file, mode, **keywords)


def is_whole(path):
    data = path.read_bytes()
    return data[12:16] == zlib.crc32(path.name.encode() + data[24:]).to_bytes(4, "little")


def test_no_kill_leaves_an_entry_that_changes_a_reply(tmp_path):
    shapes = [LLAMA, WINDOWED, HYBRID]
    models = [write_tiny(tmp_path / f"{index}.gguf", shape) for index, shape in enumerate(shapes)]
    options, folder, rng = {**ALONE, "batch": 32}, tmp_path / "prefixes", random.Random(0)
    on_disk = {"prompt_cache": folder, "prompt_cache_size": "2MiB", **options}
    half_written, reused = 0, set()
    for model, kills in zip(models, (range(start, KILLS, 3) for start in range(3)), strict=True):
        with seamline.load(model, **options) as cold, seamline.load(model, **on_disk) as warm:
            for kill in kills:
                prompts = [some_tokens(40) + some_tokens(length, kill + 1) for length in (100, 140)]
                started = time.perf_counter()
                cold._session.cache.clear()
                wanted = [ask(cold, prompt)[1:] for prompt in prompts]
                seconds, (begun, begin) = time.perf_counter() - started, os.pipe()

                def write(prompts=prompts, begin=begin):
                    store.open = slow_open
                    os.write(begin, b".")
                    for prompt in prompts:
                        warm.generate(prompt, max_tokens=4)
                    time.sleep(60)

                child = in_a_child(write)
                os.read(begun, 1)
                time.sleep(rng.uniform(0, seconds + 0.04))
                os.kill(child, signal.SIGKILL)
                assert os.waitpid(child, 0)[1] == signal.SIGKILL
                os.close(begun), os.close(begin)
                half_written += any(folder.glob("*.partial"))
                assert all(map(is_whole, entries(folder)))
                with seamline.load(model, **on_disk) as restarted:
                    found = [ask(restarted, prompt) for prompt in prompts]
                assert [each[1:] for each in found] == wanted
                assert not any(folder.glob("*.partial"))
                reused.add(found[0][0])
    print(f"{half_written} of {KILLS} kills left a file half written; restarts reused {sorted(reused)} tokens")
    assert half_written >= KILLS // 10 and len(reused) >= 4


def test_two_processes_share_a_folder_that_is_too_small(tmp_path):
    model, folder = write_tiny(tmp_path / "model.gguf", HYBRID), tmp_path / "prefixes"
    prompts = [some_tokens(64) + some_tokens(90, seed) for seed in range(1, 9)]
    with seamline.load(model, **ALONE) as cold:
        wanted = [ask(cold, prompt)[1:] for prompt in prompts]

    def work():
        hits = 0
        with seamline.load(model, prompt_cache=folder, prompt_cache_size="700KiB", **ALONE) as llm:
            for index in random.Random(os.getpid()).choices(range(len(prompts)), k=300):
                llm._batcher.alone(lambda session: session.cache.clear())
                cached, *reply = ask(llm, prompts[index])
                assert tuple(reply) == wanted[index]
                hits += cached > 64
        assert 30 < hits < 290

    assert [os.waitpid(child, 0)[1] for child in [in_a_child(work) for _ in range(2)]] == [0, 0]
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 700 << 10


@pytest.mark.parametrize("shape", [LLAMA, WINDOWED, HYBRID], ids=lambda shape: shape.architecture)
@pytest.mark.parametrize("seed", range(4))
def test_requests_that_share_crowd_and_leave_get_their_cold_replies(shape, seed, tmp_path, monkeypatch):
    model, rng, texts = write_tiny(tmp_path / "model.gguf", shape), random.Random(seed), [some_tokens(150)]
    monkeypatch.setattr(schedule, "perf_counter", lambda: -1.0)  # one entry is read between two steps
    options = {"parallel": 3, "context": 448 if shape == WINDOWED else 320, "batch": 48}
    options |= {"snapshots": (1, None, 0, None)[seed] if shape != LLAMA else None}
    options |= {"draft": (None, None, "lookup", model)[seed], "prompt_cache": tmp_path / "prefixes"}
    with seamline.load(model, **ALONE) as cold:
        for _ in range(6):
            with seamline.load(model, **ALONE, **options) as llm:
                asked = []
                for _ in range(12):
                    text = rng.choice(texts)
                    prompt = text[: rng.choice([200, rng.randint(1, 200)])] + some_tokens(rng.choice([0, 9, 50]), seed)
                    asked.append((prompt, Client(llm, prompt, top_logprobs=3, max_tokens=20, temperature=0)))
                    turns = iter(range(rng.randrange(12)))
                    drive(llm._batcher, lambda turns=turns: next(turns, None) is None)
                    if rng.random() < 0.2:
                        llm._batcher.cancel(asked.pop()[1].handle)
                for prompt, client in asked:
                    cold._session.cache.clear()
                    assert outcome(client)[1:] == ask(cold, prompt, 20)[1:]
                    texts.append(prompt + client.tokens)
                assert is_at_rest(llm)
