"""Clients that leave or dawdle, a full queue, and how a server starts and ends."""

import json
import signal
import socket

import pytest
from server_support import (
    CHAT,
    COMPLETE,
    ENDLESS,
    LONG_CONTEXT,
    PATIENCE,
    chunks_of,
    read_response,
    refusal,
    started,
    until,
    user,
)

SHORT = {**ENDLESS, "max_tokens": 5}
WORDY = ("--alias", "x" * 8000)  # every chunk has the name, so a stream soon fills the buffers of its socket


@pytest.fixture(scope="module")
def one_slot(tiny):
    with started(tiny, *LONG_CONTEXT, "-t", 1, "-np", 1, "--max-queue", 2, "-to", 9999, *WORDY) as server:
        yield server


def occupy(server, running=1, waiting=0, **fields):
    connection = server.begin(**ENDLESS | fields)
    until(lambda: (server.metric("sequences_running"), server.metric("sequences_waiting")) == (running, waiting))
    return connection


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "waiting"])
def test_the_work_of_a_client_that_leaves_stops(one_slot, stream):
    left = one_slot.metric("requests_total", status="499")
    with occupy(one_slot, stream=stream) as connection:
        assert not stream or connection.recv(15) == b"HTTP/1.1 200 OK"
        until(lambda: one_slot.metric("cache_pages_free") < one_slot.metric("cache_pages"))
    until(one_slot.is_idle)
    generated = one_slot.metric("generated_tokens_total")
    one_slot.ok(COMPLETE, **SHORT)
    assert one_slot.metric("generated_tokens_total") == generated + 5
    assert one_slot.metric("requests_total", status="499") == left + 1


def test_a_full_queue_refuses_and_a_client_that_leaves_it_makes_room(one_slot):
    prompts = one_slot.metric("prompt_tokens_total")
    with occupy(one_slot):
        with occupy(one_slot, waiting=2, n=2, prompt="never computed"):
            full = one_slot.post(COMPLETE, **SHORT)
            assert refusal(full)[:2] == (429, "queue_full") and full.headers["retry-after"] == "1"
            assert one_slot.http.get("/health").status_code == 200
        until(lambda: one_slot.metric("sequences_waiting") == 0)
        assert refusal(one_slot.post(COMPLETE, **SHORT, n=3))[0] == 429
        assert refusal(one_slot.post(COMPLETE, **SHORT, n=4))[0] == 400  # trying again could never help
        patient = occupy(one_slot, waiting=1, max_tokens=5)
    assert read_response(patient)[0] == 200
    assert one_slot.metric("prompt_tokens_total") == prompts + 2
    until(one_slot.is_idle)


def test_a_slow_reader_gives_way_and_loses_nothing(one_slot):
    with occupy(one_slot, stream=True, logprobs=0) as slow:
        one_slot.ok(COMPLETE, **SHORT)  # with one slot, only once the endless stream has been held back
        held_at = one_slot.metric("generated_tokens_total")
        one_slot.ok(COMPLETE, **SHORT)
        assert one_slot.metric("generated_tokens_total") == held_at + 5
        received = bytearray()
        while one_slot.metric("generated_tokens_total") == held_at + 5:
            received += b"".join(slow.recv(1 << 16) for _ in range(4))
    lines = [line for line in received.split(b"\n")[:-1] if line.startswith(b"data: ")]
    offsets = [json.loads(line[6:])["choices"][0]["logprobs"]["text_offset"] for line in lines]
    assert offsets and offsets == [[index] for index in range(len(offsets))]
    until(one_slot.is_idle)


def test_a_stream_is_kept_open_while_it_waits_or_its_text_is_held_back(tiny, template):
    hurried = "from seamline.server.transport import front\nfront._TICK_SECONDS = 0.02"
    with started(tiny, *LONG_CONTEXT, "-t", 1, "-np", 1, "--chat-template-file", template, prelude=hurried) as server:
        with occupy(server):
            queued = occupy(server, waiting=1, max_tokens=5, stream=True)
            until(lambda: b": waiting" in queued.recv(4096, socket.MSG_PEEK))
        status, body = read_response(queued)
        assert (status, len(chunks_of(body))) == (200, 7)

        # A call gives no chunk until it is finished, and this one's text never ends.
        tool = {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}, "required": ["x"]}}
        forced = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
        with server.begin(CHAT, messages=user("Hi"), logit_bias={"64": 100}, stream=True, **forced) as calling:
            until(lambda: calling.recv(4096, socket.MSG_PEEK).count(b": waiting") >= 20)
            assert calling.recv(4096).count(b"data: ") == 1


