"""Large requests, and a system that is short of descriptors or threads."""

import asyncio
import json
import signal
import socket
import sys
import threading
from contextlib import ExitStack

import pytest
import uvicorn
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from server_support import COMPLETE, read_response, refusal, started, until

from seamline import DeviceError
from seamline.server.encoding import LongList, LongText, inside, json_blocks
from seamline.server.transport.accepting import PatientServer
from seamline.server.transport.threads import started_threads

ENDLESS_TOKENIZING = """
import itertools, sys, time
from seamline.text import Tokenizer
runs = Tokenizer._runs
def slow_runs(self, text, *more):
    if len(text) > 1000:
        print("tokenizing", file=sys.stderr, flush=True)
        return (time.sleep(0.01) or [0] * 10_000 for _ in itertools.count())
    return runs(self, text, *more)
Tokenizer._runs = slow_runs
"""
FEW_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"


@given(st.lists(st.lists(st.integers() | st.text())), st.lists(st.text()))
def test_json_in_blocks_is_the_json_of_the_whole(lists, texts):
    value = {"a": [LongList(map(inside, lists)), {}, None], "é": LongText(texts)}
    whole = {"a": [[item for run in lists for item in run], {}, None], "é": "".join(texts)}
    assert b"".join(json_blocks(value)) == json.dumps(whole, separators=(",", ":")).encode()


def test_a_result_of_many_blocks_is_whole(server, llm):
    text = "the 日本語 " * 10_000
    entries = server.ok("/tokenize", content=text, with_pieces=True)["tokens"]
    ids = [entry["id"] for entry in entries]
    assert ids == llm.tokenizer.encode(text) and server.ok("/detokenize", tokens=ids) == {"content": text}
    assert refusal(server.post("/detokenize", tokens=[*ids, -1]))[0] == 400


def test_large_requests_hold_up_neither_small_ones_nor_the_end(tiny):
    with started(tiny, "-t", 1, "--drain-timeout", 0, prelude=ENDLESS_TOKENIZING) as server:
        large = [server.begin("/tokenize", content="a" * 100_000) for _ in range(8)]
        until(lambda: server.log.count("tokenizing") > 1)
        assert server.http.get("/health").status_code == 200
        assert server.ok(COMPLETE, prompt="a", max_tokens=1)["usage"]["prompt_tokens"] == 1
        server.process.send_signal(signal.SIGTERM)
        assert [read_response(connection)[0] for connection in large] == [503] * 8
        assert until(lambda: server.process.poll() == 0)


if sys.platform != "win32":

    def test_connections_beyond_the_descriptors_wait_and_the_log_says_so_once(tiny):
        with started(tiny, "-t", 1, prelude=FEW_DESCRIPTORS) as server:
            with ExitStack() as idle:
                for _ in range(100):
                    idle.enter_context(server.socket())
                waiting = server.begin(prompt="a", max_tokens=1)
                until(lambda: "ulimit -n" in server.log)
            assert read_response(waiting)[0] == 200
            assert server.log.count("Too many open files") == 1


def test_a_refused_thread_is_a_clear_error_and_leaves_none_behind(monkeypatch):
    start, running = threading.Thread.start, []

    def start_two(thread):
        if len(running) == 2:
            raise RuntimeError("can't start new thread")
        running.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    with pytest.raises(DeviceError, match="ulimit -u"), started_threads(3, "test"):
        pass
    assert [thread.is_alive() for thread in running] == [False, False]


def test_a_connection_that_arrives_as_the_server_stops_logs_nothing(caplog):
    async def stop_as_one_arrives(listener):
        server = PatientServer(uvicorn.Config(FastAPI(), lifespan="off", log_config=None), listener)
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup()
        await asyncio.sleep(0)
        with socket.create_connection(listener.getsockname()):
            await asyncio.sleep(0)
            await server.shutdown()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(stop_as_one_arrives(listener))
    assert caplog.text == ""


@pytest.mark.slow
def test_a_server_never_times_the_processor(tiny, tmp_path):
    with started(tiny, "-t", 1, environment={"SEAMLINE_CACHE_DIR": str(tmp_path)}) as server:
        plan = server.http.get("/plan").json()
    assert plan["estimate"] is None and "seamline plan" in plan["no_estimate"]
