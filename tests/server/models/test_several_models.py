import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from server_support import CHAT, COMPLETE, ENDLESS, PRINTABLE, read_response, refusal, started, until, user
from tiny_gguf import LLAMA, planned_memory, write_tiny

import seamline
from seamline.backends.cpu import backend as cpu
from seamline.engine.local_models.budgets import Budgets
from seamline.options import Options

NAMES = ("a", "b", "c")
GREEDY = {"temperature": 0, "logit_bias": PRINTABLE}
COUNTING = """
import os, threading, weakref
from seamline.backends import host_memory
real, lock, live = host_memory.zero_pages, threading.RLock(), [0]
def add(nbytes):
    with lock:
        live[0] += nbytes
        os.write(2, f"mapped {live[0]}\\n".encode())
def counted(nbytes, huge):
    memory = owner = real(nbytes, huge=huge)
    while getattr(owner, "base", None) is not None or isinstance(owner, memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    add(nbytes)
    weakref.finalize(owner, add, -nbytes)
    return memory
host_memory.zero_pages = counted
"""
"""Logs the bytes that are mapped for buffers, until the system really has them back."""


def mapped(server):
    return [int(line.split()[1]) for line in server.log.splitlines() if line.startswith("mapped ")]


def statuses(server):
    return {entry["id"]: entry["status"]["value"] for entry in server.http.get("/v1/models").json()["data"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three models of one size, which give different replies."""
    folder = tmp_path_factory.mktemp("private folder")
    for shift, name in enumerate(NAMES):
        write_tiny(folder / f"{name}.gguf", edit=lambda _, data, by=shift: data.__setitem__(..., data * (1 - 0.7 * by)))
    return folder


@pytest.fixture(scope="module")
def size(folder):
    return sum(planned_memory(seamline.plan(folder / "a.gguf", parallel=4, threads=1))["cpu"].values())


@pytest.fixture(scope="module")
def room_for_two(size, template):
    return "--devices", f"cpu@{size * 5 // 2}B", "-t", 1, "--chat-template-file", template


@pytest.fixture(scope="module")
def several(folder, room_for_two, tmp_path_factory):
    extra = tmp_path_factory.mktemp("private extra")
    (extra / "cut.gguf").write_bytes((folder / "a.gguf").read_bytes()[:5000])
    config = extra / "models.toml"
    tables = f"[models.b]\ntop_k = 7\ncontext = 256\n[models.huge]\nmodel = '{folder / 'a.gguf'}'\ncontext = 100000"
    config.write_text(tables)
    with started(folder, "--models-dir", extra, "--config", config, *room_for_two, prelude=COUNTING) as server:
        yield server


def test_plans_and_properties_load_nothing(several):
    before = statuses(several)
    assert before.keys() == {*NAMES, "cut", "huge"}
    assert [several.http.get(f"/plan?model={name}").json()["context"] for name in "ab"] == [512, 256]
    defaults = several.http.get("/props?model=b").json()["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["top_k"]) == (256, 7)
    assert statuses(several) == before


ROUTES = {
    CHAT: {"messages": user("Hi"), "max_tokens": 2},
    COMPLETE: {"prompt": "Hi", "max_tokens": 2},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/completion": {"prompt": "Hi", "n_predict": 2},
    "/tokenize": {"content": "Hi"},
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_protocol_picks_a_model_by_its_id_alone(several, folder, route):
    assert several.ok(route, model="b", **ROUTES[route]).get("model", "b") == "b"
    until(lambda: f"POST {route} 200 | model b" in several.log)
    for name, status in ((str(folder / "a.gguf"), 404), ("owner/repo", 404), (None, 400)):
        response = several.post(route, model=name, **ROUTES[route])
        assert response.status_code == status and "a, b, c, cut, huge" in response.json()["error"]["message"]
        assert (response.json().get("type") == "error") == (route == "/v1/messages")


def test_models_that_cannot_load_say_why_and_unload_nothing(several):
    for name in "ab":
        several.ok("/tokenize", model=name, content="a")
    _, code, message = refusal(several.post(COMPLETE, model="huge", prompt="a"))
    assert code == "model_does_not_fit" and "MiB short of its" in message
    status, code, message = refusal(several.post(COMPLETE, model="cut", prompt="a"))
    assert (status, code) == (500, "model_load_failed") and "cut.gguf" in message and "private" not in message
    assert [name for name, status in statuses(several).items() if status == "loaded"] == ["a", "b"]
    memory = several.http.get("/memory").json()
    assert memory["devices"][0]["held"] == mapped(several)[-1] == several.metric("memory_held_bytes", device="cpu")
    assert [each["id"] for each in memory["models"]] == ["a", "b"]


def test_keep_alive_unloads_and_the_memory_returns(several):
    for name in NAMES:
        several.ok(COMPLETE, model=name, prompt="a", max_tokens=1, keep_alive="0s")
    until(lambda: several.http.get("/memory").json()["devices"][0]["held"] == 0)
    assert (mapped(several)[-1], set(statuses(several).values())) == (0, {"unloaded"})


@pytest.mark.slow
def test_500_mixed_requests_over_three_models_with_room_for_two(folder, size, template, room_for_two):
    clients, rng, wanted = 12, random.Random(0), {}
    for name in NAMES:
        with seamline.load(folder / f"{name}.gguf", chat_template_file=template, threads=1) as llm:
            sampling = {"temperature": 0, "max_tokens": 6, "logit_bias": {int(key): False for key in PRINTABLE}}
            wanted[name] = llm.generate("Hi", **sampling).text, llm.chat(user("Hi"), **sampling).text
    assert len(set(wanted.values())) == 3
    # Most are for one model, which is therefore never idle by chance.
    requests = [(rng.choice("aaaabc"), rng.choice([*ROUTES]), rng.random() < 0.5) for _ in range(500)]
    finished = []

    def send(index):
        name, route, stream = requests[index]
        fields = ROUTES[route] | {"model": name} | ({} if route == "/tokenize" else {"stream": stream})
        if route in (CHAT, COMPLETE):
            reply = server.ok(route, **fields | GREEDY | {"max_tokens": 6})
            choices = [chunk["choices"][0] for chunk in (reply[:-1] if stream else [reply])]
            parts = [each.get("text") or each.get("delta", each.get("message", {})).get("content") for each in choices]
            assert "".join(filter(None, parts)) == wanted[name][route == CHAT]
        else:
            response = server.post(route, **fields)
            assert response.status_code == 200 and '"error":{' not in response.text
        finished.append(index)

    with started("--models-dir", folder, *room_for_two, prelude=COUNTING) as server:
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(send, range(500)))
        assert server.metric("model_loads_total") > 10
        assert 2 * size == max(mapped(server))
    overtaken = max(sum(other > index for other in finished[:place]) for place, index in enumerate(finished))
    assert len(finished) == 500 and overtaken < 15 * clients


@pytest.mark.slow
def test_a_stream_is_kept_alive_while_it_waits_for_a_running_request(folder, template):
    hurried = "from seamline.server.transport import front\nfront._TICK_SECONDS = 0.02"
    flags = ("--models-max", 1, "-c", 1 << 17, "-t", 1, "--chat-template-file", template)
    with started(folder / "a.gguf", folder / "b.gguf", *flags, prelude=hurried) as server:
        running = server.begin(model="a", **ENDLESS)
        until(lambda: server.metric("sequences_running", model="a"))
        fails_later = server.begin("/v1/responses", model="b", stream=True, previous_response_id="no", input="a")
        with server.http.stream("POST", CHAT, json=ROUTES[CHAT] | {"model": "b", "stream": True}) as response:
            lines = response.iter_lines()
            assert next(lines) == ": waiting" and fails_later.recv(1, 2) == b"H"
            assert (statuses(server), server.http.get("/health").status_code) == ({"a": "loaded", "b": "loading"}, 200)
            running.close()
            assert [*filter(None, lines)][-1] == "data: [DONE]"
        last = read_response(fails_later)[1].strip().splitlines()
        assert last[-2] == "event: error" and json.loads(last[-1].removeprefix("data: "))["error"]["message"]
        server.process.terminate()
        assert server.process.wait() == 0


@pytest.mark.slow
def test_one_model_sleeps_only_if_it_is_told_to(tiny):
    with started(tiny, "-t", 1, "--sleep-idle-seconds", 0, prelude=COUNTING) as server:
        until(lambda: "Unloaded" in server.log)
        assert mapped(server)[-1] == 0 and server.http.get("/props").json()["is_sleeping"]
        assert server.ok(COMPLETE, model="any", prompt="a", max_tokens=1, keep_alive=-1)["model"] == "tiny.gguf"
        assert statuses(server) == {"tiny.gguf": "loaded"}


def test_models_share_one_pool_of_threads(tiny, monkeypatch):
    made, real = [], cpu.ThreadPool
    monkeypatch.setattr(cpu, "ThreadPool", lambda *given: made.append(real(*given)) or made[-1])
    options, before = Options(threads=2), set(threading.enumerate())
    budgets = Budgets.of(options)
    first, second = (budgets.plan(str(tiny), options).load() for _ in range(2))
    with first, ThreadPoolExecutor(2) as threads:
        replies = list(threads.map(lambda llm: llm.generate("a", max_tokens=40, temperature=0).text, (first, second)))
    with second:
        assert replies == [second.generate("a", max_tokens=40, temperature=0).text] * 2
    budgets.close()
    assert len(made) == 1 and set(threading.enumerate()) <= before


def test_a_context_that_nobody_asked_for_leaves_room_for_others(tmp_path):
    path = str(write_tiny(tmp_path / "long.gguf", replace(LLAMA, context=1 << 18)))
    options = Options(devices="cpu@128MiB", threads=1)
    budgets = Budgets.of(options)
    plan = budgets.plan(path, options).plan
    assert 30 << 20 < planned_memory(plan)["cpu"]["cache"] <= 32 << 20 and "other models" in plan.choices[0]
    assert budgets.plan(path, replace(options, context=100_000)).plan.context == 100_000
    assert budgets.plan(path, replace(options, devices="cpu@1GiB")).plan.to_dict()["devices"][0]["budget"] == 128 << 20