def test_a_client_that_stops_sending_or_reading_is_dropped(tiny):
    with started(tiny, *LONG_CONTEXT, "-t", 1, "--timeout", 1, *WORDY) as server:
        server.http.headers["connection"] = "close"  # or the polling would race with the timeout
        head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\n".encode()
        connections = [server.socket() for _ in range(3)]
        connections[1].sendall(head)
        connections[2].sendall(head + b"Content-Length: 9\r\n\r\n{")
        with server.begin(**ENDLESS, stream=True):
            until(lambda: server.metric("requests_total", status="499") == 2 and server.is_idle())
        for connection in connections:
            with connection:
                assert connection.recv(1) == b""


def refuses_connections(server):
    try:
        server.socket().close()
    except ConnectionError:
        return True
    return False


SAYS_MEMORY = """
import sys, seamline
close = seamline.LLM.close
seamline.LLM.close = lambda llm: (close(llm), print("left:", llm.memory(), file=sys.stderr))
"""


def test_sigterm_finishes_running_and_queued_requests_then_frees_memory(tiny):
    with started(tiny, *LONG_CONTEXT, "-t", 1, "-np", 1, "--drain-timeout", PATIENCE, prelude=SAYS_MEMORY) as server:
        with occupy(server):
            queued = [occupy(server, waiting=1, max_tokens=50), occupy(server, waiting=2, max_tokens=50, stream=True)]
            server.process.terminate()
            until(lambda: refuses_connections(server))
            assert server.process.poll() is None
        (status, whole), (_, streamed) = map(read_response, queued)
        assert (status, len(json.loads(whole)["choices"][0]["text"])) == (200, 50)
        assert len(chunks_of(streamed)) == 52 and chunks_of(streamed)[-1] == "[DONE]"
        assert server.process.wait(PATIENCE) == 0
        assert "left: {'cpu': {'weights': 0, 'cache': 0, 'compute': 0}}" in server.log


@pytest.mark.parametrize(("seconds", "signals", "status"), [(0, [signal.SIGTERM], 0), (9999, [signal.SIGINT] * 2, 130)])
def test_the_drain_timeout_or_a_second_signal_ends_open_requests(tiny, seconds, signals, status):
    with started(tiny, *LONG_CONTEXT, "-t", 1, "--drain-timeout", seconds) as server:
        streaming, waiting = occupy(server, stream=True), occupy(server, running=2)
        streaming.recv(1, socket.MSG_PEEK)
        for number in signals:
            server.process.send_signal(number)
            until(lambda: refuses_connections(server))
        assert chunks_of(read_response(streaming)[1])[-1]["error"]["code"] == "shutting_down"
        assert read_response(waiting)[0] == 503
        assert server.process.wait(PATIENCE) == status


LOSES_A_DEVICE = """
from seamline import DeviceError
from seamline.engine.session import Session
submit = Session.submit
def failing(session, feeds, *rest, **keywords):
    if any(list(feed.tokens) == [1, 2, 3] for feed in feeds):
        raise DeviceError("The card fell off the bus.")
    return submit(session, feeds, *rest, **keywords)
Session.submit = failing
"""


def test_a_failed_device_gives_503_and_stops_the_server(tiny):
    with started(tiny, *LONG_CONTEXT, "-t", 1, prelude=LOSES_A_DEVICE) as server:
        other = occupy(server)
        failed = server.post(COMPLETE, prompt=[1, 2, 3], stream=True)
        assert refusal(failed) == (503, "device_failed", "The card fell off the bus.")
        assert read_response(other)[0] == 503
        assert server.process.wait(PATIENCE) == 1
        assert server.log.endswith("error: The card fell off the bus.\n")


def test_health_says_when_the_model_is_loading(tiny, tmp_path):
    waits = f"""
import os, time
from seamline.engine import loading
from seamline.server.transport import listening
load, listen = loading.load, listening.listen
def told(*address):
    listener = listen(*address)
    print(listening.url_of(listener) + "/v1 Serving soon", file=os.sys.stderr)
    return listener
def held(*model, **options):
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.02)
    return load(*model, **options)
loading.load, listening.listen = held, told
"""
    with started(tiny, "-t", 1, prelude=waits) as server:
        assert refusal(server.http.get("/health"))[:2] == (503, "model_loading")
        assert refusal(server.post(COMPLETE, **SHORT))[:2] == (503, "model_loading")
        (tmp_path / "go").touch()
        until(lambda: server.http.get("/health").status_code == 200)
        server.ok(COMPLETE, **SHORT)
